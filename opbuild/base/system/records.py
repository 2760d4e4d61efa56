"""Reads and writes small JSON records. Records only save work, so `read` and `write` ignore failures."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opbuild.errors import logger

_Row = TypeVar("_Row", bound=NamedTuple)

LARGEST = 16 << 20  # bytes; an op that includes all of a large template library lists thousands of files


def read_small(path: Path) -> bytes:
    """Return a file's bytes. Raise OSError, without blocking, if the path is a pipe or a huge file."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST:
            raise OSError(0, f"it is not a file of at most {LARGEST} bytes")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(record := json.loads(read_small(path)), dict):
            return record
    return {}


def write(path: Path, record: dict[str, Any]) -> None:
    """Replace the record atomically."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(exist_ok=True)
        temporary.write_text(json.dumps(record))
        temporary.replace(path)
    except OSError as error:
        logger.info("cannot write %s: %s", path, error)
        with contextlib.suppress(OSError):
            temporary.unlink()


def known_fields(kind: type[_Row], values: Sequence[Any]) -> _Row:
    """Build a named tuple from stored values, and drop any values that a later release has appended."""
    return kind(*values[: len(kind._fields)])
