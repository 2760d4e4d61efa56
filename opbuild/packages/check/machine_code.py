"""Tells from a library's own bytes which GPUs it has code for, and whether it needs more than this CPU has."""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import elf, tools
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Version
from opbuild.toolchain.cpu import Cpu

# CUDA's wheels have no cuobjdump. The tests hold this reader against it, and against what nvcc was asked for.
_FAT_BINARY = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # its magic number, version and header size. Its size follows.
# Its kind, the sizes of its header and its code, the minor and major version of its PTX, its architecture, its flags.
_IMAGE = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _CUBIN = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


def _images_in(library: Path) -> Iterator[tuple[CudaArch, Version]]:
    """Yield each piece of GPU code, with the version of the PTX language that it is in if it is PTX."""
    if not elf.dynamic_names(library):  # such as a linker script
        return
    section = elf.section_of(library, ".nv_fatbin")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = section.start
        while (start := data.find(_FAT_BINARY, end, section.stop)) >= 0:
            at = start + 16
            end = min(at + int.from_bytes(data[at - 8 : at], "little"), section.stop, len(data))
            while at + _IMAGE.size <= end:
                kind, header, code, minor, major, number, flags = _IMAGE.unpack_from(data, at)
                suffix = next((text for bit, text in _SUFFIXES.items() if flags & bit), "")
                if kind in (_PTX, _CUBIN):
                    yield CudaArch(divmod(number, 10), suffix, ptx=kind == _PTX, cubin=kind == _CUBIN), (major, minor)
                at += max(header + code, _IMAGE.size)


def gpu_code_in(library: Path) -> tuple[CudaArch, ...]:
    return gpu.merged(arch for arch, _ in _images_in(library))


def cuda_of_ptx_in(library: Path) -> Version | None:
    """Return the version of CUDA that a driver must support to compile the library's PTX, if it has any."""
    major, minor = max((version for arch, version in _images_in(library) if arch.ptx), default=(0, 0))
    is_one_behind = major == 8 and minor > 5  # CUDA 12.6 brought no new PTX
    return (major + 4, minor + is_one_behind) if major else None


class _Sign(NamedTuple):
    """How the instructions of a CPU feature look."""

    machine: str
    feature: str
    disassembled: str  # in a line of objdump's, which has the bytes, a tab and the text
    raw: bytes = b""  # bytes that any large body of such code has. If they are absent from one, objdump is skipped.


_QUICK_TO_DISASSEMBLE = 4 << 20  # bytes of code
_WIDE_MOVE = rb"\x62[\x01-\xf1][\x7c-\x7f\xfc-\xff][\x08\x28\x48][\x10\x11\x28\x29\x6f\x7f]"
_SIGNS = (
    _Sign("x86_64", "avx512f", r":\t62 [^\t]*\t(v.*)", _WIDE_MOVE),
    _Sign("x86_64", "avx2", r"\t(vp(?:add|sub|mul|and|or|xor|cmp|s[lr][la]|broadcast|erm[dq]).*%ymm.*)"),
    _Sign("x86_64", "fma", r"\t(vfn?m(?:add|sub).*)"),
    _Sign("x86_64", "avx", r":\tc[45] [^\t]*\t(v.*)"),
    _Sign("aarch64", "sve", r"\t(\w+\t[{ ]*z[0-9]+\..*)"),
)
# Code that asks what the CPU has may hold instructions that it never runs here.
_ASKS_BY_NAME = re.compile(r"(?i)cpu_?capability|cpuinfo_|is_avx|getauxval")
_ASKS_BY_INSTRUCTION = re.compile(r"\t(?:cpuid|xgetbv)\b")


class CannotDisassemble(Exception):
    """The library may need more than this CPU has, and objdump cannot be asked."""


def why_not_for(cpu: Cpu, library: Path) -> str:
    """Return a vector instruction that this CPU lacks, if the library has one and never asks what the CPU has."""
    signs = [sign for sign in _SIGNS if sign.machine == cpu.machine and sign.feature not in cpu.features]
    if not signs or _ASKS_BY_NAME.search(elf.dynamic_names(library)):
        return ""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        code = data[elf.section_of(library, ".text")]
    if len(code) > _QUICK_TO_DISASSEMBLE and not any(re.search(sign.raw, code) for sign in signs):
        return ""
    answer = tools.ask(["objdump", "--disassemble", "--wide", "--section=.text", str(library)])
    if answer.problem:
        raise CannotDisassemble(f"objdump {answer.problem}")
    for sign in () if _ASKS_BY_INSTRUCTION.search(answer.output) else signs:
        if instruction := re.search(sign.disassembled, answer.output):
            return f"it has `{' '.join(instruction[1].split())}`, and this CPU lacks {sign.feature}"
    return ""
