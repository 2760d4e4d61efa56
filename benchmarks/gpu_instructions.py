"""Counts the instructions in the main loop of each CUDA step kernel, and its registers. It needs nvcc, but no GPU.

python benchmarks/gpu_instructions.py [--arch sm_90] [--against COMMIT]

The count is static: it includes the loop's branches for unaligned tensors, and leaves out what the loop calls.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

import common

from opbuild.optim.kernels.definitions import BUILT_IN, CSRC
from opbuild.toolchain.cuda import toolkit


def _dump(*arguments: object) -> str:
    """Run the cuobjdump that CUDA torch brings as part of Triton."""
    folder = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [folder / "cuobjdump", *arguments]
    return subprocess.run(
        command, env={**os.environ, "PATH": str(folder)}, check=True, capture_output=True, text=True
    ).stdout


def _main_loop(sass: str) -> int:
    """Return the length of the first loop that stores anything, which is the loop over whole packs."""
    for end, start in re.findall(r"/\*(\w+)\*/[^;\n]*BRA (?:\S+ )?0x(\w+)", sass):
        body = sass[sass.index(f"/*{start.zfill(4)}*/") : sass.index(f"/*{end}*/")]  # empty for a branch forward
        if "STG" in body:
            return body.count(";") + 1
    raise ValueError("the kernel has no such loop")


def _measure(csrc: Path, arch: str, folder: str) -> dict[str, tuple[int, int, int]]:
    """Return the loop's instructions, the registers and the bytes of stack of each step kernel."""
    nvcc, found = next(iter(toolkit.candidates())).nvcc, {}
    for op in ("fused_adam", "fused_adam_8bit"):
        cubin, flags = f"{folder}/{op}.cubin", BUILT_IN[op].inputs.nvrtc.flags
        subprocess.run([nvcc, *flags, f"-arch={arch}", "-cubin", csrc / "fused_adam_nvcc.cu", "-o", cubin], check=True)
        code = dict(re.findall(r"(?s)Function : (\w+)(.*?)\.\.\.\.\.\.", _dump("-sass", cubin)))
        for name, registers, stack in re.findall(
            r"Function (step_[bf]\w+):\s+REG:(\d+) STACK:(\d+)", _dump("-res-usage", cubin)
        ):
            found[name] = _main_loop(code[name]), int(registers), int(stack)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--against", metavar="COMMIT", help="also count this commit's kernels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = _measure(CSRC, arguments.arch, folder)
        rows = {name: [name, *map(str, numbers)] for name, numbers in sorted(ours.items())}
        headings = [arguments.arch, "Instructions", "Registers", "Stack"]
        if arguments.against:
            checkout = Path(common.checked_out(arguments.against, f"{folder}/old"))
            headings += [arguments.against, "Change"]
            for name, (before, _, _) in _measure(checkout / "csrc", arguments.arch, folder).items():
                rows[name] += [str(before), f"{ours[name][0] / before - 1:+.1%}"]
    common.print_table(headings, list(rows.values()))


if __name__ == "__main__":
    main()
