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
        if isinstance(note := json.loads(manifest.read_small(path)), dict):
            return note
    return {}


def write(path: Path, note: dict[str, Any]) -> None:
    """Replace the note at once."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(exist_ok=True)
        temporary.write_text(json.dumps(note))
        temporary.replace(path)
    except OSError as error:
        logger.info("cannot write %s: %s", path, error)
        with contextlib.suppress(OSError):
            temporary.unlink()


def keep_log(text: str, op: str, folder: Path) -> str:
    """Returns the log's path. On a full disk the log may still fit in the temporary folder."""
    import tempfile

    name = f"{op}-{os.urandom(8).hex()}.log"
    for find_folder in (lambda: folder, tempfile.gettempdir):
        with contextlib.suppress(OSError):
            path = Path(find_folder(), name)
            try:
                path.parent.mkdir(exist_ok=True)
                path.write_text(text, errors="replace")
                return str(path)
            except OSError:
                path.unlink()
    return ""
