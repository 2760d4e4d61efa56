"""Counts the physical cores that this process, and the job that it belongs to, may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opbuild import settings


class Cores(NamedTuple):
    """Counts of physical cores."""

    own: int
    job: int  # with the launcher's: more than `own` if each rank is bound to cores of its own
    quota: int | None  # a container's CPU limit


def _read(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:  # every warm load comes here, and text files are slow to open
        return file.read().decode()


def _physical(cpus: set[int]) -> int:
    """Two hardware threads of a core share its divider and its path to memory, so they count once."""
    try:
        return len({_read(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") for n in cpus})
    except OSError:
        return len(cpus)


def _cgroup_files(name: str, root: Path, membership: Path) -> Iterator[str]:
    """The file of this name in the process's group and in each group above it."""
    with contextlib.suppress(OSError):
        for line in _read(membership).splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and name.partition(".")[0] not in controllers.split(","):
                continue  # version 1 has a tree for each controller
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                with contextlib.suppress(OSError):
                    yield _read(f"{root}/{controllers}{'/'.join(parts[:depth])}/{name}")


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
    own_cores = _physical(own)
    return Cores(own_cores, own_cores if job == own else _physical(job), quota())
