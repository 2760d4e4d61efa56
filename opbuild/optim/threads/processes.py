"""Reads the process tree with psutil, and leaves out any process that cannot be inspected."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import psutil

_UNSEEN = (psutil.Error, OSError)  # the process has ended or is another user's, or there is no /proc


class Process(NamedTuple):
    """A snapshot of one process."""

    pid: int
    parent: int
    name: str

    def has_terminal(self) -> bool:
        with contextlib.suppress(*_UNSEEN):
            return bool(psutil.Process(self.pid).terminal())
        return False

    def cpus(self) -> frozenset[int]:
        """Return the CPUs that the process's main thread may run on, or an empty set if the process has ended."""
        with contextlib.suppress(*_UNSEEN):
            return frozenset(psutil.Process(self.pid).cpu_affinity() or ())
        return frozenset()

    def started_without(self, variable: str) -> bool:
        """Return whether the process is known to have started without this environment variable.

        Return False if unknown: another user's environment is unreadable, and setting a process's title wipes it.
        """
        with contextlib.suppress(*_UNSEEN):
            environment = psutil.Process(self.pid).environ()
            return bool(environment) and variable not in environment
        return False


def _find(pid: int) -> Process | None:
    with contextlib.suppress(*_UNSEEN):
        process = psutil.Process(pid)
        with process.oneshot():
            return Process(pid, process.ppid(), process.name())
    return None


def lineage() -> list[Process]:
    """Return this process, its parent, and all further ancestors."""
    process = _find(os.getpid())
    if process and process.parent != os.getppid():
        return []  # /proc belongs to another PID namespace, where our pid names a different process
    found: list[Process] = []
    while process and process not in found:
        found.append(process)
        process = _find(process.parent)
    return found


def counterparts(chain: Sequence[Process]) -> list[Process]:
    """Return the likely ranks: the launcher's descendants whose line of process names matches this rank's line.

    `chain` runs from this rank up to the launcher.
    """
    everyone = list(filter(None, map(_find, psutil.pids())))
    generation = [chain[-1]]
    for model in reversed(chain[:-1]):
        parents = {process.pid for process in generation}
        generation = [process for process in everyone if process.parent in parents and process.name == model.name]
    return generation
