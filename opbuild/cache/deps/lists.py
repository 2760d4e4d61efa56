"""Parses the lists of input files that compilers and linkers write: depfiles and linker traces."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

# In a depfile, a blank in a name is escaped with a backslash, and any backslashes just before the blank are doubled.
_ESCAPE = re.compile(r"(?P<doubled>(?:\\\\)*)\\(?P<blank>[ \t])|\\(?P<sign>[#:])|\$\$")


def _unescaped(escape: re.Match[str]) -> str:
    if escape["blank"]:
        return escape["doubled"][::2] + escape["blank"]
    return escape["sign"] or "$"


def listed_in_depfile(text: str) -> list[str]:
    """Return the prerequisites of the first rule in make's syntax, as compilers write it."""
    first_rule = re.split(r"(?<!\\)\n", text.lstrip(), maxsplit=1)[0]
    prerequisites = first_rule.replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ \t#:]|[^ \t\n])+", prerequisites)
    return [_ESCAPE.sub(_unescaped, word) for word in words]


def listed_by_linker(text: str, folder: Path) -> Iterator[str]:
    """Yield the files in the trace of GNU ld, gold, lld or mold, which has run in `folder`."""
    for line in text.split("\n"):
        line = line.removeprefix("trace: ")
        # A line is a bare path, or has the form "-lf (FILE)", "(FILE)member" or "FILE(member)".
        for path in (line, *re.findall(r"^(?:-l\S+ )?\((.*)\)", line), line.rpartition("(")[0]):
            if path and os.path.isfile(os.path.join(folder, path)):
                yield path
                break
