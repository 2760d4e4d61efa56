"""Reads what a preprocessor makes of a unit with -dD and -dI, and finds the includes with which the unit opens."""

from __future__ import annotations

import codecs
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

UMBRELLAS = ("torch/extension.h", "torch/torch.h", "torch/all.h")  # each brings all of torch's C++ interface

_LINE_MARKER = re.compile(r'\n# ([0-9]+) "(.*)"( [12])?[ 34]*(?=\n)')
_ENTERS, _RETURNS = " 1", " 2"
_INCLUDE = re.compile(r'\n#include(?:_next)? ([<"][^>"\n]*[>"])')
_PRECOMPILED = re.compile(r'\n#pragma GCC pch_preprocess "(.*)"')
_MACRO_LINE = re.compile(r"\n#(?:define|undef) (\w+).*")
_CODE_LINE = re.compile(r"\n(?!#(?:define|undef|include|include_next) ) *(\S.*)")
_CODE_OR_MACRO = re.compile(r"\n(?!#include) *\S")
_NOTABLE_SHARE = 0.1  # an include that reads less of the leading text is not worth a precompiled header of its own


class Piece(NamedTuple):
    """The text between two line markers."""

    files: tuple[str, ...]  # those that are open, outermost first. The source is not among them.
    line: str
    text: str
    included_as: str  # with its brackets or quotes, if an #include has opened the file just now


class Opening(NamedTuple):
    """The headers of others that a unit reads before any code of its own."""

    text: str  # a header that reads the same ones, under the same macros
    last_name: str  # that of its last include
    last_start: int  # the number of the first piece that this include gave
    end: int  # the number of the first piece after it


def code_in(pieces: Iterable[Piece]) -> list[str]:
    """Return the lines of tokens."""
    return _CODE_LINE.findall("".join(piece.text for piece in pieces))


def digest_of(pieces: Iterable[Piece]) -> str:
    """Return a digest of the tokens and the macros, and of where each stands."""
    digest = hashlib.sha256()
    for piece in pieces:
        if _CODE_OR_MACRO.search(piece.text):
            digest.update(os.fsencode(f"\0{piece.files[-1]}\0{piece.line}{piece.text}"))
    return digest.hexdigest()


def _as_header(directives: list[str]) -> str:
    """Return a header that runs the directives and then forgets their macros, as the source will define them again."""
    text = "".join(directives)
    defined = dict.fromkeys(re.findall(r"\n#define (\w+)", text))
    return (text + "".join(f"\n#undef {name}" for name in defined) + "\n").lstrip()


class Preprocessed:
    """One pass of the preprocessor through one unit."""

    def __init__(self, output: bytes, real_path: Callable[[str], str], is_own: Callable[[str], bool]) -> None:
        @functools.cache
        def path_of(quoted: str) -> str:
            return real_path(os.fsdecode(codecs.escape_decode(os.fsencode(quoted))[0]) if "\\" in quoted else quoted)

        self._is_own = functools.cache(is_own)
        self.pieces: list[Piece] = []
        self.start = 0  # the number of the source's first piece. Those before it come from flags such as -include.
        self.precompiled_header = ""  # that gcc has taken in the place of a flag's header
        _, *parts = _LINE_MARKER.split(f"\n{os.fsdecode(output)}")
        files: tuple[str, ...] = ()
        last_include, has_started = "", False
        for number, (line, name, move, text) in enumerate(zip(*(parts[n::4] for n in range(4)), strict=True)):
            is_built_in = name.startswith("<")
            if move == _ENTERS and not is_built_in:
                files = (*files, path_of(name))
            elif move == _RETURNS:
                files = files[:-1]
            if not has_started and number and not files and name == parts[1]:
                self.start, has_started = len(self.pieces), True
            if has_started or files:
                self.pieces.append(Piece(files, line, text, last_include if move == _ENTERS else ""))
            elif taken := _PRECOMPILED.search(text):
                self.precompiled_header = taken[1]
            last_include = [last_include, *_INCLUDE.findall(text)][-1]

    def is_own(self, piece: Piece) -> bool:
        """Return whether the piece is of the source, or of a header of its own that no other's header has included."""
        return all(map(self._is_own, piece.files))

    def _leading_includes(self) -> Iterable[tuple[Opening, int]]:
        """Yield each opening that the unit could be given, and the length of the text that its last include reads."""
        directives: list[str] = []
        first = None
        for number, piece in enumerate(self.pieces[self.start :], self.start):
            if not self.is_own(piece):
                first = number if first is None else first
                continue
            if first is not None:
                directives.append(f"\n#include {(spelling := self.pieces[first].included_as)}")
                length = sum(len(each.text) for each in self.pieces[first:number])
                yield Opening(_as_header(directives), spelling[1:-1], first, number), length
                first = None
            if _CODE_LINE.search(piece.text):
                return
            directives += (line[0] for line in _MACRO_LINE.finditer(piece.text))

    @functools.cached_property
    def opening(self) -> Opening | None:
        """Return the includes up to the first umbrella header, or else up to the last that reads much."""
        includes = list(self._leading_includes())
        total = sum(length for _, length in includes)
        umbrellas = [opening for opening, _ in includes if opening.last_name in UMBRELLAS]
        notable = [opening for opening, length in includes if length >= _NOTABLE_SHARE * total]
        return next(iter(umbrellas or reversed(notable)), None)

    @functools.cached_property
    def in_opening(self) -> list[Piece]:
        """Return the pieces that others' headers gave, up to the end of the opening."""
        end = self.opening.end if self.opening else 0
        return [piece for piece in self.pieces[:end] if not self.is_own(piece)]

    @property
    def after_opening(self) -> list[Piece]:
        return self.pieces[self.opening.end if self.opening else 0 :]

    @functools.cached_property
    def opening_digest(self) -> str:
        return digest_of(self.in_opening)
