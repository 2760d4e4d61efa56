"""Finds the cores of a launcher's job on this node, and how many of its ranks run on this rank's cores."""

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


class _Pool(NamedTuple):
    """The cores that one launcher had to give, and the number of its tasks that it put on them."""

    cores: int
    tasks: int


def _most_on_one_core(own: frozenset[int], bindings: Sequence[frozenset[int]]) -> int:
    return max(sum(core in binding for binding in bindings) for core in own)


def _line_to(launcher: Launcher, lineage: list[Process]) -> list[Process]:
    """This process, its wrappers, and last the launcher. Empty if the launcher is out of sight."""
    for depth, process in enumerate(lineage):
        if launcher.kind == "slurm":
            found = process.name.startswith("slurmstepd")  # it is root's, so its environment cannot be read
        else:
            found = process.started_without(launcher.variable)
        if found and depth == 0:
            # It set the variable for itself. Its parent is a launcher only if that is the same program, spawning.
            is_spawned = len(lineage) > 1 and lineage[1].name == process.name
            return lineage[:2] if is_spawned else []
        if found:
            return lineage[: depth + 1]
    return []


def _launcher_cores(launcher: Launcher, lineage: list[Process], own: frozenset[int]) -> int:
    """The cores of torchrun or mpirun itself. Those of the shell above it are not the job's."""
    line = _line_to(launcher, lineage)
    in_container = not line or line[-1].pid == 1  # a container's own first process may lack the variable too
    if in_container and launcher.kind == "mpi" and launchers.mpi_says_it_binds():
        return len(own | cores.physical(cgroups.job_cpus()))
    return len(own | cores.physical(line[-1].cpus() if line else ()))


def _cores_before_pinning(launcher: Launcher, lineage: list[Process]) -> int:
    """torchrun imports torch, so OMP_PROC_BIND pins it to one place, which is then all that its ranks inherit."""
    line = _line_to(launcher, lineage)
    above = lineage[len(line) :] if line else []
    return len(cores.physical(above[0].cpus())) if above else 0


def _slurm_cores(own: frozenset[int]) -> int:
    """The cores of the step. Slurm's daemon is outside its cpuset, and some sites set no cpuset at all."""
    allowed = len(own | cores.physical(cgroups.job_cpus()))
    return min(allowed, launchers.slurm_cpu_count() or allowed)


def _slurm_bindings(launcher: Launcher, own: frozenset[int]) -> list[frozenset[int]]:
    """The cores of each task, this one's first. A list that does not hold this rank is left from an earlier step."""
    bindings = [cores.physical(cpus) for cpus in launchers.slurm_bindings(launcher.ranks)]
    return bindings if bindings and own <= bindings[0] else []


def _seen_bindings(started_by: Sequence[Launcher], lineage: list[Process]) -> list[frozenset[int]]:
    """The cores of each rank that can be seen running, with this one."""
    outermost = next((launcher for launcher in started_by if launcher.ranks > 1), None)
    line = _line_to(outermost, lineage) if outermost else []
    if not line or settings.openmp_binds_threads():  # a pinned main thread says little about its process
        return []
    return [cores.physical(cpus) for process in processes.counterparts(line) if (cpus := process.cpus())]


def probe(started_by: Sequence[Launcher]) -> Cores:
    """The counts for a rank of these launchers, which are given outermost first."""
    own, lineage = cores.own(), processes.lineage()
    outer, *inner = started_by
    if outer.kind != "slurm":
        bindings, job = [], _launcher_cores(outer, lineage, own)
    else:
        bindings = _slurm_bindings(outer, own)
        job = max(_slurm_cores(own), len(frozenset().union(*bindings)))
    pools = [_Pool(len(bindings[0]), _most_on_one_core(own, bindings)) if bindings else _Pool(job, outer.ranks)]
    pools += [_Pool(_launcher_cores(launcher, lineage, own), launcher.ranks) for launcher in inner]
    own_count = min(len(own), job)

    # Until the other ranks are seen, each launcher is taken to have spread its own evenly over its pool.
    sharers = ranks_in_pool = 1
    for pool in reversed(pools):
        ranks_in_pool *= pool.tasks
        sharers = max(sharers, math.ceil(ranks_in_pool * own_count / pool.cores))

    if any(own_count < pool.cores for pool in pools):
        seen, ranks = _seen_bindings(started_by, lineage), math.prod(launcher.ranks for launcher in started_by)
        if own_count < job:  # then a rank that still has all the job's cores has yet to bind itself
            seen = [binding for binding in seen if len(binding) < job]
        if len(seen) == ranks:
            sharers, bindings = _most_on_one_core(own, seen), seen
        elif len(seen) < ranks:  # with more than that, they are not all ranks
            sharers = max(sharers, _most_on_one_core(own, seen))
    if outer.kind == "torch" and settings.openmp_binds_threads():
        job = max(job, _cores_before_pinning(outer, lineage))
    return Cores(own_count, job, cgroups.quota(), max(1, sharers), claimed=len(frozenset().union(*bindings)))
