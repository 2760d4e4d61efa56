"""Times each build in a sequence of edits against torch's own `load`, in wall time, with nothing set.

python benchmarks/edit_loop.py [--only WORK...] [--edits N] [--rounds N]

Each build is timed in a fresh process that has imported torch, from the import of the `load` function to its return.
opbuild and torch take turns. The limit is 1.1 times torch's time, or 0.25 s more than that time.
"""

from __future__ import annotations

import argparse
import collections
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import common

MODULES = {"opbuild": "opbuild.cpp_extension", "torch": "torch.utils.cpp_extension"}
ON_TORCH = """#include <torch/extension.h>
int factor();
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("number", [] { return (torch::ones({}) * factor()).item<int>(); });
}
"""
AT_ONCE = """#include <Python.h>
int factor();
static PyObject* number(PyObject*, PyObject*) { return PyLong_FromLong(factor()); }
static PyMethodDef methods[] = {{"number", number, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "edited", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_edited() { return PyModule_Create(&definition); }
"""
EDITED = "int factor() { return NUMBER; }\n"
# Each work's sources, and its usual number of rounds.
WORKS = {
    "on-torch": ([ON_TORCH + EDITED], 1),
    "at-once": ([AT_ONCE + EDITED], 5),
    "at-once-beside-torch": ([ON_TORCH, EDITED], 1),
}


def _child(who: str, number: str, *sources: str) -> None:
    import torch  # noqa: F401

    started = time.perf_counter()
    op = importlib.import_module(MODULES[who]).load("edited", list(sources))
    common.report(time.perf_counter() - started)
    if op.number() != int(number):
        sys.exit(f"{who} gave a stale op")


def _one_round(texts: list[str], edits: int, samples: dict[str, common.Samples]) -> None:
    steps = {"cold build": 0} | {f"edit {number}": number for number in range(1, edits + 1)} | {"warm load": edits}
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OPBUILD_CACHE_DIR": f"{folder}/ours", "TORCH_EXTENSIONS_DIR": f"{folder}/theirs"}
        variables |= {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}
        sources = {Path(folder, f"source{place}.cpp"): text for place, text in enumerate(texts)}
        for step, number in steps.items():
            for path, text in sources.items():
                if step == "cold build" or ("NUMBER" in text and step != "warm load"):
                    path.write_text(text.replace("NUMBER", str(number)))
            for who in list(MODULES)[:: -1 if number % 2 else 1]:
                samples[step][who] += common.results_of([__file__, "--child", who, number, *sources], **variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--edits", type=int, default=2)
    parser.add_argument("--rounds", type=int)
    arguments, rows = parser.parse_args(), []
    for work in arguments.only:
        (texts, rounds), samples = WORKS[work], collections.defaultdict(lambda: {who: [] for who in MODULES})
        for _ in range(arguments.rounds or rounds):
            _one_round(texts, arguments.edits, samples)
        for step, seconds in samples.items():
            ours, theirs = map(statistics.median, seconds.values())
            verdict = "yes" if ours <= max(1.1 * theirs, theirs + 0.25) else "NO"
            rows.append(
                [
                    f"{work}: {step}",
                    f"{ours:.2f}",
                    f"{theirs:.2f}",
                    f"{ours / theirs:.2f}",
                    f"{ours - theirs:+.2f}",
                    verdict,
                ]
            )
    print(common.machine())
    common.print_table(["Build, in s", "opbuild", "torch", "Ratio", "Difference", "Within the limit"], rows)


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
