"""Reads and writes small JSON records. They only save work, so one that cannot be written or read is let go."""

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
    """Return a record's bytes. A pipe or a huge file in its place raises OSError at once."""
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
    """Replace the record at once."""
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
    """Return a named tuple from its stored values, less any that a later release has added at the end."""
    return kind(*values[: len(kind._fields)])
