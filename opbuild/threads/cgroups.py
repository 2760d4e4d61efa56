"""Reads the limits that control groups, of version 1 or 2, put on this process's CPUs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opbuild.threads import kernel_files


def _folders(controller: str) -> Iterator[str]:
    """The folder of this process's group, and then of each group above it."""
    for line in kernel_files.read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue  # version 1 has a tree for each controller
        parts = group.rstrip("/").split("/")
        for depth in range(len(parts), 0, -1):
            yield f"/sys/fs/cgroup/{controllers}{'/'.join(parts[:depth])}"


def quota() -> int | None:
    """The tightest limit on CPU time, in whole CPUs."""
    limits = []
    for folder in _folders("cpu"):
        text = kernel_files.read(f"{folder}/cpu.max") or kernel_files.read(f"{folder}/cpu.cfs_quota_us")
        if not text[:1].isdigit():  # "max" and "-1" mean no limit
            continue
        allowed, _, period = text.partition(" ")
        if period := period or kernel_files.read(f"{folder}/cpu.cfs_period_us"):
            limits.append(math.ceil(int(allowed) / int(period)))
    return min(limits, default=None)


def job_cpus() -> frozenset[int]:
    """The CPUs of the nearest cpuset that holds all the job's ranks. Empty if none can be read."""
    for folder in _folders("cpuset"):
        if "/step_" in folder and "/task_" in folder:
            continue  # Slurm's group for a single task
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):  # of version 2 and of version 1
            if cpus := kernel_files.cpu_list(kernel_files.read(f"{folder}/{name}")):
                return cpus
    return frozenset()
