"""Decides how many threads a CPU step uses. The native code gets its thread count from this module too.

A core counts as free if no other rank of this job has it, and it lies within any quota. The machine's load is not
measured. A forked child starts threads for each step, because OpenMP's pool does not survive a fork.
"""

from __future__ import annotations

import functools
import math
import threading
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import cgroups, host
from opbuild.errors import announce
from opbuild.optim.threads import cores as cores_probe
from opbuild.optim.threads import launchers
from opbuild.optim.threads.cores import Cores

LARGE_STEP = 1 << 22  # from this many elements, a step on one thread is worth a notice

_notice_given = threading.Lock()  # acquired once and never released, so the notice appears only once
_WIDEN_THE_BINDING = "give each rank more cores (srun -c N, mpirun --bind-to none, torchrun without OMP_PROC_BIND)"


class Policy(NamedTuple):
    """A rule for a step's threads: torch's thread count up to `most`, or `instead_of_one` if torch's count is 1."""

    instead_of_one: int
    most: int
    reason: str  # explains `most`
    fixed: bool = False  # OPBUILD_NUM_THREADS sets the count, and torch's count is ignored
    available: int = 1  # the cores that this process could have without taking another rank's or exceeding a quota
    torchs_reason: str = "torch's thread count"

    def count_for(self, torch_threads: int) -> int:
        if torch_threads == 1 or self.fixed:
            return self.instead_of_one
        return min(torch_threads, self.most)

    def reason_for(self, torch_threads: int) -> str:
        """Return the explanation for the result of `count_for`."""
        return self.reason if self.count_for(torch_threads) == self.most else self.torchs_reason

    def count_for_step(self, torch_threads: int, elements: int) -> int:
        """Return `count_for`'s result. Announce, once, a large step that gets one thread while cores are free."""
        count = self.count_for(torch_threads)
        if count == 1 and elements >= LARGE_STEP and self.available > 1 and _notice_given.acquire(blocking=False):
            fix = _WIDEN_THE_BINDING if self.most == 1 else f"set OPBUILD_NUM_THREADS={min(self.available, self.most)}"
            announce(
                f"a step of {elements:,} elements runs on one thread, though {self.available} cores are free for it. "
                f"Reason: {self.reason_for(torch_threads)}. Fix: {fix}; OPBUILD_NUM_THREADS=1 hides this line."
            )
        return count


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _share(ranks: int, cores: Cores) -> tuple[int, str]:
    """Return this rank's share of the cores, and the explanation."""
    sharers = cores.sharers or math.ceil(ranks * cores.own / cores.job)
    share = max(1, cores.own // sharers)
    among = f"among {_counted(ranks, 'rank')}"
    if cores.quota and cores.quota // ranks < share:
        return max(1, cores.quota // ranks), f"this rank's share of a quota of {_counted(cores.quota, 'CPU')} {among}"
    if cores.own == cores.job and sharers == ranks:
        return share, f"this rank's share of {_counted(cores.job, 'core')} {among}"
    company = f", with {_counted(sharers - 1, 'other rank')}" if sharers > 1 else ""
    return share, f"this rank is bound to {cores.own} of the job's {_counted(cores.job, 'core')}{company}"


def decide(asked: int | None, omp_num_threads: str, ranks: int | None, cores: Cores, *, mpi: bool = False) -> Policy:
    """Return the policy. `asked` is OPBUILD_NUM_THREADS; `ranks` is the node's rank count, or None if no launcher."""
    if asked:
        return Policy(asked, asked, "OPBUILD_NUM_THREADS", fixed=True)
    torchs = "torch's thread count" + (f", with OMP_NUM_THREADS={omp_num_threads}" if omp_num_threads else "")
    usable = min(cores.job, cores.quota or cores.job)
    if ranks is None:
        share = available = usable
        most = cores.quota or settings.MOST_THREADS
        reason = f"a quota of {_counted(cores.quota, 'CPU')}" if cores.quota else torchs
    else:
        share, reason = _share(ranks, cores)
        most = available = share
        if share == 1 and cores.claimed < cores.job:
            available = max(1, usable // ranks)
    if omp_num_threads not in ("", "1"):
        if share == 1:
            available = 1  # no notice: with a share of one core, more threads would not help
        return Policy(1, settings.MOST_THREADS, torchs, available=available, torchs_reason=torchs)
    # Under a launcher, torch's count of 1 is not the user's choice, so use the rank's share instead: torchrun sets
    # OMP_NUM_THREADS=1, and MKL gives torch one thread when it finds MPI's variables.
    one_is_unasked = ranks is not None and (mpi or omp_num_threads == "1")
    return Policy(share if one_is_unasked else 1, most, reason, available=available, torchs_reason=torchs)


@functools.cache
def _ranks_and_cores() -> tuple[int | None, Cores]:
    """Return the number of ranks on this node, or None without a launcher, and the counts of their cores."""
    started_by = launchers.probe()
    if not started_by:
        count = len(cores_probe.own())
        return None, Cores(count, count, cgroups.quota())
    from opbuild.optim.threads import placement  # this module needs psutil, which is slow to import

    return math.prod(launcher.ranks for launcher in started_by), placement.probe(started_by)


host.after_fork(_ranks_and_cores.cache_clear)


def current() -> Policy:
    """Return the policy for this process under the current settings."""
    ranks, cores = _ranks_and_cores()
    omp_num_threads = settings.text("OMP_NUM_THREADS")
    policy = decide(settings.num_threads(), omp_num_threads, ranks, cores, mpi=launchers.has_mpi_variables())
    has_unknown_launcher = ranks is None and launchers.is_one_of_many()
    return policy._replace(available=1) if has_unknown_launcher else policy
