"""Decides how many compiles run at once: as many as the cores and the free memory allow."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

from opbuild.base import settings
from opbuild.base.system import cgroups

_SPREAD_OVER_MACHINES = ("distcc", "icecc", "sccache")
_BETWEEN_CHECKS = 1  # seconds between checks of the free memory, which other programs can change


def job_count(compiler: Sequence[str] = ()) -> int:
    """Return the most jobs to run at once. MAX_JOBS can exceed the cores only with a wrapper such as distcc."""
    cores = min(filter(None, (len(os.sched_getaffinity(0)), cgroups.quota())))
    programs = " ".join([*map(os.path.realpath, compiler[:1]), settings.text("CCACHE_PREFIX")])
    wanted = settings.max_jobs() or cores
    return wanted if any(name in programs for name in _SPREAD_OVER_MACHINES) else min(wanted, cores)


class Cancelled(Exception):
    """The signal that a waiting job will not start, because another command has failed."""


class Scheduler:
    """A first-come, first-served queue of jobs. One job may always run, however little memory is free."""

    def __init__(self, most_jobs: int) -> None:
        self._most_jobs, self._changed = most_jobs, threading.Condition()
        self._waiting: list[int] = []
        self._running: list[float] = []  # the expected peak memory of each running job, in bytes
        self._budget, self._has_seen_a_kill = 0.0, False
        self._is_cancelled: dict[int, bool] = {}  # for each thread, whether its latest request was cancelled

    def _has_room_for(self, peak: float) -> bool:
        free = cgroups.free_memory()
        if not self._running:
            self._budget = free
            return True
        # Check both limits: `free` misses jobs that have only just started, and the budget misses other programs.
        return len(self._running) < self._most_jobs and sum(self._running) + peak < self._budget and peak < free

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Mark this thread as serving a command. If the block raises an error, cancel the other requests."""
        with self._changed:
            self._is_cancelled[thread := threading.get_ident()] = False
        try:
            yield
        except Exception:
            if not self._is_cancelled[thread]:
                self.cancel_requests()
            raise

    @contextlib.contextmanager
    def slot(self, peak: float) -> Iterator[None]:
        """Wait until a job that needs `peak` bytes may run. With an infinite `peak`, the job runs alone."""
        with self._changed:
            self._waiting.append(thread := threading.get_ident())
            while not (self._is_cancelled.get(thread) or (self._waiting[0] == thread and self._has_room_for(peak))):
                self._changed.wait(_BETWEEN_CHECKS)
            self._waiting.remove(thread)
            self._changed.notify_all()
            if self._is_cancelled.get(thread):
                raise Cancelled
            self._running.append(peak)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(peak)
                self._changed.notify_all()

    def allow_one_more(self) -> None:
        """Raise the job limit by one, unless a job has been killed for lack of memory."""
        with self._changed:
            self._most_jobs += not self._has_seen_a_kill
            self._changed.notify_all()

    def note_a_kill(self) -> None:
        """Lower the job limit to half of the jobs that were running when a job was killed for lack of memory."""
        with self._changed:
            self._most_jobs = max(1, min(self._most_jobs, (len(self._running) + 1) // 2))
            self._has_seen_a_kill = True

    def cancel_requests(self) -> None:
        """Stop the current requests from starting a compile. Later requests are served as usual."""
        with self._changed:
            self._is_cancelled = dict.fromkeys(self._is_cancelled, True)
            self._changed.notify_all()
