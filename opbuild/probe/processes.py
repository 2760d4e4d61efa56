"""Reads the tree of processes around this one. A process that cannot be seen is left out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from opbuild.probe import kernel_files


class Process(NamedTuple):
    """One process, numbered as /proc numbers it. In a PID namespace, system calls may number it otherwise."""

    pid: int
    parent: int
    name: str
    has_terminal: bool

    def cpus(self) -> frozenset[int]:
        """The CPUs that its main thread may run on. Empty if it has ended."""
        _, _, rest = kernel_files.read(f"/proc/{self.pid}/status").partition("\nCpus_allowed_list:")
        return kernel_files.cpu_list(rest.partition("\n")[0])

    def started_without(self, variable: str) -> bool:
        """Whether its first environment is known to have lacked this variable.

        Another user's cannot be read, and a process that sets its title wipes its own.
        """
        environment = kernel_files.read(f"/proc/{self.pid}/environ")
        return "=" in environment and f"\0{variable}=" not in f"\0{environment}"


def _find(pid: int | str) -> Process | None:
    head, _, tail = kernel_files.read(f"/proc/{pid}/stat").rpartition(") ")  # a name may hold any character
    if not head:
        return None
    number, _, name = head.partition(" (")
    _state, parent, _group, _session, terminal = tail.split(maxsplit=5)[:5]
    return Process(int(number), int(parent), name, has_terminal=terminal != "0")


def lineage() -> list[Process]:
    """This process, its parent, and so on upwards."""
    found: list[Process] = []
    process = _find("self")
    while process and process not in found:
        found.append(process)
        process = _find(process.parent)
    return found


def counterparts(line: Sequence[Process]) -> list[Process]:
    """The processes that descend from the last of `line` through programs of the same names as its first does."""
    try:
        pids = [name for name in os.listdir(f"{kernel_files.ROOT}/proc") if name.isdigit()]
    except OSError:
        return []
    everyone = [process for pid in pids if (process := _find(pid))]
    generation = [line[-1]]
    for model in reversed(line[:-1]):
        parents = {process.pid for process in generation}
        generation = [process for process in everyone if process.parent in parents and process.name == model.name]
    return generation
