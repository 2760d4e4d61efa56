"""Times cold builds and warm loads against DeepSpeed's, each in a fresh process that has already imported torch.

python benchmarks/build.py [--cuda] [--rounds N]
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
import time

import common


def _child(who: str, op: str) -> None:
    import torch  # noqa: F401

    start = time.perf_counter()
    package = importlib.import_module("opbuild" if who == "opbuild" else "deepspeed.ops.op_builder")
    if op == "cpu_adam":
        load = package.CPUAdamBuilder().load
    elif who == "opbuild":
        load = lambda: package.load("fused_adam")  # noqa: E731
    else:  # with no GPU, DeepSpeed's own name for it means its CPU stand-in
        load = importlib.import_module(f"{package.__name__}.fused_adam").FusedAdamBuilder().load
    imported = time.perf_counter()
    load()
    done = time.perf_counter()
    common.report({"load": done - imported, "with_import": done - start})


def _portable(folder: str) -> float:
    start = time.perf_counter()
    common.results_of(["-m", "opbuild", "prebuild", "cpu_adam", "--portable", "--output", f"{folder}/portable"])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="fused_adam for sm_90; needs a CUDA build of torch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    op = "fused_adam" if arguments.cuda else "cpu_adam"
    work = {f"cold {op} build": 6 if arguments.cuda else 10, "warm load": None if arguments.cuda else 50}
    work |= {"import and warm load": None} | ({} if arguments.cuda else {"all CPU targets, against one": 1})
    samples = {who: {name: list[float]() for name in work} for who in ("opbuild", "DeepSpeed")}
    for _ in range(arguments.rounds):
        for who, own in samples.items():
            with tempfile.TemporaryDirectory() as folder:
                caches = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
                # A compiler cache would make a cold build warm.
                variables = caches | {
                    "TORCH_CUDA_ARCH_LIST": "9.0",
                    "TORCH_NO_COMPILER_WRAPPER": 1,
                    "CCACHE_DISABLE": 1,
                }
                cold, *warm = (common.results_of([__file__, "--child", who, op], **variables)[0] for _ in range(4))
                own[f"cold {op} build"].append(cold["load"])
                own["warm load"] += [run["load"] for run in warm]
                own["import and warm load"] += [run["with_import"] for run in warm]
                if not arguments.cuda:
                    own["all CPU targets, against one"].append(_portable(folder) if who == "opbuild" else cold["load"])
    rows = []
    for name, target in work.items():
        ours, theirs = (common.summary(own[name]) for own in samples.values())
        ratio = theirs["median"] / ours["median"]
        rows.append(
            [
                name,
                common.cell(ours, 1),
                common.cell(theirs, 1),
                f"{ratio:.1f}x",
                common.verdict(ratio, target) if target else "-",
            ]
        )
    print(common.machine(), f"MAX_JOBS={os.environ.get('MAX_JOBS', 'unset')}")
    common.print_table(["Work, in s", "opbuild", "DeepSpeed", "Ratio", "Target"], rows)


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
