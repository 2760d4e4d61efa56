"""Small records beside the entries. They only save work, so one that cannot be written or read is let go."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from opbuild.errors import logger
from opbuild.store import manifest


def read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(record := json.loads(manifest.read_small(path)), dict):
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
