"""Reads a library's machine code to find which GPUs it targets, and whether it uses instructions this CPU lacks."""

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

# Fat binaries are parsed here because CUDA's pip packages have no cuobjdump. Tests compare the results with it.
_FAT_BINARY = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # magic number, version and header size; the total size follows
# The header of one image: kind, header size, code size, PTX minor and major version, architecture and flags.
_IMAGE = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _CUBIN = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


def _images_in(library: Path) -> Iterator[tuple[CudaArch, Version]]:
    """Yield the architecture and the version field of each GPU image. For PTX, that field is the PTX ISA version."""
    if not elf.dynamic_names(library):  # not a real library; for example, a linker script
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
    """Return the version of CUDA that a driver must support to compile the library's PTX, or None with no PTX."""
    major, minor = max((version for arch, version in _images_in(library) if arch.ptx), default=(0, 0))
    is_one_behind = major == 8 and minor > 5  # CUDA 12.6 kept PTX 8.5, so later 8.x versions lag by one
    return (major + 4, minor + is_one_behind) if major else None


class _Signature(NamedTuple):
    """The patterns that identify the instructions of one CPU feature."""

    machine: str
    feature: str
    disassembled: str  # matches a line of objdump's output: the bytes, a tab and the instruction
    raw: bytes = b""  # bytes found in any large code that uses the feature; if they are absent, objdump is skipped


_QUICK_TO_DISASSEMBLE = 4 << 20  # bytes of code
_WIDE_MOVE = rb"\x62[\x01-\xf1][\x7c-\x7f\xfc-\xff][\x08\x28\x48][\x10\x11\x28\x29\x6f\x7f]"
_SIGNATURES = (
    _Signature("x86_64", "avx512f", r":\t62 [^\t]*\t(v.*)", _WIDE_MOVE),
    _Signature("x86_64", "avx2", r"\t(vp(?:add|sub|mul|and|or|xor|cmp|s[lr][la]|broadcast|erm[dq]).*%ymm.*)"),
    _Signature("x86_64", "fma", r"\t(vfn?m(?:add|sub).*)"),
    _Signature("x86_64", "avx", r":\tc[45] [^\t]*\t(v.*)"),
    _Signature("aarch64", "sve", r"\t(\w+\t[{ ]*z[0-9]+\..*)"),
)
# A library that detects CPU features at run time may contain instructions that it never executes on this CPU.
_DETECTION_SYMBOLS = re.compile(r"(?i)cpu_?capability|cpuinfo_|is_avx|getauxval")
_DETECTION_INSTRUCTIONS = re.compile(r"\t(?:cpuid|xgetbv)\b")


class CannotDisassemble(Exception):
    """A failure of objdump, which leaves it unknown whether the library runs on this CPU."""


def why_cpu_cannot_run(cpu: Cpu, library: Path) -> str:
    """Name a vector instruction in the library that the CPU lacks. Return "" if the library detects CPU features."""
    signatures = [each for each in _SIGNATURES if each.machine == cpu.machine and each.feature not in cpu.features]
    if not signatures or _DETECTION_SYMBOLS.search(elf.dynamic_names(library)):
        return ""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        code = data[elf.section_of(library, ".text")]
    if len(code) > _QUICK_TO_DISASSEMBLE and not any(re.search(each.raw, code) for each in signatures):
        return ""
    answer = tools.ask(["objdump", "--disassemble", "--wide", "--section=.text", str(library)])
    if answer.problem:
        raise CannotDisassemble(f"objdump {answer.problem}")
    for each in () if _DETECTION_INSTRUCTIONS.search(answer.output) else signatures:
        if instruction := re.search(each.disassembled, answer.output):
            return f"it has `{' '.join(instruction[1].split())}`, and this CPU lacks {each.feature}"
    return ""
