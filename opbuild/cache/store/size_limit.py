"""Trims a cache to OPBUILD_CACHE_MAX_SIZE, but never removes an entry, which a process on any node may be using."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from opbuild.base.system import records
from opbuild.cache.store import prune
from opbuild.cache.store.layout import Store
from opbuild.errors import logger

_LIFE_OF_A_LOG = 86400  # seconds; newer logs are kept, because an error message may have just pointed to them
_ADDED = "size.added"
_UNIT = 1 << 16  # each byte of the _ADDED file stands for this much growth. Appending needs no lock.


def note_growth(store: Store, path: Path) -> None:
    """Add the size of a new file or folder to the cache's running estimate. Call this for each large addition."""
    with contextlib.suppress(OSError), open(store.home / _ADDED, "ab") as added:
        added.write(b"." * (prune.size_on_disk(path) // _UNIT + 1))


def _may_be_too_large(store: Store, limit: int) -> bool:
    last = records.read(store.size_note).get("bytes")
    with contextlib.suppress(OSError):
        return not isinstance(last, int) or last + os.path.getsize(store.home / _ADDED) * _UNIT > limit
    return True


def _removable(store: Store) -> list[prune.Item]:
    """Return the items that may be removed, in the order of removal.

    Entries are never removed here, because an entry in use may look unused: a load through a read-only mount does not
    even update the access time.
    """
    oldest_first = sorted(prune.leftovers(store), key=lambda item: -item.age)
    made_again = [item for kind in ("staging", "header", "object") for item in oldest_first if item.kind == kind]
    return made_again + [item for item in oldest_first if item.kind == "note" and item.age > _LIFE_OF_A_LOG]


def enforce(store: Store, limit: int) -> None:
    """Trim the cache if it may have outgrown `limit`. Call this after a build. A failure is only logged."""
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
