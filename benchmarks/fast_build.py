"""Measures the CPU time of builds on torch's headers: theirs, and ours without and with OPBUILD_FAST_BUILD.

python benchmarks/fast_build.py [--only WORK...] [--jobs N]

It needs a CUDA build of torch, nvcc, clang and DeepSpeed. Each build is in a fresh process that has imported torch.
torch and DeepSpeed need CUDA_HOME, and CPATH if the toolkit lacks cuSPARSE's headers.
"""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
MODULE = """#include <torch/extension.h>
torch::Tensor scaled(torch::Tensor x) { return at::relu(x) * NUMBER + torch::zeros_like(x); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scaled", scaled); }
"""
# A macro whose name is pasted, which no trimming can foresee.
FALLS_BACK = """#define JOIN(a, b) a##b
static_assert(JOIN(TORCH_VERS, ION_MAJOR) == 2);
"""
EXAMPLE = common.ROOT / "examples/shipped_op/shipped_op/csrc/ops.cpp"
EXAMPLE_ON_ALL_HEADERS = """#include <torch/extension.h>
static at::Tensor cube(const at::Tensor& input) {
  TORCH_CHECK(input.scalar_type() == at::kFloat, "cube takes float32");
  const at::Tensor x = input.contiguous(), result = at::empty_like(x);
  const float* from = x.const_data_ptr<float>();
  float* to = result.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) to[i] = from[i] * from[i] * from[i];
  return result;
}
TORCH_LIBRARY(shipped_op, library) { library.def("cube(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(shipped_op, CPU, library) { library.impl("cube", cube); }
"""
# The number of builds by the others, and by opbuild with the switch. An edit is timed once that has precompiled.
WORKS = {"inline": (2, 3), "fused_lamb": (1, 1), "cpu_lion": (1, 1), "gcc": (2, 7), "clang": (2, 5), "fallback": (2, 2)}
WHO = ("theirs", "off", "on")


def _build(work: str, who: str, folder: str, number: str) -> Iterator[None]:
    """It yields when its imports are done and the build begins."""
    if work in ("fused_lamb", "cpu_lion"):
        if who != "theirs":
            importlib.import_module("opbuild.deepspeed")
        builders = importlib.import_module("deepspeed.ops.op_builder")
        builder = builders.FusedLambBuilder() if work == "fused_lamb" else builders.CPULionBuilder()
        yield
        builder.load(verbose=False)
        return
    yield
    functions = importlib.import_module(f"{'torch.utils' if who == 'theirs' else 'opbuild'}.cpp_extension")
    if work == "inline":
        declaration = "torch::Tensor scaled(torch::Tensor x);"
        functions.load_inline("op", declaration, KERNEL.replace("NUMBER", number), functions=["scaled"])
        return
    is_example = work in ("stable", "unstable")
    texts = {"fallback": MODULE + FALLS_BACK, "stable": EXAMPLE.read_text(), "unstable": EXAMPLE_ON_ALL_HEADERS}
    (source := Path(folder, "op.cpp")).write_text(texts.get(work, MODULE).replace("NUMBER", number))
    functions.load("op", [str(source)], ["-O3"] if is_example else [], is_python_module=not is_example)


def _child(*arguments: str) -> None:
    import torch  # noqa: F401

    next(steps := _build(*arguments))
    before = sum(os.times()[:4])
    next(steps, None)
    common.report(sum(os.times()[:4]) - before)


def _seconds(work: str, who: str) -> list[float]:
    """Of each build in a row, from an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"OPBUILD_FAST_BUILD": str(who == "on"), "CXX": "clang++" if work == "clang" else "c++"}
        variables |= {"TORCH_CUDA_ARCH_LIST": "8.0", "TORCH_NO_COMPILER_WRAPPER": "1", "MAX_JOBS": "1"}
        variables |= {"DS_ACCELERATOR": "cuda", "DS_SKIP_CUDA_CHECK": "1"}
        numbers = range(2, 2 + WORKS.get(work, (1, 1))[who == "on"])
        seconds = [common.results_of([__file__, "--child", work, who, folder, n], **variables)[0] for n in numbers]
    print(work, who, *(f"{each:.1f}" for each in seconds), flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, "stable"], default=[*WORKS, "stable"])
    parser.add_argument("--jobs", type=int, default=1, help="builds at once")
    arguments = parser.parse_args()
    works = [work for work in WORKS if work in arguments.only]
    runs = [(work, who) for work in works for who in WHO if (work, who) != ("fallback", "off")]
    runs += [("unstable", "off"), ("stable", "off")] if "stable" in arguments.only else []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seconds = dict(zip(runs, pool.map(lambda run: _seconds(*run), runs), strict=True))
    rows = []
    for work in works:
        each = [seconds.get((work, who)) for who in WHO]
        parts = {"cold": slice(1)} | (
            {"again": slice(-3 if work in ("gcc", "clang") else -2, None)} if each[0][1:] else {}
        )
        for name, part in parts.items():
            theirs, off, on = (
                times and statistics.median(times[part] if name == "cold" else times[1:][part]) for times in each
            )
            rows.append(
                [
                    f"{work}, {name}",
                    *(f"{time:.1f}" if time else "-" for time in (theirs, off, on)),
                    f"{theirs / on:.2f}x",
                ]
            )
    print(common.machine())
    common.print_table(["CPU seconds", "torch or DeepSpeed", "opbuild", "with the switch", "Speed-up"], rows)
    if "stable" in arguments.only:
        [stable], [unstable] = seconds["stable", "off"], seconds["unstable", "off"]
        print(f"The example op: {stable:.1f} s on the stable ABI, and {unstable:.1f} s on torch/extension.h")


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
