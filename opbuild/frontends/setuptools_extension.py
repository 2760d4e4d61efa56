"""Gives setuptools an Extension with a plan's flags."""

from __future__ import annotations

import os
from typing import Any

from opbuild.library.plan import Plan


def for_setuptools(plan: Plan, import_name: str) -> Any:
    from torch.utils import cpp_extension

    make: Any = cpp_extension.CUDAExtension if plan.cuda else cpp_extension.CppExtension
    return make(
        name=import_name,
        sources=[os.path.relpath(source) for source in plan.sources],  # setuptools refuses absolute ones
        include_dirs=list(map(str, plan.inputs.include_paths)),
        extra_compile_args={"cxx": list(plan.cxx_flags), "nvcc": list(plan.nvcc_flags)},
        extra_link_args=list(plan.link_flags),
    )
