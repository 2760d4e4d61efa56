"""Finds, inside this process, the CPU features that this process may use.

/proc/cpuinfo will not do: it describes the host under an emulator, and ignores the OS's register state.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from opbuild import host
from opbuild.errors import logger

# void f(uint32_t leaf, uint32_t out[4]), twice. Bytes, because no compiler may be present.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8 31c9 0fa2"  # mov eax, edi; xor ecx, ecx; cpuid
    "8906 895e04 894e08 89560c"  # store eax, ebx, ecx, edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("89f9 0f01d0 8906 c3")  # mov ecx, edi; xgetbv; store eax; ret

_EBX, _ECX = 1, 2
_BITS = {
    (1, _ECX): {
        **{"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23},
        **{"xsave": 27, "avx": 28, "f16c": 29},  # bit 27 is OSXSAVE: present, and enabled by the OS
    },
    (7, _EBX): {
        **{"bmi": 3, "avx2": 5, "bmi2": 8},
        **{"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    },
    (0x80000001, _ECX): {"sahf": 0, "lzcnt": 5},
}
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6
_KERNEL_NAMES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "lahf_lm": "sahf",
    "abm": "lzcnt",
    "bmi1": "bmi",
}


class Cpu(NamedTuple):
    """What this process may run: the kind of machine, its usable features, and the C library."""

    machine: str
    features: frozenset[str]
    glibc: tuple[int, ...]  # empty for another C library
    probed_by: str = ""


def decode_x86(cpuid: Callable[[int], tuple[int, ...]], saved_state: Callable[[], int]) -> frozenset[str]:
    features = set()
    for (leaf, register), bits in _BITS.items():
        if cpuid(leaf & 0x80000000)[0] >= leaf:
            value = cpuid(leaf)[register]
            features |= {name for name, bit in bits.items() if value >> bit & 1}
    # Wide registers are usable only if the OS saves them. Without OSXSAVE, even asking is illegal.
    state = saved_state() if "xsave" in features else 0
    if state & _ZMM_STATE != _ZMM_STATE:
        features = {name for name in features if not name.startswith("avx512")}
    if state & _YMM_STATE != _YMM_STATE:
        features -= {"avx", "avx2", "fma", "f16c"}
    return frozenset(features)


def _ask_x86() -> frozenset[str]:
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        page.write(_CPUID + _XGETBV)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "executable memory is not allowed")

        def call(offset: int, leaf: int) -> tuple[int, ...]:
            out = (ctypes.c_uint32 * 4)()
            ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p)(address + offset)(leaf, out)
            return tuple(out)

        return decode_x86(functools.partial(call, 0), lambda: call(len(_CPUID), 0)[0])


def _ask_arm() -> frozenset[str]:
    at_hwcap, sve_bit = 16, 22
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return frozenset({"sve"} if getauxval(at_hwcap) >> sve_bit & 1 else ())


def _ask_py_cpuinfo() -> frozenset[str]:
    import cpuinfo

    flags = {_KERNEL_NAMES.get(flag, flag) for flag in cpuinfo.get_cpu_info().get("flags", ())}
    # It cannot see the OS's register state, and AVX-512 is what hypervisors and emulators most often withhold.
    return frozenset(flag for flag in flags if not flag.startswith("avx512"))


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
            return Cpu(machine, ask(), _glibc(), name)
        except Exception as error:
            logger.warning("opbuild: the %s probe failed (%s), so a lower CPU target may be used", name, error)
    return Cpu(machine, frozenset(), _glibc(), "nothing")
