"""Times a cold build, a one-file edit and a warm load of a three-file op, against torch's own `load`.

python benchmarks/edit_loop.py [--rounds N]

Each is timed in a fresh process that has imported torch, from the import of the `load` function to its return.
"""

from __future__ import annotations

import argparse
import collections
import importlib
import sys
import tempfile
import time
from pathlib import Path

import common

MODULES = {"opbuild": "opbuild.cpp_extension", "torch": "torch.utils.cpp_extension"}
FILES = {
    "binding.cpp": """#include <torch/extension.h>
at::Tensor scaled(const at::Tensor& x);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scaled", scaled); }
""",
    "scaled.cpp": """#include <ATen/core/Tensor.h>
int factor();
at::Tensor scaled(const at::Tensor& x) { return x.mul(factor()); }
""",
}
EDITS, WARM_LOADS = 3, 3


def _child(who: str, folder: str, factor: str) -> None:
    start = time.perf_counter()
    import torch

    imported = time.perf_counter()
    load = importlib.import_module(MODULES[who]).load
    op = load("edited", [f"{folder}/{name}" for name in (*FILES, "factor.cpp")])
    done = time.perf_counter()
    if op.scaled(torch.ones(())) != int(factor):
        sys.exit(f"{who} gave a stale op")
    common.report({"import torch": imported - start, "load": done - imported})


def _one_round(who: str, samples: common.Samples) -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}
        for name, text in FILES.items():
            Path(folder, name).write_text(text)
        factor = 1
        for work in ["cold build", *["one file edited"] * EDITS, *["warm load"] * WARM_LOADS]:
            if work != "warm load":
                factor += 1
                Path(folder, "factor.cpp").write_text(f"int factor() {{ return {factor}; }}\n")
            [result] = common.results_of([__file__, "--child", who, folder, factor], **variables)
            samples[work].append(result["load"])
            samples["import torch"].append(result["import torch"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    samples: dict[str, common.Samples] = {who: collections.defaultdict(list) for who in MODULES}
    for _ in range(parser.parse_args().rounds):
        for who in MODULES:
            _one_round(who, samples[who])
    rows = []
    for work in ("cold build", "one file edited", "warm load"):
        ours, theirs = (common.summary(each[work]) for each in samples.values())
        rows.append([work, common.cell(ours, 1), common.cell(theirs, 1), f"{theirs['median'] / ours['median']:.2f}x"])
    print(common.machine(), f"import torch takes {common.cell(common.summary(samples['torch']['import torch']), 1)} s")
    common.print_table(["Work, in s", "opbuild", "torch", "Speed-up"], rows)


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
