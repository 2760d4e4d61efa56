"""Runs random commands with plain pip and with `opbuild pip`, on the oldest and the newest pip. Fails if any differs.

python benchmarks/against_pip.py [--commands N] [--seed N]
"""

from __future__ import annotations

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import common

from tests import pip_commands, projects


def _one_command(job: tuple[int, Path, list[bytes]]) -> tuple[str, pip_commands.Comparison]:
    seed, pip, libraries = job
    with tempfile.TemporaryDirectory() as folder:
        return pip.name, pip_commands.compare(seed, Path(folder), pip, *libraries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first command")
    arguments, counts = parser.parse_args(), collections.Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        for name in projects.PIPS:
            projects.fetch_pip(name, Path(folder, name))
        openings = (projects.USES_TORCH, projects.FROM_ANOTHER_TORCH)
        libraries = [projects.library(Path(folder), projects.module("op", 1, opening)) for opening in openings]
        seeds = range(arguments.seed, arguments.seed + arguments.commands)
        jobs = [(seed, Path(folder, name), libraries) for seed, name in itertools.product(seeds, projects.PIPS)]
        for done, (name, result) in enumerate(pool.imap_unordered(_one_command, jobs), 1):
            counts.update([(name, result.kind), *[(name, "differed")] * bool(result.difference)])
            print(f"{name}, {result.difference}" if result.difference else f"{done} of {len(jobs)}", file=sys.stderr)
    kinds = ("installed", "failed", "installed a broken one", "differed")
    rows = [[name, *(counts[name, kind] for kind in kinds)] for name in projects.PIPS]
    common.print_table(["Plain pip", *map(str.capitalize, kinds)], rows)
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
