"""Takes stamps (fingerprints) of programs and system headers, and tells later whether those files have changed."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opbuild.base.system import digest

# Maps each path to [] if the file was absent, or else to [a digest or summary of its contents, its ctime].
# A file with the same ctime need not be read. A file with another ctime, as on another node, is compared by contents.
Stamps = Mapping[str, Sequence[Any]]
_LARGEST_READ = 1 << 20  # bytes
_HEADERS = (".h", ".hpp", ".cuh")  # always hashed, however large, because pip gives each copy a new mtime


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _contents(path: str, status: os.stat_result) -> str:
    is_worth_reading = status.st_size <= _LARGEST_READ or path.endswith(_HEADERS)
    if is_worth_reading and os.path.isfile(path) and os.access(path, os.R_OK):
        return digest.for_file(path)[:16]
    return f"{status.st_size} bytes of {int(status.st_mtime)}"  # container images round the mtime to seconds


def take(paths: Iterable[str]) -> Stamps:
    statuses = {path: status_of(path) for path in sorted(paths)}
    return {path: [_contents(path, status), status.st_ctime_ns] if status else [] for path, status in statuses.items()}


def without_times(stamps: Stamps) -> Stamps:
    return {path: [stamp[0], 0] if stamp else [] for path, stamp in stamps.items()}


def first_change(stamps: Stamps, *, may_be_absent: bool = False) -> str:
    """Describe the first file that differs from its stamp, or return "". `may_be_absent` allows deleted files."""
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
    """Return one digest of these files' contents, regardless of their paths. Unchanged files are hashed only once."""
    statuses = ((path, status_of(path)) for path in paths)
    digests = (_digest_while_unchanged(path, each.st_ino, each.st_ctime_ns) for path, each in statuses if each)
    return digest.for_value(sorted(digests))
