"""Reads from a compiler's predefined macros what its output would really contain."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opbuild.targets.cpu import CpuTarget

Macros = Mapping[str, str]

_MACHINES = {"__x86_64__": "x86_64", "__aarch64__": "aarch64"}
# Extensions that a compiler may use unasked. AES, RDRAND and the like appear only where the source names them.
_X86 = re.compile(r"__(AVX\w*|S?SSE3|SSE4_[12]|SSE4A|BMI2?|F16C|FMA4?|LZCNT|MOVBE|POPCNT|XSAVE|XOP|TBM|GFNI|APX_F)__")
_OTHER = {
    "__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16": "cx16",
    "__LAHF_SAHF__": "sahf",
}
_ARM = {
    "__ARM_FEATURE_SVE": "sve",
    "__ARM_FEATURE_SVE2": "sve2",
    "__ARM_FEATURE_ATOMICS": "lse",
    "__ARM_FEATURE_DOTPROD": "dotprod",
    "__ARM_FEATURE_QRDMX": "rdma",
    "__ARM_FEATURE_BF16": "bf16",
    "__ARM_FEATURE_MATMUL_INT8": "i8mm",
}
_UNANNOUNCED = frozenset({"sahf", "movbe"})  # old compilers have no macro for these
_FAST_MATH = ("__FAST_MATH__", "__ASSOCIATIVE_MATH__", "__RECIPROCAL_MATH__", "__NO_SIGNED_ZEROS__")


def parse(output: str) -> dict[str, str]:
    """The output of `-dM -E`, among whatever a wrapper prints."""
    return {m[1]: m[2].strip() for m in re.finditer(r"^#define (\w+)(?: |$)(.*)$", output, re.MULTILINE)}


def machine_of(macros: Macros) -> str:
    return next((machine for macro, machine in _MACHINES.items() if macro in macros), "")


def features_of(macros: Macros) -> frozenset[str]:
    if machine_of(macros) == "aarch64":
        fixed = {"fixed-length sve"} if macros.get("__ARM_FEATURE_SVE_BITS", "0") != "0" else set()
        return frozenset({feature for macro, feature in _ARM.items() if macro in macros} | fixed)
    if machine_of(macros) != "x86_64":
        return frozenset()
    found = {feature for macro, feature in _OTHER.items() if macro in macros}
    for macro in macros:
        if match := _X86.fullmatch(macro):
            found.add(match[1].lower().replace("apx_f", "apxf").replace("_", "."))
    return frozenset(found)


def why_not_honoured(target: CpuTarget, macros: Macros, exact_math: bool) -> str:
    """Empty if a compiler with these macros builds exactly `target`."""
    machine, features = machine_of(macros), features_of(macros)
    if machine != (target.machine if target.machine in _MACHINES.values() else ""):
        return f"builds for {machine or 'another machine'}, not {target.machine}"
    if missing := target.features - features - _UNANNOUNCED:
        return f"leaves out {_some(missing)} despite {target.flags[0]}"
    if extra := features - target.features:
        return f"forces {_some(extra)}, beyond {target.name}"
    if exact_math and (any(m in macros for m in _FAST_MATH) or macros.get("__FINITE_MATH_ONLY__", "0") != "0"):
        return "forces fast-math, which changes results"
    return ""


def _some(features: frozenset[str]) -> str:
    names = sorted(features)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
