"""Reads what a preprocessor makes of a unit with -dD and -dI: which file included which, and the text of each."""

from __future__ import annotations

import codecs
import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_LINE_MARKER = re.compile(r'\n# [0-9]+ "(.*)"( [12])?[ 34]*(?=\n)')
_INCLUDE = re.compile(r'\n#include(?:_next)? ([<"][^>"\n]*[>"]).*')
_TOKEN = re.compile(r"""\w+|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)+'|\S""")
DEFINITION = re.compile(r"\n#define (\w+)(.*)")
_NO_TOKENS = re.compile(r"\n(?:#(?:define|undef) .*| *(?=\n))")


class Owner(NamedTuple):
    """Whose a file is. The default is the system's."""

    is_own: bool = False
    torchs_name: str = ""  # under which it is included, if it is one of torch's


@dataclass
class Include:
    """One #include directive."""

    spelling: str  # with its brackets or quotes
    opened: PreprocessedFile | None = None  # None if the file had been read before


@dataclass
class PreprocessedFile:
    """One pass of the preprocessor through one file."""

    path: str
    owner: Owner
    parts: list[str | Include] = field(default_factory=list)

    @property
    def includes(self) -> list[Include]:
        return [part for part in self.parts if isinstance(part, Include)]

    @property
    def opened(self) -> list[PreprocessedFile]:
        return [part.opened for part in self.parts if isinstance(part, Include) and part.opened]

    @functools.cached_property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @functools.cached_property
    def code(self) -> str:
        return code_in(self.text)

    def walk(self) -> Iterator[PreprocessedFile]:
        """Yield this file and all below it, in the order in which they were opened."""
        waiting = [self]
        while waiting:
            yield (reading := waiting.pop())
            waiting += reversed(reading.opened)

    def texts(self) -> Iterator[str]:
        """Yield the texts of this file and of all below it, in order."""
        for part in self.parts:
            if isinstance(part, str):
                yield part
            elif part.opened:
                yield from part.opened.texts()

    def own_parts(self) -> Iterator[str | Include]:
        """Yield the parts of this file and of the op's own headers that it reaches, in order."""
        for part in self.parts:
            yield part
            if isinstance(part, Include) and part.opened and part.opened.owner.is_own:
                yield from part.opened.own_parts()

    @functools.cached_property
    def own(self) -> list[PreprocessedFile]:
        return [reading for reading in self.walk() if reading.owner.is_own]

    @functools.cached_property
    def others(self) -> list[PreprocessedFile]:
        return [reading for reading in self.walk() if not reading.owner.is_own]

    @functools.cached_property
    def own_tokens(self) -> list[str]:
        return [token for reading in self.own for token in _TOKEN.findall(reading.code)]


def code_in(text: str) -> str:
    """Return the text without its definitions of macros and its empty lines."""
    return _NO_TOKENS.sub("", f"{text}\n")[:-1]


def _add(reading: PreprocessedFile, text: str) -> None:
    if "#include" not in text:
        reading.parts.append(text)
        return
    for number, part in enumerate(_INCLUDE.split(text)):
        if number % 2:
            reading.parts.append(Include(part))
        elif part.strip():
            reading.parts.append(part)


def parse(output: bytes, real_path: Callable[[str], str], owner_of: Callable[[str], Owner]) -> PreprocessedFile:
    """Return the unit's source as a preprocessed file. What the compiler and the command line define is left out."""

    @functools.cache
    def described(quoted: str) -> tuple[str, Owner]:
        path = real_path(os.fsdecode(codecs.escape_decode(os.fsencode(quoted))[0]) if "\\" in quoted else quoted)
        return path, owner_of(path)

    _, *rest = _LINE_MARKER.split(f"\n{os.fsdecode(output)}")
    stack = [
        PreprocessedFile(described(rest[0])[0] if rest else "", Owner(is_own=True))
    ]  # with -P there are no markers
    for path, move, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        is_a_file = not path.startswith("<")
        if move == " 1" and is_a_file:
            parts = stack[-1].parts
            if not (parts and isinstance(last := parts[-1], Include) and not last.opened):
                parts.append(last := Include(""))  # a flag or the compiler itself has asked for it
            last.opened = PreprocessedFile(*described(path))
            stack.append(last.opened)
        elif move == " 1":
            stack.append(stack[-1])
        elif move and len(stack) > 1:
            stack.pop()
        if is_a_file and text.strip():
            _add(stack[-1], text)
    return stack[0]
