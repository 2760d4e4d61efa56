"""Changes random projects at random, and compares each load with a fresh compile. It fails if any differs.

python benchmarks/differential.py [--compiler g++|clang++|nvcc] [--changes N] [--seed N]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import multiprocessing
import os
import sys
import tempfile

import common

from tests import layouts

CHANGES_IN_A_LAYOUT = 25
LINKERS = ("bfd", "gold", "lld", "mold")


def _one_layout(job: tuple[int, str]) -> tuple[collections.Counter[str], list[str]]:
    seed, compiler = job
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        return layouts.compare(folder, seed, CHANGES_IN_A_LAYOUT, compiler, LINKERS[seed % len(LINKERS)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", choices=("g++", "clang++", "nvcc"), default="g++")
    parser.add_argument("--changes", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first layout")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed - (-arguments.changes // CHANGES_IN_A_LAYOUT))
    counts, faults = collections.Counter[str](), 0
    with multiprocessing.Pool(len(os.sched_getaffinity(0)), maxtasksperchild=20) as pool:
        jobs = [(seed, arguments.compiler) for seed in seeds]
        for done, (of_layout, wrong) in enumerate(pool.imap_unordered(_one_layout, jobs), 1):
            counts, faults = counts + of_layout, faults + len(wrong)
            print(*wrong, f"{done} of {len(seeds)} layouts, {faults} wrong", sep="\n", file=sys.stderr)
    outcomes = ("another number", "same number", "both fail", "served with a warning", "copies")
    row = [arguments.compiler, len(seeds) * CHANGES_IN_A_LAYOUT, *(counts[outcome] for outcome in outcomes), faults]
    common.print_table(["Compiler", "Changes", *map(str.capitalize, outcomes), "Wrong"], [list(map(str, row))])
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
