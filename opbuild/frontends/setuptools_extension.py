"""Gives setuptools an Extension with a plan's flags, which refuses to run on a CPU that lacks the plan's features."""

from __future__ import annotations

import os
from typing import Any

from opbuild.base.system import scratch, tools
from opbuild.base.targets import cpu, features
from opbuild.jit.building.plan import Plan
from opbuild.optim.kernels.definitions import CSRC


def _rows_of_the_guard(needed: frozenset[str]) -> list[str]:
    """Return where the hardware reports each feature, as cpu_guard.cpp wants it. The newest come first."""
    rows = [f'{{"{name}", {key}, {bit}}}' for name, key, bit in features.ARM.values() if name in needed]
    if os.uname().machine != "x86_64":
        return rows[::-1]
    rows = []
    for (leaf, subleaf, register), bits in features.X86.items():
        for name in sorted(needed.intersection(bits)):
            states = [state for state, starts in features.X86_STATE.items() if name.startswith(starts)]
            rows.append(f'{{"{name}", {leaf}, {bits[name]}, {subleaf}, {register}, {max(states, default=0)}}}')
    return sorted(rows, key=lambda row: "avx" not in row)


def _guard(plan: Plan, init_function: str) -> list[str]:
    """Return the object that checks the CPU, if the plan needs more than the baseline."""
    if not (rows := _rows_of_the_guard(plan.trial.features)):
        return []
    output = scratch.lasting_name().with_suffix(".o")
    macros = [f"-DOPBUILD_INIT={init_function}", f"-DOPBUILD_NEEDS={','.join(rows)}"]
    baseline = [*cpu.generic(plan.target.machine).flags, *(["-mno-sse3"] if plan.target.machine == "x86_64" else [])]
    answer = tools.ask(
        [*plan.toolchain.cxx, *baseline, "-fPIC", *macros, "-c", str(CSRC / "cpu_guard.cpp"), "-o", str(output)]
    )
    if answer.problem:
        raise answer.problem.error(f"cannot build the check of the CPU for {plan.op}")
    return [str(output)]


def for_setuptools(plan: Plan, import_name: str) -> Any:
    from torch.utils import cpp_extension

    make: Any = cpp_extension.CUDAExtension if plan.toolchain.cuda else cpp_extension.CppExtension
    guard = _guard(plan, init_function := f"PyInit_{import_name.rpartition('.')[2]}")
    return make(
        name=import_name,
        sources=[os.path.relpath(source) for source in plan.sources],  # setuptools refuses absolute ones
        include_dirs=list(map(str, plan.inputs.include_paths)),
        define_macros=[(init_function, "opbuild_guarded_init")] if guard else [],
        extra_objects=guard,
        extra_compile_args={"cxx": list(plan.cxx_flags), "nvcc": list(plan.nvcc_flags)},
        extra_link_args=list(plan.link_flags),
    )
