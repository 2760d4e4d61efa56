"""Keeps a cache within OPBUILD_CACHE_MAX_SIZE, as far as that can harm no process on any node."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from opbuild.base.system import records
from opbuild.cache.store import prune
from opbuild.cache.store.layout import Store
from opbuild.errors import logger

_LIFE_OF_A_LOG = 86400  # seconds; an error may just have named it
_ADDED = "size.added"
_UNIT = 1 << 16  # bytes of the cache for each byte of that file, to which many can append at once


def note_growth(store: Store, path: Path) -> None:
    """Call this for each large thing that is added to a cache."""
    with contextlib.suppress(OSError), open(store.home / _ADDED, "ab") as added:
        added.write(b"." * (prune.size_on_disk(path) // _UNIT + 1))


def _may_be_too_large(store: Store, limit: int) -> bool:
    last = records.read(store.size_note).get("bytes")
    with contextlib.suppress(OSError):
        return not isinstance(last, int) or last + os.path.getsize(store.home / _ADDED) * _UNIT > limit
    return True


def _removable(store: Store) -> list[prune.Item]:
    """Return the items that may be removed, in the order in which they go.

    No entry is among them. A load writes nothing, and one through a read-only mount leaves no sign of use at all.
    """
    oldest_first = sorted(prune.leftovers(store), key=lambda item: -item.age)
    made_again = [item for kind in ("staging", "header", "object") for item in oldest_first if item.kind == kind]
    return made_again + [item for item in oldest_first if item.kind == "note" and item.age > _LIFE_OF_A_LOG]


def enforce(store: Store, limit: int) -> None:
    """Call this after a build. It never fails."""
    if not limit or not _may_be_too_large(store, limit):
        return
    last = records.read(store.size_note)
    try:
        (store.home / _ADDED).unlink(missing_ok=True)
        if (size := prune.size_on_disk(store.home)) > limit:
            size = prune.remove_until(_removable(store), size, limit)
    except OSError as error:
        logger.info("%s cannot be trimmed: %s", store.root, error)
        return
    if size > limit and not (last.get("is_too_large") and last.get("limit") == limit):
        logger.warning(
            "opbuild: the cache %s stays larger than OPBUILD_CACHE_MAX_SIZE, as its entries may be in use;"
            " `opbuild cache prune` can remove more",
            store.root,
        )
    records.write(store.size_note, {"limit": limit, "bytes": size, "is_too_large": size > limit})
