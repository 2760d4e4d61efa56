"""Keeps the logs of builds."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from opbuild.cache.store.layout import Store


def keep(store: Store, op: str, text: str) -> str:
    """Write a log into the store, or else into the temporary folder. Return its path, or "" if both writes fail."""
    name = f"{op}-{os.urandom(8).hex()}.log"
    for find_folder in (lambda: store.home / "logs", tempfile.gettempdir):
        with contextlib.suppress(OSError):
            path = Path(find_folder(), name)
            try:
                path.parent.mkdir(exist_ok=True)
                path.write_text(text, errors="replace")
                return str(path)
            except OSError:
                path.unlink()
    return ""
