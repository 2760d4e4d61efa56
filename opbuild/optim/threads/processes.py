"""The tree of processes around this one, from psutil. A process that cannot be seen is left out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import psutil

_UNSEEN = (psutil.Error, OSError)  # it has ended, it is another user's, or there is no /proc


class Process(NamedTuple):
    """One process, as it was when it was found."""

    pid: int
    parent: int
    name: str

    def has_terminal(self) -> bool:
        with contextlib.suppress(*_UNSEEN):
            return bool(psutil.Process(self.pid).terminal())
        return False

    def cpus(self) -> frozenset[int]:
        """The CPUs that its main thread may run on. Empty if it has ended."""
        with contextlib.suppress(*_UNSEEN):
            return frozenset(psutil.Process(self.pid).cpu_affinity() or ())
        return frozenset()

    def started_without(self, variable: str) -> bool:
        """Whether its first environment is known to have lacked this variable.

        Another user's cannot be read, and a process that sets its title wipes its own.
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
    """This process, its parent, and so on upwards."""
    process = _find(os.getpid())
    if process and process.parent != os.getppid():
        return []  # /proc belongs to another PID namespace, where this number is a stranger's
    found: list[Process] = []
    while process and process not in found:
        found.append(process)
        process = _find(process.parent)
    return found


def counterparts(line: Sequence[Process]) -> list[Process]:
    """The processes that descend from the last of `line` through programs of the same names as its first does."""
    everyone = list(filter(None, map(_find, psutil.pids())))
    generation = [line[-1]]
    for model in reversed(line[:-1]):
        parents = {process.pid for process in generation}
        generation = [process for process in everyone if process.parent in parents and process.name == model.name]
    return generation
