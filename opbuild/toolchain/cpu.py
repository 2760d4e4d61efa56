"""Finds the CPU features that this process may use, by asking the CPU from inside the process.

/proc/cpuinfo is not reliable: under an emulator it describes the host, and it ignores which registers the OS saves.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import host
from opbuild.base.targets import cpu as cpu_targets
from opbuild.base.targets import features as known
from opbuild.errors import logger

# Machine code for two functions of type void f(uint32_t leaf, uint32_t out[4], uint32_t subleaf). They are given as
# bytes because the machine may have no compiler.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8 89d1 0fa2"  # mov eax, edi; mov ecx, edx; cpuid
    "8906 895e04 894e08 89560c"  # store eax, ebx, ecx, edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("89f9 0f01d0 8906 c3")  # mov ecx, edi; xgetbv; store eax; ret

_KERNEL_NAMES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "lahf_lm": "sahf",
    "abm": "lzcnt",
    "bmi1": "bmi",
    "pclmulqdq": "pclmul",
    "rdrand": "rdrnd",
    "sha_ni": "sha",
}


class Cpu(NamedTuple):
    """A description of the code that this process can run: the machine type, the CPU features and the glibc version."""

    machine: str
    features: frozenset[str]
    glibc: tuple[int, ...]  # empty for another C library
    probed_by: str = ""
    model: str = ""  # a digest that is equal on two CPUs only if -march=native means the same on both

    def why_not_runnable(self, machine: str, features: frozenset[str], built_on: object) -> str:
        """Return why this CPU cannot run code that needs these features, or "".

        Features that opbuild cannot probe count as present if the code was built on this CPU model.
        """
        if self.model and built_on == self.model:
            features &= known.KNOWN
        return cpu_targets.why_not_runnable(machine, features, self.machine, self.features)


_Answer = tuple[frozenset[str], object]  # the features, and other data that identifies the CPU model


def decode_x86(cpuid: Callable[[int, int], tuple[int, ...]], saved_state: Callable[[], int]) -> frozenset[str]:
    features = set()
    for (leaf, subleaf, register), bits in known.X86.items():
        has_subleaf = leaf != 7 or cpuid(7, 0)[0] >= subleaf
        if cpuid(leaf & 0x80000000, 0)[0] >= leaf and has_subleaf:
            value = cpuid(leaf, subleaf)[register]
            features |= {name for name, bit in bits.items() if value >> bit & 1}
    # Wide registers are usable only if the OS saves them. Without OSXSAVE, the xgetbv instruction itself is illegal.
    state = saved_state() if "xsave" in features else 0
    for bits_needed, starts in known.X86_STATE.items():
        if state & bits_needed != bits_needed:
            features = {name for name in features if not name.startswith(starts)}
    return frozenset(features)


def _ask_x86() -> _Answer:
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        page.write(_CPUID + _XGETBV)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "executable memory is not allowed")
        function = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint32)

        def call(offset: int, leaf: int, subleaf: int) -> tuple[int, ...]:
            out = (ctypes.c_uint32 * 4)()
            function(address + offset)(leaf, out, subleaf)
            return tuple(out)

        cpuid = functools.cache(functools.partial(call, 0))
        vendor, family_and_model = cpuid(0, 0), cpuid(1, 0)[0]
        return decode_x86(cpuid, lambda: call(len(_CPUID), 0, 0)[0]), (vendor, family_and_model)


def _ask_arm() -> _Answer:
    libc = ctypes.CDLL(None)
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", libc))
    words = {key: getauxval(key) for key in (known.HWCAP, known.HWCAP2)}
    features = {name for name, key, bit in known.ARM.values() if words[key] >> bit & 1}
    if "sve" in features:
        pr_sve_get_vl = 51
        features.add(known.fixed_length_sve(8 * (libc.prctl(pr_sve_get_vl, 0, 0, 0, 0) & 0xFFFF)))
    part = Path("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1")
    return frozenset(features), (words, os.access(part, os.R_OK) and part.read_text())


def _ask_py_cpuinfo() -> _Answer:
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    flags = {_KERNEL_NAMES.get(flag, flag) for flag in info.get("flags", ())}
    # Leave out AVX-512: hypervisors and emulators often disable its registers, which py-cpuinfo cannot see.
    return frozenset(flag for flag in flags if not flag.startswith("avx512")), info.get("brand_raw")


def _glibc() -> tuple[int, ...]:
    try:
        return tuple(map(int, (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")[:2]))
    except (OSError, ValueError, IndexError):
        return ()


@functools.cache
def probe() -> Cpu:
    host.require_supported()
    machine = os.uname().machine
    direct = {"x86_64": ("cpuid", _ask_x86), "aarch64": ("hwcap", _ask_arm)}
    ways = [direct[machine], ("py-cpuinfo", _ask_py_cpuinfo)] if machine in direct else []
    for name, ask in ways:
        try:
            features, model = ask()
            return Cpu(machine, features, _glibc(), name, f"{zlib.crc32(repr((sorted(features), model)).encode()):08x}")
        except Exception as error:
            logger.warning("opbuild: the %s probe failed (%s), so a lower CPU target may be used", name, error)
    return Cpu(machine, frozenset(), _glibc(), "nothing")
