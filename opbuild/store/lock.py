"""Takes turns at building. The lock only saves work, so every way it can fail ends in building anyway."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from packaging.version import Version

from opbuild import manifest, settings
from opbuild.errors import OpBuildError, announce, logger
from opbuild.store.layout import Store
from opbuild.store.publish import write_note


def _read_note(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(note := json.loads(manifest.read_small(path)), dict):
            return note
    return {}


class Turn:
    """Passes a failure to those who waited for it, so that many ranks do not each repeat a failing build."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier = _read_note(path)

    def raise_if_it_just_failed(self) -> None:
        note = _read_note(self._path)
        # A waiter with another compiler or toolkit may well succeed.
        if note != self._earlier and note.get("settings") == self._settings():
            with contextlib.suppress(TypeError, KeyError):
                raise OpBuildError(*note["error"])

    def share(self, error: OpBuildError) -> None:
        write_note(self._path, {"attempt": os.urandom(8).hex(), "settings": self._settings(), "error": error.args})

    @staticmethod
    def _settings() -> list[str]:
        return [socket.gethostname(), *map(settings.text, ("CXX", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "PATH"))]


def _acquire(base: Path, op: str) -> filelock.BaseFileLock | None:
    path, holder_note, timeout = base.with_suffix(".lock"), base.with_suffix(".holder"), settings.lock_timeout()
    try:
        if Version(filelock.__version__) < Version("3.30"):
            raise OSError(f"filelock {filelock.__version__} is not fork-safe; install 3.30 or later")
        # A soft lock that a dead holder leaves on another host would never clear. The file is never unlinked.
        lock = filelock.FileLock(path, fallback_to_soft=False, preserve_lock_file=True)
        try:
            lock.acquire(timeout=min(timeout, 0.1))
        except filelock.Timeout:
            holder = _read_note(holder_note).get("holder", "another process")
            announce(f"waiting up to {timeout:g} s for {holder} to build {op}")
            lock.acquire(timeout=timeout)
    except filelock.Timeout:
        announce(f"stopped waiting after {timeout:g} s (OPBUILD_LOCK_TIMEOUT); building {op} here")
        return None
    except (OSError, NotImplementedError) as error:
        logger.warning("opbuild: cannot lock %s (%s); other processes may build %s too", path, error, op)
        return None
    write_note(holder_note, {"holder": f"pid {os.getpid()} on {socket.gethostname()}"})
    return lock


@contextlib.contextmanager
def take_turn(store: Store, op: str, identity: str) -> Iterator[Turn]:
    base = store.home / "locks" / f"{op}-{identity}"
    turn = Turn(base.with_suffix(".failed"))
    lock = _acquire(base, op)
    try:
        yield turn
    finally:
        if lock:
            with contextlib.suppress(OSError):
                lock.release()
