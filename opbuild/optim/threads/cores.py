"""Counts the physical cores that this process may use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import kernel_files


class Cores(NamedTuple):
    """Counts of physical cores, and of the ranks that compete for them."""

    own: int
    job: int  # of all this node's ranks: more than `own` if this rank is bound to a part of them
    quota: int | None  # a container's CPU limit
    sharers: int | None = None  # the ranks that run on the `own` cores, with this one; None if spread evenly
    claimed: int = 0  # how many of the job's cores some rank is known to be bound to


def physical(cpus: Iterable[int]) -> frozenset[int]:
    """The cores of these CPUs, each named by its first CPU.

    Two hardware threads of a core share its divider and its path to memory, so they count once.
    """
    core_of: dict[int, int] = {}
    for cpu in cpus:
        if cpu not in core_of:
            listed = kernel_files.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            siblings = kernel_files.cpu_list(listed) | {cpu}
            core_of.update(dict.fromkeys(siblings, min(siblings)))
    return frozenset(core_of.values())


def _openmp_cpus() -> set[int]:
    """The CPUs that torch's OpenMP spreads its threads over. Empty if torch has not been imported."""
    try:
        openmp = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        places = openmp.omp_get_num_places()
    except (OSError, AttributeError):
        return set()
    cpus: set[int] = set()
    for place in range(places):
        numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus


def own() -> frozenset[int]:
    """The cores that this process's threads may run on."""
    cpus = os.sched_getaffinity(0)
    if settings.openmp_binds_threads():  # OpenMP pins the thread that loads it to the first of its places
        cpus = cpus | _openmp_cpus()
    return physical(cpus)
