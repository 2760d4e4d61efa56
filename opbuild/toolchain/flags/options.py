"""Describes each option of gcc, clang, nvcc and the linkers that opbuild must understand. Any other is passed on."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence


class Trait(enum.Flag):
    """One fact about an option."""

    VALUE = enum.auto()  # it takes a value, which may be the next word
    JOINED = enum.auto()  # the value may also follow its name at once
    # opbuild gives it one spelling. Stored entries are found by their flags, so no option may gain or lose this.
    RESPELT = enum.auto()
    FOLDER = enum.auto()  # the value is a folder to search
    FILE = enum.auto()  # the value is a file that the tool reads
    HEADER = enum.auto()  # that file is included first, and is searched for unless it is in the working directory
    RESPONSE = enum.auto()  # the value names files that hold more flags
    FORWARDS = enum.auto()  # the next word is a flag for another tool
    LIST = enum.auto()  # the rest of the word is flags for another tool, between commas
    TO_HOST = enum.auto()  # the value is flags for nvcc's host compiler
    HOST = enum.auto()  # the value is that compiler
    ARCH = enum.auto()  # it chooses GPU architectures
    THREADS = enum.auto()  # it changes only how much runs at once
    DEPFILE = enum.auto()  # it steers the list of files read, which opbuild asks for itself
    HOLDS_PATHS = enum.auto()  # the result holds the paths of its sources
    LEAVES_FILES = enum.auto()  # the tool writes more than its output, or the program does when it runs
    TOO_HARD = enum.auto()  # the tool reads files that it does not list, unless the value is that one file


_ONE_SPELLING = Trait.VALUE | Trait.RESPELT
_TABLE = (
    (_ONE_SPELLING | Trait.JOINED | Trait.FOLDER, "-I -L -isystem"),
    (_ONE_SPELLING | Trait.FOLDER, "-iquote -idirafter"),
    (Trait.VALUE | Trait.FOLDER, "-cxx-isystem --include-directory --include-directory-after --library-directory"),
    (Trait.VALUE | Trait.FOLDER, "--include-path --system-include --library-path"),
    (_ONE_SPELLING | Trait.FILE | Trait.HEADER, "-include"),
    (Trait.VALUE | Trait.FILE | Trait.HEADER, "-imacros --include --imacros --pre-include"),
    (Trait.VALUE | Trait.FILE, "-include-pch --version-script --dynamic-list --script -T"),
    (_ONE_SPELLING | Trait.JOINED, "-D -U -l"),
    (_ONE_SPELLING, "-std"),
    (_ONE_SPELLING | Trait.ARCH, "-gencode --generate-code -arch --gpu-architecture -code --gpu-code"),
    (_ONE_SPELLING | Trait.HOST, "-ccbin --compiler-bindir"),
    (_ONE_SPELLING | Trait.THREADS, "-t --threads"),
    (_ONE_SPELLING | Trait.TO_HOST, "-Xcompiler --compiler-options"),
    (Trait.VALUE, "--param -x -mllvm -Xptxas -Xcudafe -maxrregcount --maxrregcount"),
    (Trait.VALUE | Trait.FORWARDS, "-Xlinker -Xpreprocessor -Xassembler -Xclang"),
    (Trait.LIST, "-Wl, -Wp, -Wa, -Xcompiler="),
    (Trait.RESPONSE, "-optf --options-file"),
    (Trait.DEPFILE, "-MD -MMD -Xcompiler=-MMD --generate-dependencies-with-compile"),
    (Trait.DEPFILE, "--generate-nonsystem-dependencies-with-compile"),
    (Trait.DEPFILE | Trait.VALUE, "-MF --dependency-output"),
    (Trait.HOLDS_PATHS, "-G --device-debug --debug -lineinfo --generate-line-info"),  # and the family of -g
    (Trait.LEAVES_FILES, "-keep --keep -save-temps --save-temps -gsplit-dwarf -fstack-usage -fcallgraph-info"),
    (Trait.LEAVES_FILES, "--coverage -coverage -ftest-coverage -fprofile-arcs -fprofile-generate -ftime-trace"),
    (Trait.LEAVES_FILES, "-fsave-optimization-record -Map --Map --dependency-file"),
    (Trait.LEAVES_FILES | Trait.TOO_HARD, "-fprofile-use -fbranch-probabilities -fauto-profile"),
    (Trait.TOO_HARD, "-fprofile-instr-use -fmodules -fmodules-ts -fprebuilt-module-path -wrapper"),
    (Trait(0), "-lib -I-"),  # they only start as -l and -I do
)
_TRAITS = {name: traits for traits, names in _TABLE for name in names.split()}
_FAMILIES = {"-g": Trait.HOLDS_PATHS, "-fdump-": Trait.LEAVES_FILES, "-fopt-info": Trait.LEAVES_FILES}  # by their start
SOURCES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".c")  # the endings that a C++ compiler takes
_SOURCE = re.compile(r"\.(?:c|cc|cp|cpp|cxx|c\+\+|s|sx|f|for|fpp|f[0-9]{2}|m|mm)$", re.IGNORECASE)


@functools.cache
def having(traits: Trait) -> tuple[str, ...]:
    """Return the names of the options that have all of these traits."""
    return tuple(name for name, its in _TRAITS.items() if traits in its)


def is_known(word: str) -> bool:
    return word in _TRAITS


def _each_flag(words: Iterable[str]) -> Iterator[str]:
    """Yield the words, and in the place of a list for another tool its items."""
    for word in words:
        start = next(filter(word.startswith, having(Trait.LIST)), None)
        yield from word.removeprefix(start).split(",") if start else (word,)


def _traits_of(flag: str) -> Trait:
    exact = _TRAITS.get(flag.partition("=")[0])
    if exact is not None or flag == "-g0":
        return exact or Trait(0)
    return next((traits for start, traits in _FAMILIES.items() if flag.startswith(start)), Trait(0))


def any_has(trait: Trait, words: Iterable[str]) -> bool:
    return any(trait in _traits_of(flag) for flag in _each_flag(words))


def why_untrackable(words: Sequence[str], *, is_link: bool = False) -> str:
    """Return why no tool lists all that a command with these flags reads, or nothing."""
    for flag in _each_flag(words):
        if Trait.TOO_HARD in _traits_of(flag) and not os.path.isfile(flag.partition("=")[2]):
            return f"no tool lists the files that {flag} reads"
    has_language = False
    for before, word in itertools.pairwise(("", *words) if is_link else ()):
        has_language |= word.startswith("-x") and before not in having(Trait.FORWARDS)
        if before not in having(Trait.VALUE) and os.path.isfile(word) and (has_language or _SOURCE.search(word)):
            return f"the link compiles {os.path.basename(word)}, and does not list what that includes"
    return ""


def flags_that_may_read(words: Iterable[str]) -> Iterator[str]:
    """Yield each flag for any tool, but for those that name a file to write."""
    flags = (flag for flag in _each_flag(words) if flag not in having(Trait.FORWARDS))
    for before, flag in itertools.pairwise(("", *flags)):
        if _traits_of(flag) != Trait.LEAVES_FILES and before not in ("-Map", "--Map"):
            yield flag


def with_values(words: Iterable[str], also: Sequence[str] = ()) -> Iterator[tuple[str, ...]]:
    """Yield each word, together with the next word if that is its value. The options in `also` take a value too."""
    remaining = iter(words)
    for word in remaining:
        takes_a_value = word in having(Trait.VALUE) or word in also
        yield (word, *itertools.islice(remaining, int(takes_a_value)))


def _has(trait: Trait, option: tuple[str, ...]) -> bool:
    is_joined_threads = trait is Trait.THREADS and re.fullmatch(r"-t[0-9]+", option[0])
    return bool(is_joined_threads) or option[0] in having(trait) or option[0].partition("=")[0] in having(trait)


def without(trait: Trait, words: Iterable[str]) -> tuple[str, ...]:
    """Return the words, less the options that have this trait and less their values."""
    return tuple(word for option in with_values(words) if not _has(trait, option) for word in option)


def values_of(trait: Trait, words: Iterable[str]) -> list[str]:
    """Return the value of each option that has this trait."""
    found = (option for option in with_values(words) if _has(trait, option))
    return [option[1] if len(option) > 1 else option[0].partition("=")[2] for option in found]


def for_architectures(words: Iterable[str]) -> list[tuple[str, ...]]:
    """Return each -gencode, and then -arch together with any -code, as those two only make sense as a pair."""
    found = [option for option in with_values(words) if _has(Trait.ARCH, option)]
    gencodes = [option for option in found if option[0].startswith(("-gencode", "--generate-code"))]
    pair = tuple(word for option in found if option not in gencodes for word in option)
    return [*gencodes, *([pair] if pair else [])]


def asks_for_device_link(nvcc_flags: Iterable[str]) -> bool:
    """Return whether these flags make relocatable device code, which nvcc must link before the host's linker can."""
    return bool(re.search(r"(?<!\S)(?:-rdc|--relocatable-device-code)[= ]true(?!\S)", " ".join(nvcc_flags)))
