"""Limits the disk space of precompiled headers. They are large and only save time, so they are removed first."""

from __future__ import annotations

import os

from opbuild.cache.store import prune, publish
from opbuild.cache.store.layout import Store

_SHARE = 3  # precompiled headers may take one third of the cache's size limit
_RESERVED_BYTES = 128 << 20  # free space, on the disk or in the quota, that is kept for objects and entries
_IN_USE_SECONDS = 600  # a header that was used this recently is not removed to make room for another header


def _can_write(store: Store, size: int) -> bool:
    """Return whether `size` more bytes fit, by allocating them. A disk quota shows in no other way."""
    try:
        with publish.staging(store) as folder, open(folder / "trial", "wb") as trial:
            os.posix_fallocate(trial.fileno(), 0, size)
    except OSError:
        return False
    return True


def _remove_until(store: Store, most: float, *, least_age: float) -> bool:
    """Remove least recently used headers until the rest take at most `most` bytes. Return whether that succeeded."""
    headers = sorted(prune.headers(store), key=lambda item: -item.age)
    removable = [item for item in headers if item.age >= least_age and item.path.is_dir()]
    size = sum(item.size for item in headers)
    if least_age and size - sum(item.size for item in removable) > most:
        return False
    return prune.remove_until(removable, size, most) <= most


def make_room(store: Store, limit: int, size: int, *, is_written: bool = False) -> bool:
    """Remove unused headers to fit a new header of `size` bytes, and return whether it fits. `limit` 0 is no limit."""
    is_within_limit = not limit or _remove_until(store, limit // _SHARE - size, least_age=_IN_USE_SECONDS)
    return is_within_limit and _can_write(store, _RESERVED_BYTES + (0 if is_written else size))


def free_space(store: Store, limit: int) -> None:
    """Free space before a build: remove all headers if the disk is nearly full, or else trim them to their share."""
    if any(store.headers.glob("*/*")):
        if not _can_write(store, _RESERVED_BYTES):
            _remove_until(store, 0, least_age=0)
        elif limit:
            _remove_until(store, limit // _SHARE, least_age=0)
