"""Counts the physical cores that this process may use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import kernel_files


class Cores(NamedTuple):
    """The numbers of physical cores that this rank and its job may use, and of the ranks that compete for them."""

    own: int  # the cores that this rank may run on
    job: int  # the cores of all ranks on this node: more than `own` if this rank is bound to a subset
    quota: int | None  # a container's CPU limit
    sharers: int | None = None  # the ranks on the `own` cores, counting this rank; None if ranks are spread evenly
    claimed: int = 0  # how many of the job's cores some rank is known to be bound to


def physical(cpus: Iterable[int]) -> frozenset[int]:
    """Return the physical cores of these logical CPUs, each core named by its first CPU.

    Two hardware threads of a core share its divide unit and its path to memory, so they count once.
    """
    core_of: dict[int, int] = {}
    for cpu in cpus:
        if cpu not in core_of:
            listed = kernel_files.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            siblings = kernel_files.cpu_list(listed) | {cpu}
            core_of.update(dict.fromkeys(siblings, min(siblings)))
    return frozenset(core_of.values())


def _openmp_cpus() -> set[int]:
    """Return the CPUs that torch's OpenMP may bind threads to (its "places"), or none if torch is not imported."""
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
    """Return the cores that this process's threads may run on."""
    cpus = os.sched_getaffinity(0)
    if settings.openmp_binds_threads():  # OpenMP has then narrowed the main thread's affinity to its first place
        cpus = cpus | _openmp_cpus()
    return physical(cpus)
