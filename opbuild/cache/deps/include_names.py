"""Finds the names of the files that a source, a linker script or a thin archive refers to, in all #if branches.

A tool's depfile lists only the files that the tool opened. The text also shows the names that found no file, and the
names that led to a file that had been included before.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from opbuild.cache.deps.scanner import PRECOMPILED

_COMMENT = r"/\*(?:[^*]|\*(?!/))*\*/"
_GAP = rf"(?:[ \t]|{_COMMENT})*"
# The rest of the line is matched in a lookahead, so that a match that runs too far cannot swallow the next directive.
_DIRECTIVE = re.compile(rf"(?:^|\*/|\ufeff)[ \t]*(?:#|%:)(?={_GAP}(\w+){_GAP}((?:{_COMMENT}|.)*))", re.MULTILINE)
_INCLUDES = ("include", "include_next", "import", "embed")
_NAME = re.compile(r'"(?P<quoted>[^"\n]+)"|<(?P<angled>[^<>\n]+)>')
_PLAIN_MENTION = re.compile(rf"include(?:_next)?[ \t(]*(?:{_NAME.pattern})")
_TEST_OF_A_MACRO = re.compile(rf'has_(?:include|embed)\w*{_GAP}\({_GAP}[^"<\s/]', re.IGNORECASE)
_STAND_IN_FOR_A_TEST = re.compile(r"__has_(?:include|include_next|embed)\b")  # headers define these for old compilers
_FOR_THE_ASSEMBLER = re.compile(r"\.incbin|\.include(?:\\t|[ \t])*\\?\"", re.IGNORECASE)
_ASSEMBLER_INPUT = re.compile(r'\.(?:incbin|include)\s*"([^"\n]+)"', re.IGNORECASE)
_OWN_PATH = ("__FILE__", "__BASE_FILE__", "__builtin_FILE", "source_location")
_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")

_SCRIPT_INCLUDE = re.compile(r'\bINCLUDE\s+(?:"([^"\n]+)"|([^\s;]+))')
_BINARIES, _LONGEST_SCRIPT = (b"\x7fELF", b"!<arch>"), 1 << 20
_THIN_ARCHIVE = b"!<thin>\n"
_MEMBER_HEADER, _SIZE_FIELD = 60, slice(48, 58)


@dataclass
class IncludeNames:
    """The names of other files that one file refers to, and the traits of its text that matter for caching."""

    searched: set[str] = field(default_factory=set)  # names looked for in the search folders
    beside: set[str] = field(default_factory=set)  # names looked for in the file's own folder
    tested: set[str] = field(default_factory=set)  # names that __has_include tests for
    unlisted: set[str] = field(default_factory=set)  # names of files that a tool reads but leaves out of its depfile
    conditions: set[str] = field(default_factory=set)  # the text of each #if and #elif
    needs_preprocessor: bool = False  # macros may produce further names, which only the preprocessor can tell
    names_itself: bool = False  # the file may put its own path into the program, as __FILE__ does
    reads_the_clock: bool = False  # the file may put the time of the compile into the program, as __DATE__ does

    def _names(self) -> tuple[set[str], ...]:
        return self.searched, self.beside, self.tested, self.unlisted

    def to_json(self) -> list[list[str]]:
        return list(map(sorted, self._names()))

    @classmethod
    def from_json(cls, value: list[list[str]]) -> IncludeNames:
        searched, beside, tested, unlisted = map(set, value)
        return cls(searched, beside, tested, unlisted)

    def update(self, other: IncludeNames) -> None:
        for ours, theirs in zip(self._names(), other._names(), strict=True):
            ours |= theirs

    def add(self, name: re.Match[str], *, is_tested: bool = False) -> None:
        text = name["quoted"] or name["angled"]
        self.searched.add(text)
        if name["quoted"]:
            self.beside.add(text)
        if is_tested:
            self.tested.add(text)

    def add_precompiled_headers(self) -> None:
        """Add x.h.gch for each header x.h. A compiler may read the .gch file instead, and then lists neither file."""
        for names in (self.searched, self.beside):
            precompiled = {name + PRECOMPILED[0] for name in names - self.tested}
            names |= precompiled
            self.unlisted |= precompiled

    def add_assembler_inputs(self, text: str) -> None:
        names = set(_ASSEMBLER_INPUT.findall(text))
        self.searched |= names
        self.unlisted |= names


def text_of(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def in_source(text: str) -> IncludeNames:
    text = re.sub(r"\\[ \t]*\n", "", text.replace("\r\n", "\n").replace("\r", "\n"))
    found = IncludeNames(needs_preprocessor=bool(_FOR_THE_ASSEMBLER.search(text)))
    found.names_itself = any(word in text for word in _OWN_PATH)
    found.reads_the_clock = bool(_CLOCK.search(text))
    for directive, rest in _DIRECTIVE.findall(text):
        if directive in _INCLUDES:
            if name := _NAME.match(rest):
                found.add(name)
            else:
                found.needs_preprocessor = True
        elif directive in ("if", "elif"):
            found.conditions.add(re.sub(_COMMENT, " ", rest))
            found.needs_preprocessor |= bool(_TEST_OF_A_MACRO.search(rest))
            for name in _NAME.finditer(rest) if "has_" in rest.lower() else ():
                found.add(name, is_tested=True)
        elif directive == "define" and not _STAND_IN_FOR_A_TEST.match(rest):
            found.needs_preprocessor |= "__has_include" in rest or "__has_embed" in rest
    found.add_precompiled_headers()
    found.add_assembler_inputs(text)
    return found


def in_supplied(path: str) -> set[str]:
    """Return the names that a header includes, by a rough scan that is quick enough for torch's and system headers."""
    return {name["quoted"] or name["angled"] for name in _PLAIN_MENTION.finditer(text_of(path))}


def in_library(path: str) -> IncludeNames:
    """Return the files that a linker script INCLUDEs, or the members of a thin archive. Some linkers omit both.

    Each member's name starts with ./ so that the member is not mistaken for a linked file of the same name.
    """
    with open(path, "rb") as file:
        if (start := file.read(len(_THIN_ARCHIVE))) != _THIN_ARCHIVE:
            text = "" if start.startswith(_BINARIES) else os.fsdecode(start + file.read(_LONGEST_SCRIPT))
            names = {quoted or plain for quoted, plain in _SCRIPT_INCLUDE.findall(text)}
            return IncludeNames(searched=names, unlisted=set(names))
        # The archive's table of member names, called //, comes first or right after the symbol table.
        while (header := file.read(_MEMBER_HEADER)).startswith(b"/"):
            size = int(header[_SIZE_FIELD])
            table = file.read(size + size % 2)
            if header.startswith(b"//"):
                return IncludeNames(beside={os.path.join(".", name) for name in os.fsdecode(table).split("/\n")[:-1]})
    return IncludeNames()
