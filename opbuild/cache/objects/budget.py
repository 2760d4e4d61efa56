"""Decides which waiting compiles may start, and on how many cores, from the claims of all builds on one machine.

Each build runs these pure functions on the same claims, so all agree on the order and no process is in charge.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Job(NamedTuple):
    """The needs of a compile that has not started."""

    seconds: float  # the expected duration on one core
    peak: float  # the expected memory for each core, in bytes. With an infinite peak, the job runs alone.
    most_cores: int = 1
    is_fixed: bool = False  # the user's flags ask for `most_cores` threads, which count as one job for MAX_JOBS


class Share(NamedTuple):
    """The part of the machine that a running compile holds, or that its ptxas has borrowed."""

    cores: int
    jobs: int
    memory: float


class Claim(NamedTuple):
    """The limits and the compiles of one build. Builds that name the same limit share that limit."""

    cpus: frozenset[int]  # empty if the compiles run on other machines, as with distcc
    quotas: Mapping[str, int]  # cores, by control group
    ceilings: Mapping[str, int]  # compiles at once
    free: Mapping[str, float]  # the bytes that are free now, on the machine and in each control group
    budgets: Mapping[str, float]  # the bytes that were free there while no compile was running
    running: Sequence[Share] = ()
    waiting: Sequence[Job] = ()
    is_overdue: bool = False  # the build has waited for longer than all its compiles will take

    def to_json(self) -> list[object]:
        return [sorted(self.cpus), *self[1:]]

    @classmethod
    def from_json(cls, value: Any) -> Claim:
        cpus, quotas, ceilings, free, budgets, running, waiting, is_overdue = value
        shares, jobs = [Share(*each) for each in running], [Job(*each) for each in waiting]
        return cls(frozenset(cpus), dict(quotas), dict(ceilings), dict(free), dict(budgets), shares, jobs, is_overdue)


def _seat(cpus: frozenset[int], seated: dict[int, frozenset[int]], tried: set[frozenset[int]]) -> bool:
    """Give a thread one of `cpus`, moving other threads aside as the kernel would. `seated` maps a CPU to its user."""
    tried.add(cpus)
    for cpu in cpus.difference(seated) or cpus:
        if cpu not in seated or (seated[cpu] not in tried and _seat(seated[cpu], seated, tried)):
            seated[cpu] = cpus
            return True
    return False


class Room:
    """The cores and the memory that the running compiles leave."""

    def __init__(self, claims: Sequence[Claim]) -> None:
        self._claims, self._seated = claims, dict[int, frozenset[int]]()
        self._cores, self._jobs = collections.Counter[str](), collections.Counter[str]()
        self._memory: dict[str, float] = {}  # only for the limits under which a compile is running
        for claim in claims:
            for share in claim.running:
                self._take(claim, share)

    def _take(self, claim: Claim, share: Share) -> None:
        for _ in range(share.cores):
            _seat(claim.cpus, self._seated, set())
        self._cores.update(dict.fromkeys(claim.quotas, share.cores))
        self._jobs.update(dict.fromkeys(claim.ceilings, share.jobs))
        for name in claim.free:
            self._memory[name] = self._memory.get(name, 0) + share.memory

    def _jobs_left(self, claim: Claim) -> int:
        return max(0, min(most - self._jobs[name] for name, most in claim.ceilings.items()))

    def _idle_cores(self, claim: Claim) -> int:
        if not claim.cpus:
            return self._jobs_left(claim)
        unused = claim.cpus.difference(self._seated)
        seated, idle = self._seated | dict.fromkeys(unused, claim.cpus), len(unused)
        while _seat(claim.cpus, seated, set()):
            idle += 1
        return max(0, min([idle, *(most - self._cores[name] for name, most in claim.quotas.items())]))

    def _lacks_memory(self, claim: Claim, peak: float) -> list[str]:
        """Return the limits that leave no room for `peak` bytes. One compile may always run under a limit."""
        # Check both amounts: `free` misses compiles that have only just started, and the budget misses other programs.
        return [
            name
            for name, free in claim.free.items()
            if name in self._memory and not (self._memory[name] + peak < claim.budgets[name] and peak < free)
        ]

    def _queue(self) -> list[tuple[int, int]]:
        """Return each waiting job as (claim, job) indices: an overdue build's longest job first, then by duration."""
        ranked = []
        for owner, claim in enumerate(self._claims):
            longest_first = sorted(range(len(claim.waiting)), key=lambda number: -claim.waiting[number].seconds)
            for place, number in enumerate(longest_first):
                goes_first = claim.is_overdue and not place
                ranked.append((not goes_first, -claim.waiting[number].seconds, owner, number))
        return [(owner, number) for *_, owner, number in sorted(ranked)]

    def _share_for(self, claim: Claim, job: Job, fair_cores: int) -> Share:
        if job.is_fixed:
            cores = min([job.most_cores, len(claim.cpus) or 1, *claim.quotas.values()])
            return Share(cores, 1, job.peak * cores)
        cores = max(1, min(job.most_cores, fair_cores, self._jobs_left(claim)))
        while cores > 1 and job.peak * cores >= min(self._memory_left(claim), default=float("inf")):
            cores -= 1
        return Share(cores, cores, job.peak * cores)

    def _memory_left(self, claim: Claim) -> Iterator[float]:
        return (min(free, claim.budgets[name] - self._memory.get(name, 0)) for name, free in claim.free.items())

    def admit(self) -> dict[tuple[int, int], Share]:
        """Return the share of each job that may start, by its (claim, job) indices, and count those jobs as running.

        A job that does not fit keeps later jobs from what it is waiting for, so that they cannot starve it.
        """
        admitted, queued = {}, collections.defaultdict[frozenset[int], float](float)
        for claim in self._claims:
            queued[claim.cpus] += sum(job.seconds for job in claim.waiting)
        for owner, number in self._queue():
            claim = self._claims[owner]
            job = claim.waiting[number]
            # The idle cores are divided among the waiting jobs by their durations, so that those end together.
            rivals = sum(seconds for cpus, seconds in queued.items() if cpus & claim.cpus)
            queued[claim.cpus] -= job.seconds
            if not (self._jobs_left(claim) and (idle := self._idle_cores(claim))):
                continue
            share = self._share_for(claim, job, round(idle * job.seconds / rivals) if rivals > 0 else 1)
            if lacking := self._lacks_memory(claim, share.memory):
                self._memory |= dict.fromkeys(lacking, float("inf"))
                continue
            self._take(claim, share)
            if share.cores <= idle:
                admitted[owner, number] = share
        return admitted

    def spare(self, claim: Claim, most: int, memory_for_each: float) -> Share:
        """Return up to `most` idle cores, as far as the memory allows. Call `admit` first: waiting jobs come first."""
        cores = min(most, self._jobs_left(claim), self._idle_cores(claim)) if claim.cpus else 0
        while cores and self._lacks_memory(claim, cores * memory_for_each):
            cores -= 1
        return Share(cores, cores, cores * memory_for_each)


def budgets_for(free: Mapping[str, float], claims: Sequence[Claim]) -> dict[str, float]:
    """Return the memory that all compiles together may take under each limit. Running builds pass on their figure."""
    busy = [claim.budgets for claim in claims if claim.running]
    return {name: max([now, *(each.get(name, 0) for each in busy)]) for name, now in free.items()}
