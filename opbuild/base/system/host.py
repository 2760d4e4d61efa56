"""Checks that this system is supported, and makes it safe for a program to fork while another thread loads an op.

A forked child has only the thread that forked. If another thread was importing a module just then, the child could
never import that module. So a fork waits until each thread that is loading an op has finished or gone to sleep.

If filelock is first imported during that wait, filelock's fork handler prints one ignored exception, which is harmless.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from opbuild.errors import OpBuildError

_LONGEST_POSTPONEMENT = 20  # seconds; bounded, because the loading thread may be waiting for the forking thread

_busy_threads: set[int] = set()
_forking = threading.RLock()  # held from just before a fork until just after it


def require_supported() -> None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise OpBuildError("this system is not supported", "64-bit Linux", sys.platform, "use Linux, or WSL 2")


def after_fork(action: Callable[[], object]) -> None:
    """Run `action` in each forked child."""
    if hasattr(os, "register_at_fork"):  # absent on Windows, where `require_supported` must still get to report
        os.register_at_fork(after_in_child=action)


def _become_busy() -> None:
    with _forking:
        _busy_threads.add(threading.get_ident())


@contextlib.contextmanager
def forks_postponed() -> Iterator[None]:
    """Make forks in other threads wait until this block ends or enters `forks_allowed`. Also works as a decorator."""
    thread = threading.get_ident()
    if thread in _busy_threads:
        yield
        return
    _become_busy()
    try:
        yield
    finally:
        _busy_threads.discard(thread)


@contextlib.contextmanager
def forks_allowed() -> Iterator[None]:
    """Let other threads fork during this block, inside `forks_postponed`. The block must not import anything."""
    was_busy = threading.get_ident() in _busy_threads
    _busy_threads.discard(threading.get_ident())
    try:
        yield
    finally:
        if was_busy:
            _become_busy()


def sleep(seconds: float) -> None:
    """Sleep, and let other threads fork or green threads run meanwhile. A load must use this for every wait."""
    with forks_allowed():
        time.sleep(seconds)


def _wait_for_busy_threads() -> None:
    thread = threading.get_ident()
    was_busy = thread in _busy_threads
    _busy_threads.discard(thread)  # otherwise two loading threads that both fork would wait for each other
    deadline = time.monotonic() + _LONGEST_POSTPONEMENT
    try:
        _forking.acquire()
        while _busy_threads and time.monotonic() < deadline:
            time.sleep(0.001)
    except KeyboardInterrupt:  # Python drops an exception from a fork handler, so repeat the interrupt later
        threading.Timer(0.1, _thread.interrupt_main).start()
    if was_busy:
        _busy_threads.add(thread)


def _end_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # not held if the wait was interrupted, or never ran for this fork
        _forking.release()


def _end_fork_in_child() -> None:
    global _forking
    _forking = threading.RLock()
    _busy_threads.intersection_update({threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_busy_threads, after_in_parent=_end_fork_in_parent, after_in_child=_end_fork_in_child
    )
