"""Lets one process at a time run a build. The lock only saves work, so if locking fails, the build runs anyway.

The lock's holder rewrites a heartbeat file twice a second while its build makes progress. Waiters watch that file, and
time it by their own clocks. If the file stays unchanged for OPBUILD_LOCK_TIMEOUT, all waiters move on to the next lock
file in a numbered series. The waiter that gets the new lock builds, and the others wait again.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from opbuild.base import settings
from opbuild.base.system import host, records
from opbuild.cache.store.layout import Store
from opbuild.errors import NotImportable, NoToolkit, NotOpenable, OpBuildError, announce, logger

_HEARTBEAT = 0.5  # seconds
_SHORTEST_TIMEOUT = 6 * _HEARTBEAT  # so that a late heartbeat is not mistaken for a dead holder
# The errors that are passed on to waiters. Other subclasses of OpBuildError make their caller retry or fall back.
_SHARED = {kind.__name__: kind for kind in (OpBuildError, NoToolkit, NotImportable, NotOpenable)}


class SharedFailure:
    """A build's failure, passed on to the processes that waited, so that many ranks do not each repeat the build."""

    def __init__(self, store: Store, name: str, places: Sequence[str]) -> None:
        """Create this before waiting, as only a later failure counts. `places` are the build's search folders."""
        self._places = places
        self._path = store.home / "locks" / f"{name}.failed"
        self._earlier = records.read(self._path)

    @contextlib.contextmanager
    def raised_or_shared(self) -> Iterator[None]:
        """Raise the failure of the build that this process waited for, if any. Otherwise share the block's failure."""
        note = records.read(self._path)
        if note != self._earlier and note.get("settings") == self._settings():
            with contextlib.suppress(TypeError, KeyError):
                raise _SHARED[note["type"]](*note["error"])
        try:
            yield
        except OpBuildError as error:
            if (kind := type(error).__name__) in _SHARED:
                note = {"attempt": os.urandom(8).hex(), "settings": self._settings(), "type": kind}
                records.write(self._path, note | {"error": error.args})
            raise

    def _settings(self) -> list[str]:
        """Return this build's host, variables and folders. A waiter with other values may succeed, so it builds."""
        variables = map(settings.text, ("CXX", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "PATH"))
        return [socket.gethostname(), *variables, *self._places]


def _acquired(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True


def _wait(lock: filelock.BaseFileLock, heartbeat: Path, op: str, timeout: float) -> bool:
    """Return True once the lock is acquired, or False if the lock's holder has stopped making progress."""
    if _acquired(lock, min(timeout, 0.1)):
        return True
    note, last_sign = records.read(heartbeat), time.monotonic()
    announce(f"waiting for {note.get('holder', 'another process')} to build {op}")
    while timeout and time.monotonic() - last_sign < max(timeout, _SHORTEST_TIMEOUT):
        if _acquired(lock, _HEARTBEAT):
            return True
        if (newer := records.read(heartbeat)) and newer != note:
            note, last_sign = newer, time.monotonic()
    holder = note.get("holder", "the other process")
    announce(f"stopped waiting after {timeout:g} s (OPBUILD_LOCK_TIMEOUT) with no sign of work on {op} from {holder}")
    return False


def _acquire(base: Path, op: str, timeout: float) -> filelock.BaseFileLock | None:
    try:
        for takeovers in itertools.count():
            path = Path(f"{base}-{takeovers}.lock" if takeovers else f"{base}.lock")
            # Never fall back to a soft lock: if its holder died on another host, nothing would release it.
            lock = filelock.FileLock(path, fallback_to_soft=False, preserve_lock_file=True)
            if _wait(lock, path.with_suffix(".holder"), op, timeout):
                return lock
    except (OSError, NotImplementedError, TypeError) as error:  # TypeError: a project's own filelock is too old
        logger.warning("opbuild: cannot lock %s (%s); other processes may build %s too", base, error, op)
    return None


@contextlib.contextmanager
def _beating(heartbeat: Path, is_working: Callable[[], bool]) -> Iterator[None]:
    holder, finished = f"pid {os.getpid()} on {socket.gethostname()}", threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT):
            if is_working():
                records.write(heartbeat, {"holder": holder, "beat": time.time()})

    records.write(heartbeat, {"holder": holder, "beat": time.time()})
    with contextlib.suppress(RuntimeError):  # the process limit was hit, which the build will report
        threading.Thread(target=beat, name="opbuild-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextlib.contextmanager
def hold(
    store: Store, op: str, name: str, is_working: Callable[[], bool], *, is_per_object: bool = False
) -> Iterator[None]:
    """Wait until no other process is working on the build called `name`, and keep others waiting meanwhile.

    `is_per_object` is for the many locks on single objects. Such a lock has a short timeout, and its files are removed.
    """
    timeout = min(settings.lock_timeout(), _SHORTEST_TIMEOUT) if is_per_object else settings.lock_timeout()
    # filelock blocks while another thread forks. If that fork also waited for this thread, both would hang.
    with host.forks_allowed():
        lock = _acquire(store.home / "locks" / name, op, timeout)
    if not lock:
        yield
        return
    heartbeat = Path(lock.lock_file).with_suffix(".holder")
    try:
        with _beating(heartbeat, is_working):
            yield
    finally:
        with contextlib.suppress(OSError):
            for path in (heartbeat, lock.lock_file) if is_per_object else ():
                os.unlink(path)
        with host.forks_allowed(), contextlib.suppress(OSError):
            lock.release()
            del lock  # filelock's finaliser can also block on a fork, so run it inside `forks_allowed`
