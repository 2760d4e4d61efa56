"""Writes sources that were given as strings to files in the cache."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.cache.store import places, publish
from opbuild.cache.store.layout import SHORT


def _as_file(op: str, name: str, lines: Sequence[str]) -> Path:
    text = "".join(f"{line}\n" for line in lines).encode()
    place = Path("inline", op, hashlib.sha256(text).hexdigest()[:SHORT], name)
    for store in places.caches()[0]:
        with contextlib.suppress(OSError):
            if (store.home / place).read_bytes() == text:
                return store.home / place
    store = places.writable()
    path = store.home / place
    try:
        with publish.staging(store) as staging:
            (staging / name).write_bytes(text)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.is_file() or path.read_bytes() != text:  # leave an equal file: another rank may be compiling it
                (staging / name).rename(path)
    except OSError as error:
        raise diagnose.from_os_error(error, store.root).error(f"cannot write the sources of {op}") from None
    return path


def write(op: str, texts: Mapping[str, Sequence[str]]) -> list[Path]:
    """Return a file for each text. The path holds the text's digest, so ranks share it and a reload writes nothing."""
    return [_as_file(op, Path(name).name, lines) for name, lines in texts.items()]
