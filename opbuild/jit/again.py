"""Tries a load or a build again when its inputs change under it, as they do when each rank writes the same file."""

from __future__ import annotations

from collections.abc import Callable

from opbuild.errors import SourcesChanged, announce
from opbuild.jit.op import LoadedOp

_MOST_ATTEMPTS = 8


def if_sources_change(attempt: Callable[[], LoadedOp]) -> LoadedOp:
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return attempt()
        except SourcesChanged as error:
            announce(f"{': '.join((error.summary, *error.found[:1]))}, so it starts again")
    return attempt()
