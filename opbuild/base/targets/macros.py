"""Reads from a compiler's predefined macros which CPU features and maths options its output would really use."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opbuild.base.targets import features as known
from opbuild.base.targets.cpu import SIMD_MACROS, CpuTarget

Macros = Mapping[str, str]

_MACHINES = {"__x86_64__": "x86_64", "__aarch64__": "aarch64"}
_X86 = {f"__{re.sub(r'[.-]', '_', name).upper()}__": name for name in known.OF_X86} | {
    **{"__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16": "cx16", "__LAHF_SAHF__": "sahf", "__APX_F__": "apxf"},
    **{"__3dNOW__": "3dnow", "__AMXTILE__": "amx-tile", "__AMXINT8__": "amx-int8", "__AMXBF16__": "amx-bf16"},
}
# Macros of features that are too new for features.py. The other __ARM_FEATURE_ macros say nothing about the hardware.
_NEWER = re.compile(r"__((?:AVX|AMX|APX)\w+)__|__ARM_FEATURE_((?:SVE2|SME|FP8|SSVE|MOPS|CSSC|LS64|LUT|FAMINMAX)\w*)")
# Features that a compiler may use for ordinary code. Others, such as AES, appear only where the source asks for them.
_USED_UNASKED = re.compile(
    r"avx.*|s?sse.*|bmi2?|f16c|fma4?|lzcnt|movbe|popcnt|xsave|xop|tbm|gfni|apxf|cx16|sahf"
    r"|sve2?|lse|dotprod|rdma|bf16|i8mm|rcpc|mops|cssc|fixed-length.*"
)
_UNANNOUNCED = frozenset({"sahf", "movbe"})  # old compilers define no macro for these features
_FAST_MATH = ("__FAST_MATH__", "__ASSOCIATIVE_MATH__", "__RECIPROCAL_MATH__", "__NO_SIGNED_ZEROS__")


def parse(output: str) -> dict[str, str]:
    """Return the macros in the output of `-dM -E`, and skip any other lines that a wrapper prints."""
    return {m[1]: m[2].strip() for m in re.finditer(r"^#define (\w+)(?: |$)(.*)$", output, re.MULTILINE)}


def machine_of(macros: Macros) -> str:
    return next((machine for macro, machine in _MACHINES.items() if macro in macros), "")


def features_of(macros: Macros) -> frozenset[str]:
    """Return every CPU feature that code from a compiler with these macros may need."""
    table = {f"__ARM_FEATURE_{macro}": row[0] for macro, row in known.ARM.items()}
    table = {"x86_64": _X86, "aarch64": table}.get(machine_of(macros), {})
    found = set()
    for macro in macros:
        if macro in table:
            found.add(table[macro])
        elif (newer := _NEWER.fullmatch(macro)) and macro not in SIMD_MACROS:
            found.add((newer[1] or newer[2]).lower())
    if (bits := macros.get("__ARM_FEATURE_SVE_BITS", "0")) != "0":
        found.add(known.fixed_length_sve(bits))
    return frozenset(found)


def why_not_honoured(target: CpuTarget, macros: Macros, *, exact_math: bool, may_exceed: bool = False) -> str:
    """Return why a compiler with these macros does not build `target`, or "". `may_exceed` allows extra features."""
    machine, features = machine_of(macros), features_of(macros)
    if machine != (target.machine if target.machine in _MACHINES.values() else ""):
        return f"builds for {machine or 'another machine'}, not {target.machine}"
    if missing := target.features - features - _UNANNOUNCED:
        return f"leaves out {_first_few(missing)} despite {target.flags[0]}"
    extra = frozenset(filter(_USED_UNASKED.fullmatch, features - target.features))
    if extra and not may_exceed:
        return f"forces {_first_few(extra)}, beyond {target.name}"
    if exact_math and (any(m in macros for m in _FAST_MATH) or macros.get("__FINITE_MATH_ONLY__", "0") != "0"):
        return "forces fast-math, which changes results"
    return ""


def _first_few(features: frozenset[str]) -> str:
    names = sorted(features)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
