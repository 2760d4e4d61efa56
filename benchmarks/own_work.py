"""Times opbuild's own work: warm loads beside those of an earlier commit, and builds of many plain sources.

python benchmarks/own_work.py [--against COMMIT] [--sources 200 2000]

A warm load is timed in a fresh process that has imported torch. In a build, the own work is the CPU time of all
processes, less that of the same compiles and link when a shell runs them.
"""

from __future__ import annotations

import argparse
import importlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common

WARM_RUNS = 15
ON_TORCHS_HEADERS = """#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", [](const at::Tensor& x) { return x + x; }); }
"""
WORKS = ("import and warm load of cpu_adam", "import and warm load of an op on torch's headers")


def _time_loads(folder: str) -> None:
    """Each load is in a fork, which spares the import of torch and shares nothing of opbuild's."""
    import torch  # noqa: F401

    sys.path.insert(0, os.environ["PYTHONPATH"])  # ahead of this checkout, which `common` has put first
    for _ in range(int(os.environ["RUNS"])):
        for work in WORKS:
            if not os.fork():
                start = time.perf_counter()
                if work == WORKS[0]:
                    importlib.import_module("opbuild").CPUAdamBuilder().load()
                else:
                    importlib.import_module("opbuild.cpp_extension").load("twice", [f"{folder}/twice.cpp"])
                common.report([work, time.perf_counter() - start])
                os._exit(0)
            if os.wait()[1]:
                sys.exit("a load has failed")


def _warm_loads(commit: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "twice.cpp").write_text(ON_TORCHS_HEADERS)
        code_of = {"opbuild": common.ROOT, commit: common.checked_out(commit, f"{folder}/code")}
        samples: dict[str, common.Samples] = {work: {who: [] for who in code_of} for work in WORKS}
        for number, runs in enumerate((1, *[WARM_RUNS // 3] * 3)):  # the first builds
            for who, code in code_of.items():
                variables = {"PYTHONPATH": code, "OPBUILD_CACHE_DIR": f"{folder}/{who}", "RUNS": runs}
                for work, seconds in common.results_of([__file__, "--child", folder], **variables):
                    samples[work][who] += [seconds] if number else []
    times = {work: list(map(common.summary, each.values())) for work, each in samples.items()}
    rows = [
        [work, *map(common.cell, each), f"{each[0]['median'] / each[1]['median']:.2f}"] for work, each in times.items()
    ]
    common.print_table(["Work, in ms", *code_of, "Ratio"], rows)


def _cpu_seconds(call: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _build(count: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            Path(folder, f"{number}.h").write_text(f"#define V {number}")
            Path(folder, f"{number}.cpp").write_text(
                f'#include "{number}.h"\nextern "C" int f{number}() {{ return V; }}'
            )
        sources = f"[f'{folder}/{{number}}.cpp' for number in range({count})]"
        code = f"from opbuild.cpp_extension import load; load('many', {sources}, is_python_module=False)"
        # `load` imports torch for its own sake, which is no part of a build.
        of_torch = _cpu_seconds(lambda: common.results_of(["-c", "import torch"]))
        whole = _cpu_seconds(lambda: common.results_of(["-c", code], OPBUILD_CACHE_DIR=f"{folder}/cache"))
        [log] = Path(folder).glob("cache/*/logs/*")
        of_tools = _cpu_seconds(lambda: subprocess.run(["sh", "-e", log], cwd=folder, check=True, capture_output=True))
    own = whole - of_tools - of_torch
    return [count, f"{of_tools:.1f}", f"{own:.1f}", f"{own / count:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default="a5044cf")
    parser.add_argument("--sources", type=int, nargs="*", default=[200, 2000])
    arguments = parser.parse_args()
    print(common.machine())
    _warm_loads(arguments.against)
    common.print_table(
        ["Sources", "Tools, CPU s", "opbuild, CPU s", "For each source"], list(map(_build, arguments.sources))
    )


if __name__ == "__main__":
    _time_loads(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main()
