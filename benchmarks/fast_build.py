"""Measures the CPU time of builds on torch/extension.h: torch's, and ours without and with OPBUILD_FAST_BUILD.

python benchmarks/fast_build.py [--only WORK...] [--jobs N]

It needs a CUDA build of torch, nvcc and clang. Each build is in a fresh process that has imported torch, and runs one
compiler at a time. torch needs CUDA_HOME, and LIBRARY_PATH if the toolkit has no libcudart.so.
"""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import common

KERNEL = """#include <torch/extension.h>
__global__ void scale(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * NUMBER;
}
torch::Tensor scaled(torch::Tensor x) {
  auto y = torch::empty_like(x);
  scale<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}
"""
FUNCTION = """#include <torch/extension.h>
torch::Tensor scaled{}(torch::Tensor x) {{ return at::relu(x) * NUMBER + torch::zeros_like(x); }}
"""
MODULE = FUNCTION.format("") + 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scaled", scaled); }\n'
WHO = ("torch", "default", "switch")


class Work(NamedTuple):
    """An op's sources, and the rows of the table that its builds give."""

    sources: dict[str, str]
    compiler: str = "c++"
    cold: str = ""  # three builds, each from an empty cache
    in_a_row: str = ""  # the first three


WORKS = {
    "eight": Work(
        {"op.cpp": MODULE} | {f"{n}.cpp": FUNCTION.format(n) for n in range(7)}, cold="eight C++ sources, cold"
    ),
    "cuda": Work({"op.cu": KERNEL}, in_a_row="a CUDA source: cold, and two variants"),
    "gcc": Work({"op.cpp": MODULE}, cold="one C++ source, cold"),
    "clang": Work({"op.cpp": MODULE}, "clang++", cold="the same with clang"),
}


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def _child(work: str, who: str, folder: str, number: str) -> None:
    import torch  # noqa: F401

    for name, text in WORKS[work].sources.items():
        Path(folder, name).write_text(text.replace("NUMBER", number))
    before = _cpu_seconds()
    functions = importlib.import_module(f"{'torch.utils' if who == 'torch' else 'opbuild'}.cpp_extension")
    functions.load("op", [f"{folder}/{name}" for name in WORKS[work].sources], is_python_module=work != "cuda")
    common.report(_cpu_seconds() - before)


def _series(work: str, who: str, builds: int) -> list[float]:
    """Time so many builds in a row, from an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"OPBUILD_FAST_BUILD": str(who == "switch"), "CXX": WORKS[work].compiler}
        variables |= {"TORCH_CUDA_ARCH_LIST": "8.0", "TORCH_NO_COMPILER_WRAPPER": "1", "MAX_JOBS": "1"}
        command = [__file__, "--child", work, who, folder]
        seconds = [common.results_of([*command, number + 1], **variables)[0] for number in range(builds)]
    print(work, who, *(f"{each:.1f}" for each in seconds), flush=True)
    return seconds


def _lengths(work: Work) -> list[int]:
    """Return the number of builds in each series."""
    return [3] if work.in_a_row else [1, 1, 1]


def _row(work: Work, series: dict[str, list[list[float]]]) -> list[str]:
    theirs, *ours = (statistics.median(seconds for each in series[who] for seconds in each) for who in WHO)
    return [work.cold or work.in_a_row, f"{theirs:.1f}", *(f"{each:.1f} ({theirs / each:.2f}x)" for each in ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--jobs", type=int, default=1, help="builds at once")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        started = {
            name: {who: [pool.submit(_series, name, who, n) for n in _lengths(WORKS[name])] for who in WHO}
            for name in arguments.only
        }
    rows = []
    for name, futures in started.items():
        rows.append(_row(WORKS[name], {who: [each.result() for each in futures[who]] for who in WHO}))
    print(common.machine())
    common.print_table(["CPU seconds", "torch", "opbuild", "with OPBUILD_FAST_BUILD"], rows)


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
