"""Checks that this system is supported, and lets a load get along with the program's forks.

A forked child has only the thread that forked. If another thread was importing a module just then, the child could
never import that module. So a fork waits until each thread that is loading an op has ended or gone to sleep.

If that wait spans the first import of filelock, its own fork handler prints one ignored exception. That does no harm.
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

_LONGEST_POSTPONEMENT = 20  # seconds, in case the loading thread is itself waiting for the one that forks

_busy_threads: set[int] = set()
_forking = threading.RLock()  # held from just before a fork until just after it


def require_supported() -> None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise OpBuildError("this system is not supported", "64-bit Linux", sys.platform, "use Linux, or WSL 2")


def after_fork(action: Callable[[], object]) -> None:
    """Run `action` in each forked child."""
    if hasattr(os, "register_at_fork"):  # opbuild must still import where there is no fork, to give its message
        os.register_at_fork(after_in_child=action)


def _become_busy() -> None:
    with _forking:
        _busy_threads.add(threading.get_ident())


@contextlib.contextmanager
def forks_postponed() -> Iterator[None]:
    """Keep other threads from forking, except where this one allows it. It also serves as a decorator."""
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
    """Let other threads fork for a while, within `forks_postponed`. Nothing may be imported meanwhile."""
    was_busy = threading.get_ident() in _busy_threads
    _busy_threads.discard(threading.get_ident())
    try:
        yield
    finally:
        if was_busy:
            _become_busy()


def sleep(seconds: float) -> None:
    """Wait, in the one way that a load may. Other threads may fork meanwhile, and green threads get their turn."""
    with forks_allowed():
        time.sleep(seconds)


def _wait_for_busy_threads() -> None:
    thread = threading.get_ident()
    was_busy = thread in _busy_threads
    _busy_threads.discard(thread)  # or two loads that both fork would wait for each other
    deadline = time.monotonic() + _LONGEST_POSTPONEMENT
    try:
        _forking.acquire()
        while _busy_threads and time.monotonic() < deadline:
            time.sleep(0.001)
    except KeyboardInterrupt:  # Python ignores what a fork handler raises, so it is raised again just afterwards
        threading.Timer(0.1, _thread.interrupt_main).start()
    if was_busy:
        _busy_threads.add(thread)


def _end_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # it was interrupted, or this module was imported in the meantime
        _forking.release()


def _end_fork_in_child() -> None:
    global _forking
    _forking = threading.RLock()
    _busy_threads.intersection_update({threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_busy_threads, after_in_parent=_end_fork_in_parent, after_in_child=_end_fork_in_child
    )
