"""The rule for how many threads a CPU step uses. The native code asks it too, and has no rule of its own."""

from __future__ import annotations

from typing import NamedTuple

from opbuild import settings
from opbuild.probe import cores as cores_probe
from opbuild.probe.cores import Cores


class Policy(NamedTuple):
    """A step follows torch.get_num_threads(), up to `most`, and takes `instead_of_one` where that is 1."""

    instead_of_one: int
    most: int
    reason: str
    fixed: bool = False

    def count_for(self, torch_threads: int) -> int:
        if torch_threads == 1 or self.fixed:
            return self.instead_of_one
        return min(torch_threads, self.most)


def decide(asked: int | None, omp_num_threads: str, ranks: int | None, cores: Cores) -> Policy:
    if asked:
        return Policy(asked, asked, "OPBUILD_NUM_THREADS", fixed=True)
    if omp_num_threads not in ("", "1"):
        return Policy(1, settings.MOST_THREADS, "torch's thread count, from OMP_NUM_THREADS")
    if ranks is None:
        most = cores.quota or settings.MOST_THREADS
        return Policy(1, most, "torch's thread count" + (f", within a quota of {most} CPUs" if cores.quota else ""))
    usable = min(cores.job, cores.quota or cores.job)
    share = max(1, min(cores.own, usable // ranks))
    # torchrun sets OMP_NUM_THREADS=1 on its own account, which would leave most cores idle.
    return Policy(share if omp_num_threads else 1, share, f"this rank's share of {usable} cores among {ranks} ranks")


def policy() -> Policy:
    return decide(settings.num_threads(), settings.text("OMP_NUM_THREADS"), settings.local_ranks(), cores_probe.probe())
