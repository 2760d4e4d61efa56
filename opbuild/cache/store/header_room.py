"""Limits what precompiled headers take. They are large and only save time, so they give way to everything else."""

from __future__ import annotations

import os

from opbuild.cache.store import prune, publish
from opbuild.cache.store.layout import Store

_SHARE = 3  # they get a third of the cache's limit
_SPARE = 128 << 20  # bytes of the disk or the quota that they leave for what a build must keep
_IN_USE = 600  # seconds after its last use for which one does not give way to another


def _can_write(store: Store, size: int) -> bool:
    """Return whether so many more bytes fit. Only a trial shows a quota."""
    try:
        with publish.staging(store) as folder, open(folder / "trial", "wb") as trial:
            os.posix_fallocate(trial.fileno(), 0, size)
    except OSError:
        return False
    return True


def _remove_until(store: Store, most: float, *, least_age: float) -> bool:
    """Remove the least recently used until the rest take at most so many bytes, and return whether they do."""
    headers = sorted(prune.headers(store), key=lambda item: -item.age)
    removable = [item for item in headers if item.age >= least_age and item.path.is_dir()]
    size = sum(item.size for item in headers)
    if least_age and size - sum(item.size for item in removable) > most:
        return False
    return prune.remove_until(removable, size, most) <= most


def make_room(store: Store, limit: int, size: int, *, is_written: bool = False) -> bool:
    """Return whether a new header of this size fits, once unused ones have gone. A `limit` of 0 means none."""
    is_within_limit = not limit or _remove_until(store, limit // _SHARE - size, least_age=_IN_USE)
    return is_within_limit and _can_write(store, _SPARE + (0 if is_written else size))


def give_way(store: Store, limit: int) -> None:
    """Remove them all if the disk is nearly full, and else those beyond their share. Call this before a build."""
    if any(store.headers.glob("*/*")):
        if not _can_write(store, _SPARE):
            _remove_until(store, 0, least_age=0)
        elif limit:
            _remove_until(store, limit // _SHARE, least_age=0)
