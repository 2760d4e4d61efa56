"""Sorts out flags that users wrote: which stay, and which give way to the plan's target."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.targets.cpu import SIMD_MACROS

_PATH_OPTIONS = ("-I", "-L", "-isystem", "-iquote", "-idirafter", "-include")
_NVCC_ARCH = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_NVCC_HOST = ("-ccbin", "--compiler-bindir")
_NVCC_THREADS = ("-t", "--threads")
_NVCC_TO_HOST = ("-Xcompiler", "--compiler-options")
_TAKES_VALUE = (*_PATH_OPTIONS, *_NVCC_ARCH, *_NVCC_HOST, *_NVCC_THREADS, *_NVCC_TO_HOST, "-D", "-U", "-l", "-std")
_TAKES_NEXT_WORD = ("--param", "-x", "-mllvm", "-Xlinker", "-Xptxas", "-Xcudafe", "-maxrregcount", "--maxrregcount")
# In the order in which compilers search them, where -I comes second.
_HEADER_OPTIONS = ("-iquote", "-isystem", "-idirafter")
_SYSTEM_FOLDERS = re.compile(r"/usr/include|/(?:usr/)?lib(?:32|64)?(?:/[\w-]+-linux-\w+)?")
_MACHINE = re.compile(r"-m(?:arch|cpu)=.*|-mtune=native|-x[Hh]ost")
_FEATURE = re.compile(
    r"-m((?:avx|amx|apx|s?sse[34]|fma|bmi|sha|xsave).*|f16c|lzcnt|movbe|popcnt|cx16|v?aes|gfni|v?pclmul.*|adx|xop|tbm)"
)
_INEXACT = re.compile(r"--?(use_fast_math|ftz=true|prec-div=false|prec-sqrt=false)")


@dataclass(frozen=True)
class Resolved:
    """What is left of a list of flags, and what was taken out of it."""

    flags: tuple[str, ...]
    include_dirs: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    tuned: bool = False  # the flags said something about the CPU
    wants_simd_macro: bool = False
    features: frozenset[str] = frozenset()
    host: tuple[str, ...] = ()  # the host compiler that nvcc's flags named


class Word(str):
    """A flag that is exactly one argument already, and must not be split again."""


def as_a_shell_would(op: str, flags: Iterable[object] | None) -> list[Word]:
    """For flags that were written for torch's `load`, which hands them to a shell. Nothing is expanded."""
    try:
        lines = [flag for flag in _lines(op, flags or ()) if flag]
        return [Word(word) for line in lines for word in ([line] if _is_a_path(line) else shlex.split(line))]
    except ValueError as error:
        raise OpBuildError(f"cannot build {op}", "flags with balanced quotes", f"{flags}: {error}") from None


def _lines(op: str, flags: Iterable[object]) -> Iterator[str]:
    if isinstance(flags, str):
        raise OpBuildError(f"cannot build {op}", "a list of flags", f"the string {flags!r}", "put it in a list")
    for item in flags:
        flag = item if isinstance(item, Word) else str(item).strip()
        if re.search(r"[\n\r\0]", flag):
            raise OpBuildError(f"cannot build {op}", "flags of one line", repr(flag), "remove the line break")
        yield flag


def _is_a_path(flag: str) -> bool:
    return os.path.exists(flag) or (flag.startswith(("-I", "-L")) and os.path.exists(flag[2:]))


def _words(op: str, flags: Iterable[object]) -> Iterator[str]:
    """torch's shell let people put several flags in one string, so those are split. Quotes stay as they are."""
    for flag in _lines(op, flags):
        if isinstance(flag, Word) or _is_a_path(flag):
            yield from filter(None, [flag])
            continue
        # A new flag starts at a dash after a space, outside quotes.
        for part in re.findall(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S|\s+(?=[^\s-]))+""", flag):
            option, _, value = part.strip().partition(" ")
            if value and (option in _TAKES_VALUE or option in _TAKES_NEXT_WORD):
                yield from (option, value.strip())
            elif re.fullmatch(r'-D\w+=\\"[^"]*\\"', part):  # a string, escaped for torch's shell
                yield part.replace('\\"', '"')
            else:
                yield part.strip()


def _options(op: str, flags: Iterable[object]) -> Iterator[tuple[str, str | None]]:
    """(option, value) for options that take a value, however it was attached; otherwise (flag, None)."""
    words = _words(op, flags)
    for word in words:
        name, equals, value = word.partition("=")
        if word in _TAKES_VALUE:
            yield word, next(words, "")
        elif equals and name in _TAKES_VALUE:
            yield name, value
        elif short := next((o for o in ("-isystem", "-I", "-L", "-D", "-U", "-l") if word.startswith(o)), None):
            yield (word, None) if word in ("-lineinfo", "-lib") else (short, word[len(short) :])
        else:
            yield word, None


def _render(option: str, value: str | None) -> tuple[str, ...]:
    """Builds run in another folder, so paths are made absolute."""
    if value is None:
        if attached := re.fullmatch(r"(-iquote|-idirafter|-include)([^/-].*)", option):
            return _render(attached[1], attached[2])
        return (os.path.abspath(option) if option[0] != "-" and os.path.isfile(option) else option,)
    if option in _PATH_OPTIONS and (option != "-include" or os.path.isfile(value)):
        value = os.path.abspath(value)
    if option in ("-L", "-D", "-U", "-l"):
        return (option + value,)
    return (option, value) if option in _PATH_OPTIONS else (f"{option}={value}",)


def _too_old(option: str, value: str | None, standard: int) -> bool:
    year = re.fullmatch(r"(?:c|gnu)\+\+([0-2][0-9])", value or "") if option == "-std" else None
    return year is not None and int(year[1]) < standard


def _features_in(flag: str) -> set[str]:
    feature = _FEATURE.fullmatch(flag)
    return {"sse4.2" if feature[1] == "sse4" else feature[1]} if feature else set()


def resolve_cxx(op: str, flags: Iterable[object], expected: Iterable[str], standard: int) -> Resolved:
    """`expected` holds the target's own flags, which go without a note. torch's headers need C++`standard`."""
    kept: list[str] = []
    folders, notes, features, tuned, macro = [], [], set[str](), False, False
    for option, value in _options(op, flags):
        rendered = _render(option, value)
        is_macro = option == "-D" and (value or "").partition("=")[0] in SIMD_MACROS
        if is_macro or _MACHINE.fullmatch(option):
            tuned, macro = True, macro or is_macro
            if rendered[0] not in expected and not option.endswith("=native"):
                notes.append(f"{rendered[0]} gives way to the target; OPBUILD_CPU_TARGET chooses that")
        elif option == "-I":
            folders.append(Path(rendered[1]))
        elif not _too_old(option, value, standard):
            features |= _features_in(option)
            kept += rendered
    return Resolved(tuple(kept), tuple(folders), tuple(notes), tuned or bool(features), macro, frozenset(features))


def resolve_nvcc(op: str, flags: Iterable[object], exact_math: bool = False, standard: int = 0) -> Resolved:
    kept: list[str] = []
    folders, notes, features, tuned = [], [], set[str](), False
    host: tuple[str, ...] = ()
    for option, value in _options(op, flags):
        rendered = _render(option, value)
        if re.search(r"[$`]", rendered[-1]) and option != "-I":
            needed = "nvcc flags without $ or `, which nvcc's own shell would expand"
            raise OpBuildError(f"cannot build {op}", needed, " ".join(rendered), "move that text into a header")
        if option in _NVCC_ARCH:
            notes.append(f"{rendered[0]} gives way to the GPUs found; TORCH_CUDA_ARCH_LIST names others")
        elif option in _NVCC_HOST:
            host = (value or "",)
        elif option == "-I":
            folders.append(Path(rendered[1]))
        elif exact_math and _INEXACT.fullmatch(option):
            notes.append(f"{option} is left out, as it would change results")
        elif option in _NVCC_TO_HOST:
            for part in re.findall(r"[^\s,'\"]+", value or ""):
                if _MACHINE.fullmatch(part) or _FEATURE.fullmatch(part):
                    # The target's own flag, which the host compiler gets too, then turns these on.
                    tuned, features = True, features | _features_in(part)
                    if _MACHINE.fullmatch(part) and not part.endswith("=native"):
                        notes.append(f"{option} {part} gives way to the CPU target")
                else:
                    kept.append(f"-Xcompiler={part}")
        elif option not in _NVCC_THREADS and not _too_old(option, value, standard):
            kept += rendered
    return Resolved(tuple(kept), tuple(folders), tuple(notes), tuned, features=frozenset(features), host=host)


def resolve_link(op: str, flags: Iterable[object]) -> tuple[str, ...]:
    options = [(option, value) for option, value in _options(op, flags) if not _MACHINE.fullmatch(option)]
    return tuple(word for option, value in options for word in _render(option, value))


def code_generation(flags: Iterable[str]) -> tuple[str, ...]:
    """The flags that can change what a compiler emits, and so belong in a trial of it."""
    return tuple(flag for flag in flags if re.match(r"-m|-O|-f[\w-]*math", flag) and flag != "-mllvm")


def _paths_in(flags: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each resolved flag as (option, path) if it names a search folder or an input by its path, else (flag, "")."""
    words = iter(flags)
    for word in words:
        if word in _PATH_OPTIONS:
            yield word, next(words, "")
        elif attached := re.fullmatch(r"(-iquote|-idirafter|-include|-L|-Wl,-L,?|)(/[^,]*)", word):
            yield "-L" if "-L" in attached[1] else attached[1], attached[2]
        else:
            yield word, ""


def without_folders(flags: Iterable[str]) -> list[str]:
    """What is left of the flags when the op is moved: the paths of files that are checked by content go.

    Any other path stays, such as a shared library's, which the op may hold on to.
    """
    kept = []
    for option, path in _paths_in(flags):
        is_checked = option == "-include" or path.endswith((".a", ".o"))
        if option == "-iquote":  # unlike the other folders, it serves only some of the #includes
            kept.append(option)
        elif option not in ("-L", *_HEADER_OPTIONS):
            kept.append(option + (os.path.basename(path) if is_checked else path))
    return kept


def header_folders(flags: Iterable[str], include_dirs: Iterable[Path]) -> list[str]:
    """In the order of the compiler's search."""
    found = list(_paths_in(flags))
    forced = [os.path.dirname(path) for option, path in found if option == "-include" and os.path.isabs(path)]
    quoted, system, late = ([path for option, path in found if option == each] for each in _HEADER_OPTIONS)
    return [os.path.normpath(folder) for folder in (*forced, *quoted, *map(str, include_dirs), *system, *late)]


def library_folders(flags: Iterable[str]) -> list[str]:
    """Those of the files that are linked by their paths, and then those that the linker searches."""
    found = list(_paths_in(flags))
    of_files = [os.path.dirname(path) for option, path in found if path.endswith((".a", ".o")) and not option]
    return [os.path.normpath(folder) for folder in (*of_files, *(path for option, path in found if option == "-L"))]


def is_system_folder(folder: str) -> bool:
    return bool(_SYSTEM_FOLDERS.fullmatch(folder))


def files_named_in(flags: Iterable[str]) -> list[str]:
    """Response files, version scripts, plugins and the like, which no tool lists among what it read."""
    words = (word for word in flags if not word.startswith("-D"))
    return [path for word in words for path in re.findall(r"(?:^@|[=,]|^-T)(/[^,]+)", word) if os.path.isfile(path)]


def values_of(source: str, words: Iterable[str], options: Iterable[str]) -> list[str]:
    """What these options are given among `words`, which come from the variable `source`."""
    return [value for option, value in _options(source, map(Word, words)) if value and option in options]


def starting_at(folder: str | os.PathLike[str], words: Iterable[Word]) -> list[Word]:
    """The words, with each relative path that exists in `folder` made to start there."""
    moved = []
    for word in words:
        option, path = (word[:2], word[2:]) if word.startswith(("-I", "-L")) else ("", word)
        there = os.path.join(folder, path)
        is_there = path and not path.startswith("-") and os.path.exists(there)
        moved.append(Word(option + os.path.abspath(there)) if is_there else word)
    return moved
