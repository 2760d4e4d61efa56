"""Tries a load or a build again when its inputs change under it, as they do when each rank writes the same file."""

from __future__ import annotations

from collections.abc import Callable

from opbuild.errors import MissingFile, SourcesChanged, announce
from opbuild.library.op import LoadedOp
from opbuild.library.spec import OpSpec

_MOST_ATTEMPTS = 8


def if_sources_change(spec: OpSpec, attempt: Callable[[], LoadedOp]) -> LoadedOp:
    """Return what `attempt` gives. Inline sources are written anew, as `cache clear` may have removed them."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return attempt()
        except (SourcesChanged, MissingFile) as error:
            if isinstance(error, MissingFile) and not spec.texts:
                raise
            announce(f"{': '.join((error.summary, *error.found[:1]))}, so it starts again")
            from opbuild.store import inline  # a warm load does not need it

            inline.write(spec.name, spec.texts)
    return attempt()
