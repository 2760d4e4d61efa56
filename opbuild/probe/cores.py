"""Counts the physical cores that this process, and the job that it belongs to, may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opbuild import settings


@dataclass(frozen=True)
class Cores:
    """Counts of physical cores."""

    own: int
    job: int  # with the launcher's: more than `own` if each rank is bound to cores of its own
    quota: int | None  # a container's CPU limit


def _physical(cpus: set[int]) -> int:
    """Two hardware threads of a core share its divider and its path to memory, so they count once."""
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    except OSError:
        return len(cpus)


def _cgroup_files(name: str, root: Path, membership: Path) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError):
                    yield Path(f"{root}/{controllers}{folder}/{name}").read_text()


def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    version1 = (_cgroup_files(f"cpu.cfs_{part}_us", root, membership) for part in ("quota", "period"))
    pairs = [*(text.split() for text in _cgroup_files("cpu.max", root, membership)), *zip(*version1, strict=False)]
    return min((math.ceil(int(a) / int(b)) for a, b in pairs if a.strip().isdigit()), default=None)


def probe() -> Cores:
    own = job = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        job = own | os.sched_getaffinity(os.getppid())
    # Slurm confines the tasks of a job to a cpuset that its own daemon, their parent, is outside of.
    for text in _cgroup_files("cpuset.cpus.effective", Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")):
        spans = [[int(end) for end in span.split("-")] for span in text.strip().split(",") if span]
        job = own | (job & {n for span in spans for n in range(span[0], span[-1] + 1)}) if spans else job
    if settings.openmp_binds_threads():  # OpenMP has then pinned this thread to one place
        own = job
    return Cores(_physical(own), _physical(job), quota())
