"""Lets DeepSpeed be imported on a GPU node that has no CUDA toolkit.

Up to DeepSpeed 0.19.4, the import calls every builder's `is_compatible`, and several builders then run `nvcc` for its
version. The patch must be in place before that import, so this module lies outside `opbuild.deepspeed`.
"""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opbuild.packages.integrations.site.opbuild_import_hook import ImportHook
from opbuild.toolchain import torch_build

BUILDER_PACKAGES = ("deepspeed.ops.op_builder", "op_builder")  # a source checkout can hold both, with separate classes


def tolerate_no_toolkit(builder_module: Any) -> None:
    """Patch DeepSpeed's `installed_cuda_version` to fall back to torch's CUDA version when nvcc cannot be run."""
    ask_nvcc = getattr(builder_module, "installed_cuda_version", None)  # absent from another project's op_builder
    if not ask_nvcc or hasattr(ask_nvcc, "tolerates_no_toolkit"):
        return

    @functools.wraps(ask_nvcc)
    def installed_cuda_version(*arguments: Any, **named: Any) -> Any:
        try:
            return ask_nvcc(*arguments, **named)
        except (builder_module.MissingCUDAException, OSError, ValueError, subprocess.SubprocessError):
            if version := torch_build.probe().cuda:
                return version
            raise

    vars(installed_cuda_version)["tolerates_no_toolkit"] = True
    builder_module.installed_cuda_version = installed_cuda_version


@contextlib.contextmanager
def without_needing_a_toolkit() -> Iterator[None]:
    """Within this block, patch DeepSpeed's builder module as it is imported, before other modules import from it."""

    def after_import(module: Any, execute: Callable[[Any], None]) -> None:
        execute(module)
        tolerate_no_toolkit(module)

    finder = ImportHook({f"{package}.builder": after_import for package in BUILDER_PACKAGES})
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
