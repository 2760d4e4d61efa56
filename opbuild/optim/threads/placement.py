"""Finds the cores of a launcher's job on this node, and how many of its ranks run on this rank's cores.

A rank that is bound to a part of the job's cores learns where the others run from srun's SLURM_CPU_BIND_LIST, or by
finding them in /proc. If it cannot see them all, it takes them to be spread evenly over the job's cores, which are the
cores of torchrun or mpirun itself, or the cpuset of Slurm's step. With OMP_PROC_BIND or OMP_PLACES, a rank counts all
of OpenMP's places, but cannot see where other ranks run.

If the launcher is hidden, srun, Open MPI 4 and Intel MPI still leave word that they have bound the rank. Under any
other launcher, the rank's cores are then divided among all the node's ranks. Each task of srun is taken to start a
torchrun if one does, and a quota is taken to be shared by the node's ranks.

On a node with two sockets of 48 cores, the shares are:

    taskset -c 0-23 torchrun --nproc-per-node 4             6
    srun -n8 -c12 wrapper.sh                                12
    srun -n4 --cpu-bind=none, in a cpuset of 24 cores       6
    srun -n2 -c48 torchrun --nproc-per-node 4               12
    mpirun -n 3 --map-by socket --bind-to socket            24, 48 and 24
    mpirun -n 2, which Open MPI binds to one core each      1
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import cgroups
from opbuild.optim.threads import cores, launchers, processes
from opbuild.optim.threads.cores import Cores
from opbuild.optim.threads.launchers import Launcher
from opbuild.optim.threads.processes import Process


class _Allocation(NamedTuple):
    """The number of cores that one launcher could hand out, and the number of tasks that it put on those cores."""

    cores: int
    tasks: int


def _most_on_one_core(own: frozenset[int], bindings: Sequence[frozenset[int]]) -> int:
    """Return the largest number of `bindings` that include any single core in `own`."""
    return max(sum(core in binding for binding in bindings) for core in own)


def _chain_to(launcher: Launcher, lineage: list[Process]) -> list[Process]:
    """Return the processes from this rank up through any wrappers to the launcher, or [] if it cannot be found."""
    for depth, process in enumerate(lineage):
        if launcher.kind == "slurm":
            found = process.name.startswith("slurmstepd")  # match by name: root's environment is unreadable
        else:
            found = process.started_without(launcher.variable)
        if found and depth == 0:
            # This process set the variable itself. Its parent counts as the launcher only if it is the same program.
            is_spawned = len(lineage) > 1 and lineage[1].name == process.name
            return lineage[:2] if is_spawned else []
        if found:
            return lineage[: depth + 1]
    return []


def _launcher_cores(launcher: Launcher, lineage: list[Process], own: frozenset[int]) -> int:
    """Count the cores of the torchrun or mpirun process. Its parent shell may have more, which are not the job's."""
    chain = _chain_to(launcher, lineage)
    in_container = not chain or chain[-1].pid == 1  # a container's init can be mistaken for the launcher
    if in_container and launcher.kind == "mpi" and launchers.mpi_says_it_binds():
        return len(own | cores.physical(cgroups.job_cpus()))
    return len(own | cores.physical(chain[-1].cpus() if chain else ()))


def _cores_before_pinning(launcher: Launcher, lineage: list[Process]) -> int:
    """Count the cores of torchrun's parent. With OMP_PROC_BIND, importing torch pins torchrun and so its ranks."""
    chain = _chain_to(launcher, lineage)
    above = lineage[len(chain) :] if chain else []
    return len(cores.physical(above[0].cpus())) if above else 0


def _slurm_cores(own: frozenset[int]) -> int:
    """Count the Slurm step's cores from its cpuset and Slurm's grant, as some sites set no cpuset."""
    allowed = len(own | cores.physical(cgroups.job_cpus()))
    return min(allowed, launchers.slurm_cpu_count() or allowed)


def _slurm_bindings(launcher: Launcher, own: frozenset[int]) -> list[frozenset[int]]:
    """Return each task's cores, this task first, or [] if the list is stale: it lacks this rank's own cores."""
    bindings = [cores.physical(cpus) for cpus in launchers.slurm_bindings(launcher.ranks)]
    return bindings if bindings and own <= bindings[0] else []


def _seen_bindings(started_by: Sequence[Launcher], lineage: list[Process]) -> list[frozenset[int]]:
    """Return the cores of each rank that is visible in the process tree, including this rank."""
    outermost = next((launcher for launcher in started_by if launcher.ranks > 1), None)
    chain = _chain_to(outermost, lineage) if outermost else []
    if not chain or settings.openmp_binds_threads():  # a pinned main thread hides the cores of its other threads
        return []
    return [cores.physical(cpus) for process in processes.counterparts(chain) if (cpus := process.cpus())]


def probe(started_by: Sequence[Launcher]) -> Cores:
    """Count the cores and the competing ranks for a rank of these launchers, which are given outermost first."""
    own, lineage = cores.own(), processes.lineage()
    outer, *inner = started_by
    if outer.kind != "slurm":
        bindings, job = [], _launcher_cores(outer, lineage, own)
    else:
        bindings = _slurm_bindings(outer, own)
        job = max(_slurm_cores(own), len(frozenset().union(*bindings)))
    allocations = [
        _Allocation(len(bindings[0]), _most_on_one_core(own, bindings)) if bindings else _Allocation(job, outer.ranks)
    ]
    allocations += [_Allocation(_launcher_cores(launcher, lineage, own), launcher.ranks) for launcher in inner]
    own_count = min(len(own), job)

    # Until the other ranks are seen, assume that each launcher spread its ranks evenly over its cores.
    sharers = ranks_inside = 1
    for allocation in reversed(allocations):
        ranks_inside *= allocation.tasks
        sharers = max(sharers, math.ceil(ranks_inside * own_count / allocation.cores))

    if any(own_count < allocation.cores for allocation in allocations):
        seen, ranks = _seen_bindings(started_by, lineage), math.prod(launcher.ranks for launcher in started_by)
        if own_count < job:  # ranks are being bound, so skip any rank that is still unbound
            seen = [binding for binding in seen if len(binding) < job]
        if len(seen) == ranks:
            sharers, bindings = _most_on_one_core(own, seen), seen
        elif len(seen) < ranks:  # with more processes than ranks, the ranks cannot be told apart, so use none
            sharers = max(sharers, _most_on_one_core(own, seen))
    if outer.kind == "torch" and settings.openmp_binds_threads():
        job = max(job, _cores_before_pinning(outer, lineage))
    return Cores(own_count, job, cgroups.quota(), max(1, sharers), claimed=len(frozenset().union(*bindings)))
