"""Reads the limits that control groups (cgroup v1 or v2) put on this process's CPUs and memory."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from opbuild.base.system import kernel_files


def _folders(controller: str) -> Iterator[str]:
    """Yield the folder of this process's cgroup, and then the folder of each ancestor."""
    for line in kernel_files.read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue  # cgroup v1 has a separate tree for each controller
        parts = group.rstrip("/").split("/")
        for depth in range(len(parts), 0, -1):
            yield f"/sys/fs/cgroup/{controllers}{'/'.join(parts[:depth])}"


def _identity(folder: str) -> str:
    """Return a name for a cgroup that is the same in every container. Each container has its own paths for cgroups."""
    try:
        return f"cgroup {os.stat(kernel_files.ROOT + folder).st_ino}"
    except OSError:
        return folder


def quotas() -> dict[str, int]:
    """Return each limit on this process's CPU time, in whole CPUs, by cgroup."""
    limits = {}
    for folder in _folders("cpu"):
        text = kernel_files.read(f"{folder}/cpu.max") or kernel_files.read(f"{folder}/cpu.cfs_quota_us")
        if not text[:1].isdigit():  # "max" and "-1" mean no limit
            continue
        allowed, _, period = text.partition(" ")
        if period := period or kernel_files.read(f"{folder}/cpu.cfs_period_us"):
            limits[_identity(folder)] = math.ceil(int(allowed) / int(period))
    return limits


def quota() -> int | None:
    """Return the tightest limit on CPU time, in whole CPUs."""
    return min(quotas().values(), default=None)


def job_cpus() -> frozenset[int]:
    """Return the CPUs of the nearest cpuset that holds all the job's ranks, or an empty set if none is readable."""
    for folder in _folders("cpuset"):
        if "/step_" in folder and "/task_" in folder:
            continue  # Slurm's group for a single task
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):  # the names in cgroup v2 and v1
            if cpus := kernel_files.cpu_list(kernel_files.read(f"{folder}/{name}")):
                return cpus
    return frozenset()


def _free_memory_in(folder: str) -> int | None:
    def read(*names: str) -> list[int]:
        texts = (kernel_files.read(f"{folder}/memory.{name}").strip() for name in names)
        return [int(text) for text in texts if text.isdigit()]

    limits, used = read("max", "high", "limit_in_bytes"), read("current", "usage_in_bytes")
    counts = dict(re.findall(r"(\w+) ([0-9]+)", kernel_files.read(f"{folder}/memory.stat")))
    if inherited := counts.get("hierarchical_memory_limit"):  # cgroup v1: a hidden ancestor's limit
        limits.append(int(inherited))
    if not limits:
        return None
    cached = sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in ("active_file", "inactive_file"))
    return min(limits) - sum(used) + cached


def free_memory_by_limit() -> dict[str, float]:
    """Return the free bytes of the machine, and of each cgroup that has a limit. The page cache counts as free."""
    of_machine = re.search(r"MemAvailable: *([0-9]+) kB", kernel_files.read("/proc/meminfo"))
    amounts = {folder: _free_memory_in(folder) for folder in _folders("memory")}
    limited = {_identity(folder): amount for folder, amount in amounts.items() if amount is not None}
    return {"machine": int(of_machine[1]) << 10 if of_machine else math.inf, **limited}


def free_memory() -> float:
    """Return the free bytes under the tightest limit, the machine's or a cgroup's."""
    return min(free_memory_by_limit().values())
