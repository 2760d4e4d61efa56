"""Defines the CPU targets: a table of portable levels, and the target that an op's own flags ask for."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from opbuild.errors import OpBuildError, shorten


class CpuTarget(NamedTuple):
    """One kind of CPU that an op can be built for."""

    name: str
    machine: str
    # Spelt as compilers spell them: -m<feature> turns a feature on, and the macro __<FEATURE>__ shows that it is on.
    features: frozenset[str]
    flags: tuple[str, ...]
    simd_macro: str
    # Fallback flags for compilers that know the instructions but not the level's name: gcc before 11, clang before 12.
    spelled_out: tuple[str, ...] = ()
    # Source code that is compiled once, to detect a missing header or an assembler that is older than the compiler.
    trial: str = "int f() { return 0; }"
    # True for a target made from the op's own flags, not taken from TABLE. Only the compiler knows its features.
    is_as_asked: bool = False
    nvcc_flags: tuple[str, ...] = ()  # the op's own CPU flags for nvcc's host compiler, if `is_as_asked`

    @property
    def is_native(self) -> bool:
        """Return whether the flags depend on the CPU that compiles, as -march=native does."""
        flags = (*self.flags, *self.nvcc_flags)
        return any(flag.lower().endswith(("=native", "-xhost")) or "=native+" in flag for flag in flags)


def _x86(name: str, features: tuple[str, ...], macro: str, instruction: str) -> CpuTarget:
    spelled_out = ("-march=x86-64", *(f"-m{feature}" for feature in features))
    trial = f'void f() {{ __asm__("{instruction}"); }}'
    return CpuTarget(name, "x86_64", frozenset(features), (f"-march={name}",), macro, spelled_out, trial)


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Best first. The last row for each machine is its baseline, which needs no optional feature.
TABLE = (
    _x86("x86-64-v4", _V4, "__AVX512__", "vpermw %zmm0, %zmm0, %zmm0"),
    _x86("x86-64-v3", _V3, "__AVX256__", "vpermd %ymm0, %ymm0, %ymm0"),
    _x86("x86-64", (), "__SCALAR__", "nop"),
    CpuTarget(
        "armv8-a+sve",
        "aarch64",
        frozenset({"sve"}),
        ("-march=armv8-a+sve",),
        "__SVE__",
        trial="#include <arm_sve.h>\nlong f() { return svcntw(); }",
    ),
    CpuTarget("armv8-a", "aarch64", frozenset(), ("-march=armv8-a",), "__NEON__"),
)
NAMES = (*(target.name for target in TABLE), "generic")
SIMD_MACROS = frozenset({*(target.simd_macro for target in TABLE), "__RVV__"})

_ALIASES = {
    "avx512": "x86-64-v4",
    "avx-512": "x86-64-v4",
    "avx512f": "x86-64-v4",
    "v4": "x86-64-v4",
    "avx2": "x86-64-v3",
    "avx256": "x86-64-v3",
    "v3": "x86-64-v3",
    "sse2": "x86-64",
    "x86-64-v1": "x86-64",
    "amd64": "x86-64",
    "sve": "armv8-a+sve",
    "neon": "armv8-a",
    "aarch64": "armv8-a",
    "arm64": "armv8-a",
    "scalar": "generic",
}


def generic(machine: str) -> CpuTarget:
    """Return the target for scalar code. It uses the baseline's flags, because a compiler's default may be higher."""
    rows = [target for target in TABLE if target.machine == machine]
    base = rows[-1] if rows else CpuTarget("", machine, frozenset(), (), "")
    return base._replace(name="generic", simd_macro="__SCALAR__")


def levels_for(machine: str) -> tuple[CpuTarget, ...]:
    return tuple(target for target in TABLE if target.machine == machine) or (generic(machine),)


def as_asked(machine: str, flags: tuple[str, ...], nvcc_flags: tuple[str, ...], features: tuple[str, ...]) -> CpuTarget:
    """Return the target for an op's own flags: -march and similar `flags`, and the `features` that -m flags enable.

    The target's name becomes a folder in a store, so different `flags` or `nvcc_flags` give different names.
    """
    every = (*nvcc_flags, *flags)
    named = [flag.partition("=")[2] for flag in every if flag.startswith(("-march=", "-mcpu="))]
    name = re.sub(r"[^\w.+-]", "_", named[-1])[:60] if named else levels_for(machine)[-1].name
    if every and (flags, nvcc_flags) != ((f"-march={name}",), ()):
        name += f"-{zlib.crc32(repr((flags, nvcc_flags)).encode()):08x}"
    name += "".join(f"+{feature}" for feature in features[:4])
    return CpuTarget(name, machine, frozenset(), flags, "", is_as_asked=True, nvcc_flags=nvcc_flags)


def parse(text: str, machine: str, source: str) -> CpuTarget:
    name = text.strip().lower().replace("_", "-")
    name = _ALIASES.get(name, name)
    if name == "generic":
        return generic(machine)
    for target in TABLE:
        if target.name == name:
            return target
    raise OpBuildError(
        f"{source} names an unknown CPU target",
        needed=f"one of {', '.join(NAMES)} (or avx512, avx2, sse2, sve, neon)",
        found=shorten(repr(text), 80),
        fix=f"correct {source}, or leave it out to get the best target",
    )


def why_not_runnable(machine: str, features: frozenset[str], on_machine: str, on_features: frozenset[str]) -> str:
    """Return why code for `machine` and `features` cannot run on a CPU with `on_machine` and `on_features`, or ""."""
    if machine != on_machine:
        return f"it is for {machine}, and this machine is {on_machine}"
    missing = features - on_features
    return f"this CPU or its OS lacks {', '.join(sorted(missing))}" if missing else ""
