"""Counts the instructions of the AVX2 loops with callgrind, ours and DeepSpeed's. No other load can change these.

python benchmarks/instructions.py

valgrind cannot run AVX-512.
"""

from __future__ import annotations

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import step_work
from step_work import BF16, F16, F32, Case

ELEMENTS = [(1 << 18,)]
CASES = (
    Case("fp32", ELEMENTS, F32),
    Case("bf16, fp32 moments", ELEMENTS, BF16),
    Case("bf16, bf16 moments", ELEMENTS, BF16, BF16),
    Case("fp16, fp32 moments", ELEMENTS, F16),
    Case("fp16, fp16 moments", ELEMENTS, F16, F16),
    Case("bf16, 8-bit moments", ELEMENTS, BF16, options={"optim_bits": 8}),
    Case("fp32, 8-bit moments", ELEMENTS, F32, options={"optim_bits": 8}),
)
NAMES = ("opbuild", "nearest", "DeepSpeed", "torch fused")
REQUESTS = """#include <valgrind/callgrind.h>
void begin(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void end(const char* label) { CALLGRIND_DUMP_STATS_AT(label); }
"""


def _child(requests_path: str) -> None:
    """Counts a step of each size, so that the difference leaves out all that does not grow with the elements."""
    common.build_deepspeed_for_avx2()
    requests, steps = ctypes.CDLL(requests_path), {}
    for case in CASES:
        for factor in (1, 2):
            sized = Case(case.name, [(factor * ELEMENTS[0][0],)], case.weights, case.moments, options=case.options)
            for name, step in step_work.contestants(sized).items():
                step()
                steps[f"{case.name}|{name}|{factor}"] = step
    for label, step in steps.items():
        requests.begin()
        step()
        requests.end(label.encode())


def main() -> None:
    variables = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": 1, "OPBUILD_NUM_THREADS": 1, **common.ON_AVX2}
    with tempfile.TemporaryDirectory() as folder:
        requests = f"{folder}/requests.so"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", requests], input=REQUESTS, text=True, check=True)
        callgrind = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            "--instr-atstart=no",
            f"--callgrind-out-file={folder}/out",
        ]
        environment = common.environment(**variables)
        environment.pop("OPENBLAS_CORETYPE", None)  # it may name a CPU that valgrind does not emulate
        subprocess.run([*callgrind, sys.executable, __file__, requests], env=environment, check=True)
        dumps = (path.read_text() for path in Path(folder).glob("out.*"))
        counts = {
            re.findall(r"Client Request: (.*)", text)[0]: int(re.findall(r"totals: (\d+)", text)[0]) for text in dumps
        }

    def per_vector(label: str) -> str:
        if f"{label}|1" not in counts:
            return "-"
        return f"{(counts[f'{label}|2'] - counts[f'{label}|1']) * 8 / ELEMENTS[0][0]:.1f}"

    rows = [[case.name, *(per_vector(f"{case.name}|{name}") for name in NAMES)] for case in CASES]
    common.print_table(["Instructions for eight elements", *NAMES], rows)


if __name__ == "__main__":
    _child(sys.argv[1]) if len(sys.argv) > 1 else main()
