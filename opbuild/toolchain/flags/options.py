"""Describes the options of gcc, clang, nvcc and linkers that opbuild must understand. Other options pass through."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence


class Trait(enum.Flag):
    """One fact about an option."""

    VALUE = enum.auto()  # the option takes a value, which may be the next word
    JOINED = enum.auto()  # the value may also be attached to the option, as in -Ipath
    # opbuild normalises the option's spelling. Stored entries are found by their normalised flags, so never add this
    # trait to an option or remove it.
    RESPELT = enum.auto()
    FOLDER = enum.auto()  # the value is a folder to search
    FILE = enum.auto()  # the value is a file that the tool reads
    HEADER = enum.auto()  # the value is a header to include first, from the working directory or the search path
    RESPONSE = enum.auto()  # the value names files that hold more flags
    FORWARDS = enum.auto()  # the next word is a flag for another tool
    LIST = enum.auto()  # the word ends with comma-separated flags for another tool
    TO_HOST = enum.auto()  # the value is flags for nvcc's host compiler
    HOST = enum.auto()  # the value is nvcc's host compiler
    ARCH = enum.auto()  # the option chooses GPU architectures
    THREADS = enum.auto()  # the option only sets the number of threads
    DEPFILE = enum.auto()  # the option controls the depfile. opbuild replaces such options with its own.
    HOLDS_PATHS = enum.auto()  # the output contains the paths of its sources
    LEAVES_FILES = enum.auto()  # extra files are written, by the tool or later by the built program
    TOO_HARD = enum.auto()  # the option makes the tool read files that no depfile lists, unless its value is one file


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
    (Trait(0), "-lib -I-"),  # listed so that they are not read as -l or -I with a value
)
_TRAITS = {name: traits for traits, names in _TABLE for name in names.split()}
_FAMILIES = {"-g": Trait.HOLDS_PATHS, "-fdump-": Trait.LEAVES_FILES, "-fopt-info": Trait.LEAVES_FILES}  # by prefix
SOURCES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".c")  # the file suffixes that a C++ compiler accepts
_SOURCE = re.compile(r"\.(?:c|cc|cp|cpp|cxx|c\+\+|s|sx|f|for|fpp|f[0-9]{2}|m|mm)$", re.IGNORECASE)


@functools.cache
def having(traits: Trait) -> tuple[str, ...]:
    """Return the names of the options that have all of these traits."""
    return tuple(name for name, its in _TRAITS.items() if traits in its)


def is_known(word: str) -> bool:
    return word in _TRAITS


def _each_flag(words: Iterable[str]) -> Iterator[str]:
    """Yield the words, with each list such as -Wl,a,b replaced by its items."""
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
    """Return why the dependencies of a command with these flags cannot all be listed, or ""."""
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
    """Yield the flags, including forwarded flags, except the flags that name an output file."""
    flags = (flag for flag in _each_flag(words) if flag not in having(Trait.FORWARDS))
    for before, flag in itertools.pairwise(("", *flags)):
        if _traits_of(flag) != Trait.LEAVES_FILES and before not in ("-Map", "--Map"):
            yield flag


def with_values(words: Iterable[str], also: Sequence[str] = ()) -> Iterator[tuple[str, ...]]:
    """Yield (option, value) for an option that takes a value or is listed in `also`, and (word,) for other words."""
    remaining = iter(words)
    for word in remaining:
        takes_a_value = word in having(Trait.VALUE) or word in also
        yield (word, *itertools.islice(remaining, int(takes_a_value)))


def _has(trait: Trait, option: tuple[str, ...]) -> bool:
    is_joined_threads = trait is Trait.THREADS and re.fullmatch(r"-t[0-9]+", option[0])
    return bool(is_joined_threads) or option[0] in having(trait) or option[0].partition("=")[0] in having(trait)


def without(trait: Trait, words: Iterable[str]) -> tuple[str, ...]:
    """Return the words without the options that have this trait, and without those options' values."""
    return tuple(word for option in with_values(words) if not _has(trait, option) for word in option)


def values_of(trait: Trait, words: Iterable[str]) -> list[str]:
    """Return the value of each option that has this trait."""
    found = (option for option in with_values(words) if _has(trait, option))
    return [option[1] if len(option) > 1 else _joined_value(option[0], trait) for option in found]


def _joined_value(word: str, trait: Trait) -> str:
    """Return what follows the `=`, unless that is part of the option's own name, as in -Xcompiler=-MMD."""
    return "" if word in having(trait) else word.partition("=")[2]


def for_architectures(words: Iterable[str]) -> list[tuple[str, ...]]:
    """Return each -gencode as a group of words, then -arch and -code as one group, since they work as a pair."""
    found = [option for option in with_values(words) if _has(Trait.ARCH, option)]
    gencodes = [option for option in found if option[0].startswith(("-gencode", "--generate-code"))]
    pair = tuple(word for option in found if option not in gencodes for word in option)
    return [*gencodes, *([pair] if pair else [])]


def asks_for_device_link(nvcc_flags: Iterable[str]) -> bool:
    """Return whether these flags make relocatable device code, which nvcc must link before the host's linker can."""
    return bool(re.search(r"(?<!\S)(?:-rdc|--relocatable-device-code)[= ]true(?!\S)", " ".join(nvcc_flags)))
