"""Times cold builds and warm loads against DeepSpeed's, each in a fresh process that has already imported torch.

python benchmarks/build.py [--cuda] [--rounds N]
"""

from __future__ import annotations

import argparse
import collections
import importlib
import os
import sys
import tempfile
import time

import common

WARM_RUNS = 5


def _child(who: str, op: str) -> None:
    import torch  # noqa: F401

    start = time.perf_counter()
    package = importlib.import_module("deepspeed.ops.op_builder" if who == "DeepSpeed" else "opbuild")
    if op == "cpu_adam":
        load = package.CPUAdamBuilder().load
    elif who == "DeepSpeed":  # with no GPU, its own name for the builder means its CPU stand-in
        load = importlib.import_module(f"{package.__name__}.fused_adam").FusedAdamBuilder().load
    else:
        load = lambda: package.load("fused_adam")  # noqa: E731
    imported = time.perf_counter()
    load()
    done = time.perf_counter()
    common.report({"load": done - imported, "with_import": done - start})


def _one_round(who: str, op: str) -> dict[str, list[float]]:
    """`who` is DeepSpeed, opbuild, or for fused_adam the compiler that opbuild is to use."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"TORCH_CUDA_ARCH_LIST": "9.0", "OPBUILD_CUDA_COMPILER": who if who.startswith("nv") else ""}
        variables |= {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}  # these would make a cold build warm
        cold, *warm = (common.results_of([__file__, "--child", who, op], **variables)[0] for _ in range(1 + WARM_RUNS))
        found = {
            f"cold {op} build": [cold["load"]],
            "warm load": [run["load"] for run in warm],
            "import and warm load": [run["with_import"] for run in warm],
        }
        if op == "cpu_adam":
            start = time.perf_counter()
            if who != "DeepSpeed":
                common.results_of(["-m", "opbuild", "prebuild", op, "--portable", "--output", f"{folder}/portable"])
            seconds = cold["load"] if who == "DeepSpeed" else time.perf_counter() - start
            found["all CPU targets, against one"] = [seconds]
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="fused_adam for sm_90; needs a CUDA build of torch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    op, ours = ("fused_adam", ["nvcc", "nvrtc"]) if arguments.cuda else ("cpu_adam", ["opbuild"])
    samples: dict[str, common.Samples] = collections.defaultdict(lambda: collections.defaultdict(list))
    for _ in range(arguments.rounds):
        for who in (*ours, "DeepSpeed"):
            for work, seconds in _one_round(who, op).items():
                samples[work][who] += seconds
    rows = []
    for work, each in samples.items():
        times = {who: common.summary(seconds) for who, seconds in each.items()}
        ratios = [f"{times['DeepSpeed']['median'] / times[who]['median']:.1f}x" for who in ours]
        rows.append([work, *(common.cell(time, 1) for time in times.values()), *ratios])
    print(common.machine(), f"MAX_JOBS={os.environ.get('MAX_JOBS', 'unset')}")
    common.print_table(["Work, in s", *ours, "DeepSpeed", *(f"Speed-up, {who}" for who in ours)], rows)


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
