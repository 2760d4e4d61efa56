"""Replays measured compiles through the real scheduler, on as many cores as you like, with compilers that sleep.

python benchmarks/replay.py FILE [--cores N...] [--seconds S]

install.py writes FILE. It maps each package to its extensions, and each of those to the seconds of each source. Every
package gets a process, and they share one cache. Only compiles count: no setup.py, no link, and no threads in ptxas.
"""

from __future__ import annotations

import argparse
import heapq
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common

from opbuild.base.system import cgroups
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.store import places

Package = list[list[float]]  # the seconds of each source, in the groups that pip compiles together
HEADER = ["Replayed, in s", "opbuild", "Bound", "Above the bound", "pip", "Speed-up"]


def _child(cores: str, *durations: str) -> None:
    os.sched_getaffinity = lambda _: set(range(int(cores)))
    cgroups.quotas, cgroups.free_memory_by_limit = dict, lambda: {"machine": math.inf}
    (scheduler := Scheduler(job_count())).share_machine(places.writable(), is_package=True)
    jobs = {str(number): Job(float(seconds), 1) for number, seconds in enumerate(durations)}

    def compile_one(name: str) -> None:
        with scheduler.slot(jobs[name], name):
            subprocess.run(["sleep", str(jobs[name].seconds)], check=True)

    print(flush=True)
    input()  # all packages start together
    scheduler.expect(jobs)
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(compile_one, jobs))
    print(flush=True)


def _through_the_scheduler(packages: list[Package], cores: int, scale: float) -> float:
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": common.environment(OPBUILD_CACHE_DIR=cache, MAX_JOBS=""), "text": True}
        scaled = ([str(seconds * scale) for group in package for seconds in group] for package in packages)
        commands = ([sys.executable, __file__, "--child", str(cores), *durations] for durations in scaled)
        children = [
            subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) for each in commands
        ]
        for child in children:
            child.stdout.readline()
        started = time.perf_counter()
        for child in children:
            print(file=child.stdin, flush=True)
        for child in children:
            child.stdout.readline()
        seconds = time.perf_counter() - started
        if any([child.wait() for child in children]):
            sys.exit("a replay has failed")
    return seconds / scale


def _at_best(group: list[float], cores: int) -> float:
    """Return the time for one group, if ninja happened to start the longest source first."""
    ends = [0.0] * cores
    for seconds in sorted(group, reverse=True):
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def rows(packages: list[Package], core_counts: list[int], seconds_for_each: float = 8) -> list[list[str]]:
    """Return a row for each number of cores. Each replay is scaled to about `seconds_for_each`."""
    groups, found = [group for package in packages for group in package], []
    for cores in core_counts:
        bound = max(max(map(max, groups)), sum(map(sum, groups)) / cores)
        ours = _through_the_scheduler(packages, cores, min(1, seconds_for_each / bound))
        pip = sum(_at_best(group, cores) for group in groups)
        figures = (f"{ours:.1f}", f"{bound:.1f}", f"{ours / bound - 1:.1%}", f"{pip:.1f}", f"{pip / ours:.2f}x")
        found.append([f"{sum(map(len, groups))} sources on {cores} cores", *figures])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--seconds", type=float, default=8, help="the real time for each replay")
    arguments = parser.parse_args()
    packages = list(json.loads(arguments.file.read_text()).values())
    common.print_table(HEADER, rows(packages, arguments.cores, arguments.seconds))


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
