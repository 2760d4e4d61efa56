"""Reads the limits that control groups (cgroup v1 or v2) put on this process's CPUs and memory."""

from __future__ import annotations

import math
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


def quota() -> int | None:
    """Return the tightest limit on CPU time, in whole CPUs."""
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


def free_memory() -> float:
    """Return the free bytes under the tightest limit, the machine's or a cgroup's. The page cache counts as free."""
    of_machine = re.findall(r"MemAvailable: *([0-9]+) kB", kernel_files.read("/proc/meminfo"))
    amounts = [*(int(kilobytes) << 10 for kilobytes in of_machine), *map(_free_memory_in, _folders("memory"))]
    return min((amount for amount in amounts if amount is not None), default=math.inf)
