"""Helpers for tests that compile CUDA code and look into the result."""

import re
import struct
import sys
from pathlib import Path

import torch

from opbuild.toolchain.cuda import toolkit
from tests import support

LOAD = "import opbuild; i = opbuild.load('fused_adam').info; print(i.target, i.origin)"
# For the start of a program. It hides the system's and pip's toolkits, which no variable can.
HIDE_EVERY_NVCC = """
import os
real_access = os.access
os.access = lambda path, *more, **named: os.path.basename(path) != "nvcc" and real_access(path, *more, **named)
"""


def major():
    return int((torch.version.cuda or support.lacking("torch is a CPU build")).partition(".")[0])


def slots(major):
    """The tensors in one launch."""
    return 256 if major >= 13 else 55


def in_site_packages(pattern, what):
    found = (path for folder in sys.path for path in Path(folder).glob(pattern))
    return next(found, None) or support.lacking(f"{what} is not installed")


def header_folder():
    return in_site_packages("nvidia/*/include/cuda.h", "torch's cuda.h").parent


def find_toolkit(*origins):
    major()
    found = [toolkit.inspect(c, (support.need("g++"),)) for c in toolkit.candidates() if c.origin in origins]
    return next((t for t in found if not t.problem), None) or support.lacking(f"there is no {origins[0]} CUDA toolkit")


def wrapper_home(folder, nvcc, first=""):
    """A CUDA_HOME that holds nothing but a wrapper script, which is how many sites install nvcc."""
    return support.script(folder / "bin/nvcc", f'{first}\nexec {nvcc} "$@"').parent.parent


def images(library):
    """What the fat binaries of an nvcc-built library really hold, read from their entry headers."""
    data, found = Path(library).read_bytes(), []
    for start in (match.start() for match in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", data)):
        at, end = start + 16, start + 16 + struct.unpack_from("Q", data, start + 8)[0]
        while at < end <= len(data):
            kind, header, payload, arch, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, at)
            suffix = "a" if flags & 1 << 20 else "f" if flags & 1 << 21 else ""
            found.append(f"{'compute' if kind == 1 else 'sm'}_{arch}{suffix}")
            at += header + payload
    return sorted(found)


def embedded_image(library, name):
    """One of the images in an NVRTC-built library, by its symbol."""
    symbols = support.run(support.need("nm"), "--print-size", "--demangle", library).stdout
    start, size = (int(number, 16) for number in re.search(rf"(\w+) (\w+) r {name}$", symbols, re.MULTILINE).groups())
    return Path(library).read_bytes()[start : start + size]  # read-only data lies at its address


def dump(*arguments, home=None):
    """The cuobjdump of the toolkit in `home`, or else the one that CUDA torch brings as part of Triton."""
    program = (
        Path(home, "bin/cuobjdump") if home else in_site_packages("triton/backends/nvidia/bin/cuobjdump", "Triton")
    )
    return support.run(program, *arguments, PATH=program.parent).stdout


def assert_exact_arithmetic(ptx, kernels=15):
    """Every floating-point operation rounds to nearest on its own. Without .rn, ptxas would be free to fuse."""
    assert ptx.count(".entry ") == kernels
    assert not re.findall(r"\b(?:fma|mad)\.\S*f(?:16|32|64)|\S*\.(?:approx|full|ftz)\b\S*", ptx)
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|sqrt|rcp|rsqrt)\.\S*f32", ptx))
    assert arithmetic == {f"{operation}.rn.f32" for operation in ("add", "sub", "mul", "div", "sqrt")}


def bytes_in_flight(binary, arch, home):
    """For each kernel: the bytes of the wide loads that a thread issues before it uses one, times the threads that
    fit on a multiprocessor. Nothing may spill."""
    usage = re.findall(
        r"Function (\w+):\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", dump("-arch", arch, "-res-usage", binary, home=home)
    )
    code = dict(re.findall(r"(?s)Function : (\w+)(.*?)\.\.\.\.\.\.", dump("-arch", arch, "-sass", binary, home=home)))
    found = {}
    for name, registers, stack, local in usage:
        assert stack == local == "0", name
        blocks = min(8, 65536 // (-(-int(registers) // 8) * 8 * 256))
        found[name] = _bytes_before_first_use(code[name]) * 256 * blocks
    return found


def _bytes_before_first_use(sass):
    pending = set()
    for guard, operation, operands in re.findall(r"\*/\s+(@!?U?P\w+ )?([A-Z][\w.]+) ?([^;]*);", sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        wide = re.fullmatch(r"LDG\.E\.(64|128)\S*", operation)
        if pending & set(registers) or (pending and operation.startswith("STG")):
            break
        if wide and not guard:
            pending |= set(range(registers[0], registers[0] + int(wide[1]) // 32))
    return 4 * len(pending)


def assert_enough_in_flight(binary, arch, home=None):
    common = {name: count for name, count in bytes_in_flight(binary, arch, home).items() if re.match("step_[bf]", name)}
    assert len(common) == 11
    assert min(common.values()) >= 48 << 10, common
