"""Makes a setuptools Extension from a plan. The extension checks the CPU's features when it is imported."""

from __future__ import annotations

import os
from typing import Any

from opbuild.base.system import scratch, tools
from opbuild.base.targets import cpu, features
from opbuild.jit.building.plan import Plan
from opbuild.optim.kernels.definitions import CSRC


def _rows_of_the_guard(needed: frozenset[str]) -> list[str]:
    """Return a C initialiser per feature, newest first, that tells cpu_guard.cpp which CPUID or hwcap bit to test."""
    if os.uname().machine != "x86_64":
        return [f'{{"{name}", {key}, {bit}}}' for name, key, bit in reversed(features.ARM.values()) if name in needed]
    rows = []
    for (leaf, subleaf, register), bits in features.X86.items():
        for name in sorted(needed.intersection(bits)):
            states = [state for state, starts in features.X86_STATE.items() if name.startswith(starts)]
            rows.append(f'{{"{name}", {leaf}, {bits[name]}, {subleaf}, {register}, {max(states, default=0)}}}')
    return sorted(rows, key=lambda row: "avx" not in row)


def _guard(plan: Plan, init_function: str) -> list[str]:
    """Compile the CPU check and return a list with its object file. Return [] if the plan needs no CPU feature."""
    if not (rows := _rows_of_the_guard(plan.trial.features)):
        return []
    output = scratch.lasting_name().with_suffix(".o")
    macros = [f"-DOPBUILD_INIT={init_function}", f"-DOPBUILD_NEEDS={','.join(rows)}"]
    baseline = [*cpu.generic(plan.target.machine).flags, *(["-mno-sse3"] if plan.target.machine == "x86_64" else [])]
    command = [*plan.toolchain.cxx, *baseline, "-fPIC", *macros, "-c", str(CSRC / "cpu_guard.cpp"), "-o", str(output)]
    if problem := tools.ask(command).problem:
        raise problem.error(f"cannot build the check of the CPU for {plan.op}")
    return [str(output)]


def for_setuptools(plan: Plan, import_name: str) -> Any:
    from torch.utils import cpp_extension

    make: Any = cpp_extension.CUDAExtension if plan.toolchain.cuda else cpp_extension.CppExtension
    guard = _guard(plan, init_function := f"PyInit_{import_name.rpartition('.')[2]}")
    return make(
        name=import_name,
        sources=[os.path.relpath(source) for source in plan.sources],  # setuptools refuses absolute paths
        include_dirs=list(map(str, plan.inputs.include_paths)),
        define_macros=[(init_function, "opbuild_guarded_init")] if guard else [],
        extra_objects=guard,
        extra_compile_args={"cxx": list(plan.cxx_flags), "nvcc": list(plan.nvcc_flags)},
        extra_link_args=list(plan.link_flags),
    )
