"""Parses a preprocessor's output with -dD and -dI, and finds the preamble: the source's leading includes."""

from __future__ import annotations

import codecs
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

UMBRELLAS = ("torch/extension.h", "torch/torch.h", "torch/all.h")  # each includes torch's whole C++ API

_LINE_MARKER = re.compile(r'\n# ([0-9]+) "(.*)"( [12])?[ 34]*(?=\n)')
_ENTERS, _RETURNS = " 1", " 2"
_INCLUDE = re.compile(r'\n#include(?:_next)? ([<"][^>"\n]*[>"])')
_PRECOMPILED = re.compile(r'\n#pragma GCC pch_preprocess "(.*)"')
_MACRO_LINE = re.compile(r"\n#(?:define|undef) (\w+).*")
_CODE_LINE = re.compile(r"\n(?!#(?:define|undef|include|include_next) ) *(\S.*)")
_CODE_OR_MACRO = re.compile(r"\n(?!#include) *\S")
_NOTABLE_SHARE = 0.1  # a last include with a smaller share of the text is left out of the preamble


class Piece(NamedTuple):
    """The text between two line markers."""

    files: tuple[str, ...]  # the stack of open headers, outermost first, without the source
    line: str
    text: str
    included_as: str  # the #include's argument, such as <vector>, if this piece starts a header


class Preamble(NamedTuple):
    """The third-party headers that a source includes before any code of its own."""

    text: str  # the text of a header that has the same includes, under the same macros
    last_name: str  # the name in the preamble's last #include
    last_start: int  # the index of the first piece from that last #include
    end: int  # the index of the first piece after the preamble


def code_in(pieces: Iterable[Piece]) -> list[str]:
    """Return the pieces' lines of code, without blank lines, macro definitions and includes."""
    return _CODE_LINE.findall("".join(piece.text for piece in pieces))


def digest_of(pieces: Iterable[Piece]) -> str:
    """Return a digest of the pieces' code and macros, with their files and line numbers."""
    digest = hashlib.sha256()
    for piece in pieces:
        if _CODE_OR_MACRO.search(piece.text):
            digest.update(os.fsencode(f"\0{piece.files[-1]}\0{piece.line}{piece.text}"))
    return digest.hexdigest()


def _as_header(directives: list[str]) -> str:
    """Return a header with these directives. It ends by undefining their macros, as the source defines them again."""
    text = "".join(directives)
    defined = dict.fromkeys(re.findall(r"\n#define (\w+)", text))
    return (text + "".join(f"\n#undef {name}" for name in defined) + "\n").lstrip()


class Preprocessed:
    """The output of one preprocessor pass over one source."""

    def __init__(self, output: bytes, real_path: Callable[[str], str], is_own: Callable[[str], bool]) -> None:
        @functools.cache
        def path_of(quoted: str) -> str:
            return real_path(os.fsdecode(codecs.escape_decode(os.fsencode(quoted))[0]) if "\\" in quoted else quoted)

        self._is_own = functools.cache(is_own)
        self.pieces: list[Piece] = []
        self.start = 0  # the index of the source's first piece. Earlier pieces come from flags such as -include.
        self.precompiled_header = ""  # the path of any precompiled header that gcc used for an -include flag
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
        """Return whether the piece is from the source, or from an op's header that no third-party header included."""
        return all(map(self._is_own, piece.files))

    def _leading_includes(self) -> Iterable[tuple[Preamble, int]]:
        """Yield each possible preamble, shortest first, with the length of the text that its last include adds."""
        directives: list[str] = []
        first = None
        for number, piece in enumerate(self.pieces[self.start :], self.start):
            if not self.is_own(piece):
                first = number if first is None else first
                continue
            if first is not None:
                directives.append(f"\n#include {(spelling := self.pieces[first].included_as)}")
                length = sum(len(each.text) for each in self.pieces[first:number])
                yield Preamble(_as_header(directives), spelling[1:-1], first, number), length
                first = None
            if _CODE_LINE.search(piece.text):
                return
            directives += (line[0] for line in _MACRO_LINE.finditer(piece.text))

    @functools.cached_property
    def preamble(self) -> Preamble | None:
        """Return the includes up to the first umbrella header, or else up to the last large include."""
        includes = list(self._leading_includes())
        total = sum(length for _, length in includes)
        umbrellas = [preamble for preamble, _ in includes if preamble.last_name in UMBRELLAS]
        notable = [preamble for preamble, length in includes if length >= _NOTABLE_SHARE * total]
        return next(iter(umbrellas or reversed(notable)), None)

    @functools.cached_property
    def in_preamble(self) -> list[Piece]:
        """Return the pieces from third-party headers, up to the end of the preamble."""
        end = self.preamble.end if self.preamble else 0
        return [piece for piece in self.pieces[:end] if not self.is_own(piece)]

    @property
    def after_preamble(self) -> list[Piece]:
        return self.pieces[self.preamble.end if self.preamble else 0 :]

    @functools.cached_property
    def preamble_digest(self) -> str:
        return digest_of(self.in_preamble)
