"""Stamps files by their paths, and tells whether they have changed. It is for programs and the system's headers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opbuild.base.system import digest

# By path: nothing for a file that was absent, or else its contents and the time at which it last changed in any way.
# While that time stays, the file need not be read. Nodes with equal files but other times still agree.
Stamps = Mapping[str, Sequence[Any]]
_LARGEST_READ = 1 << 20  # bytes
_HEADERS = (".h", ".hpp", ".cuh")  # These are read whatever their size, as pip gives each copy a time of its own.


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _contents(path: str, status: os.stat_result) -> str:
    is_worth_reading = status.st_size <= _LARGEST_READ or path.endswith(_HEADERS)
    if is_worth_reading and os.path.isfile(path) and os.access(path, os.R_OK):
        return digest.for_file(path)[:16]
    return f"{status.st_size} bytes of {int(status.st_mtime)}"  # packages keep this time, and images its seconds


def take(paths: Iterable[str]) -> Stamps:
    statuses = {path: status_of(path) for path in sorted(paths)}
    return {path: [_contents(path, status), status.st_ctime_ns] if status else [] for path, status in statuses.items()}


def without_times(stamps: Stamps) -> Stamps:
    return {path: [stamp[0], 0] if stamp else [] for path, stamp in stamps.items()}


def first_change(stamps: Stamps, *, may_be_absent: bool = False) -> str:
    """Return what has changed, or nothing."""
    for path, stamp in stamps.items():
        status = status_of(path)
        if not status:
            if stamp and not may_be_absent:
                return f"{path} has gone"
        elif not stamp:
            return f"{path} is new"
        elif status.st_ctime_ns != stamp[1] and _contents(path, status) != stamp[0]:
            return f"{path} has changed"
    return ""


@functools.lru_cache(maxsize=1 << 15)
def _digest_while_unchanged(path: str, inode: int, last_change: int) -> str:
    return digest.for_file(path)


def contents_digest(paths: Iterable[str]) -> str:
    """Return one digest of what these files hold, wherever they lie. A build reads each file once for this."""
    statuses = ((path, status_of(path)) for path in paths)
    digests = (_digest_while_unchanged(path, each.st_ino, each.st_ctime_ns) for path, each in statuses if each)
    return digest.for_value(sorted(digests))
