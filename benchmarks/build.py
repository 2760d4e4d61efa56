"""Times cold builds and warm loads against DeepSpeed's, each in a fresh process that has already imported torch.

python benchmarks/build.py [--cuda] [--rounds N] [--against COMMIT]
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

WARM_RUNS = 9


def _child(who: str, op: str) -> None:
    import torch  # noqa: F401

    sys.path.insert(0, os.environ["PYTHONPATH"])  # ahead of this checkout, which `common` has put first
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


def _one_round(who: str, op: str, code: object) -> dict[str, list[float]]:
    """`who` is DeepSpeed, a name for the opbuild in the folder `code`, or the CUDA compiler that this is to use."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"TORCH_CUDA_ARCH_LIST": "9.0", "OPBUILD_CUDA_COMPILER": who if who.startswith("nv") else ""}
        variables |= {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}  # these would make a cold build warm
        variables |= {"PYTHONPATH": code}
        cold, *warm = (common.results_of([__file__, "--child", who, op], **variables)[0] for _ in range(1 + WARM_RUNS))
        found = {
            f"cold {op} build": [cold["load"]],
            "warm load": [run["load"] for run in warm],
            "import and warm load": [run["with_import"] for run in warm],
        }
        if op == "cpu_adam":
            start = time.perf_counter()
            if who != "DeepSpeed":
                prebuild = ["prebuild", op, "--portable", "--output", f"{folder}/portable"]
                common.results_of([__file__, "--command", *prebuild], **variables)
            seconds = cold["load"] if who == "DeepSpeed" else time.perf_counter() - start
            found["all CPU targets, against one"] = [seconds]
        return found


def _command(*arguments: str) -> None:
    sys.path.insert(0, os.environ["PYTHONPATH"])
    sys.exit(importlib.import_module("opbuild.cli.main").main(arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="fused_adam for sm_90; needs a CUDA build of torch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="also time the opbuild of this commit")
    arguments = parser.parse_args()
    op, ours = ("fused_adam", ["nvcc", "nvrtc"]) if arguments.cuda else ("cpu_adam", ["opbuild"])
    samples: dict[str, common.Samples] = collections.defaultdict(lambda: collections.defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        code_of: dict[str, object] = dict.fromkeys(ours, common.ROOT)
        if arguments.against:
            ours.append(arguments.against)
            code_of[arguments.against] = common.checked_out(arguments.against, folder)
        for _ in range(arguments.rounds):
            for who in (*ours, "DeepSpeed"):
                for work, seconds in _one_round(who, op, code_of.get(who, common.ROOT)).items():
                    samples[work][who] += seconds
    rows = []
    for work, each in samples.items():
        times = {who: common.summary(seconds) for who, seconds in each.items()}
        ratios = [f"{times['DeepSpeed']['median'] / times[who]['median']:.1f}x" for who in ours]
        rows.append([work, *(common.cell(time, 1) for time in times.values()), *ratios])
    print(common.machine(), f"MAX_JOBS={os.environ.get('MAX_JOBS', 'unset')}")
    common.print_table(["Work, in s", *ours, "DeepSpeed", *(f"Speed-up, {who}" for who in ours)], rows)


if __name__ == "__main__":
    role = {"--child": _child, "--command": _command}.get("".join(sys.argv[1:2]))
    role(*sys.argv[2:]) if role else main()
