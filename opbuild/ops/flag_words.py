"""Splits the flags that users wrote into words, and the words into options with their values."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from opbuild.errors import OpBuildError

PATH_OPTIONS = ("-I", "-L", "-isystem", "-iquote", "-idirafter", "-include")
NVCC_ARCH = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
NVCC_HOST = ("-ccbin", "--compiler-bindir")
NVCC_THREADS = ("-t", "--threads")
NVCC_TO_HOST = ("-Xcompiler", "--compiler-options")
_TAKES_VALUE = (*PATH_OPTIONS, *NVCC_ARCH, *NVCC_HOST, *NVCC_THREADS, *NVCC_TO_HOST, "-D", "-U", "-l", "-std")
_TAKES_NEXT_WORD = ("--param", "-x", "-mllvm", "-Xlinker", "-Xptxas", "-Xcudafe", "-maxrregcount", "--maxrregcount")
_TAKES_ATTACHED_VALUE = ("-isystem", "-I", "-L", "-D", "-U", "-l")
_NOT_LIBRARIES = ("-lineinfo", "-lib")  # nvcc's, though they start as -l does
# One flag within a string of several. The next starts at a dash after a space, outside quotes.
_ONE_FLAG = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S|\s+(?=[^\s-]))+"""


class Word(str):
    """A flag that is exactly one argument already, and must not be split again."""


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


def as_a_shell_would(op: str, flags: Iterable[object] | None) -> list[Word]:
    """The words of flags that were written for torch's `load`, which hands them to a shell. Nothing is expanded."""
    words: list[str] = []
    for line in filter(None, _lines(op, flags or ())):
        try:
            words += [line] if _is_a_path(line) else shlex.split(line)
        except ValueError as error:
            raise OpBuildError(f"cannot build {op}", "flags with balanced quotes", f"{flags}: {error}") from None
    return list(map(Word, words))


def starting_at(folder: str | os.PathLike[str], words: Iterable[Word]) -> list[Word]:
    """The words, with each relative path that exists in `folder` made to start there."""
    moved = []
    for word in words:
        option = word[:2] if word.startswith(("-I", "-L")) else ""
        path = word.removeprefix(option)
        there = os.path.join(folder, path)
        is_there = path and not path.startswith("-") and os.path.exists(there)
        moved.append(Word(option + os.path.abspath(there)) if is_there else word)
    return moved


def _split(flag: str) -> Iterator[str]:
    """torch's shell let people put several flags in one string. Quotes stay as they are."""
    for part in re.findall(_ONE_FLAG, flag):
        option, _, value = part.strip().partition(" ")
        is_string_escaped_for_a_shell = re.fullmatch(r'-D\w+=\\"[^"]*\\"', part)
        if value and option in (*_TAKES_VALUE, *_TAKES_NEXT_WORD):
            yield from (option, value.strip())
        elif is_string_escaped_for_a_shell:
            yield part.replace('\\"', '"')
        else:
            yield part.strip()


def _words(op: str, flags: Iterable[object]) -> Iterator[str]:
    for flag in filter(None, _lines(op, flags)):
        if isinstance(flag, Word) or _is_a_path(flag):
            yield flag
        else:
            yield from _split(flag)


def options(op: str, flags: Iterable[object]) -> Iterator[tuple[str, str | None]]:
    """(option, value) for options that take a value, however it was attached; otherwise (flag, None)."""
    words = _words(op, flags)
    for word in words:
        name, equals, value = word.partition("=")
        if word in _TAKES_VALUE:
            yield word, next(words, "")
        elif equals and name in _TAKES_VALUE:
            yield name, value
        elif word.startswith(_TAKES_ATTACHED_VALUE) and word not in _NOT_LIBRARIES:
            option = next(filter(word.startswith, _TAKES_ATTACHED_VALUE))
            yield option, word.removeprefix(option)
        else:
            yield word, None


def values_of(source: str, words: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """What the `wanted` options are given among `words`, which come from the variable `source`."""
    return [value for option, value in options(source, map(Word, words)) if value and option in wanted]
