"""Lets DeepSpeed be imported on a GPU node that has no CUDA toolkit.

Up to 0.19.4, importing it asks every builder whether it is compatible, and several of them then run nvcc for its
version. This must act before DeepSpeed is imported, which is why it lies outside `opbuild.deepspeed`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import subprocess
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from opbuild.probe import torch_build

BUILDER_PACKAGES = ("deepspeed.ops.op_builder", "op_builder")  # a source checkout can hold both, with separate classes


def tolerate_no_toolkit(builder_module: Any) -> None:
    """Where torch finds no nvcc, DeepSpeed is told torch's CUDA version. A build still says what it lacks."""
    ask_nvcc = builder_module.installed_cuda_version
    if hasattr(ask_nvcc, "tolerates_no_toolkit"):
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


class _BuilderFinder:
    """An import finder that acts on DeepSpeed's builder module before other modules copy its names."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        if name not in (f"{package}.builder" for package in BUILDER_PACKAGES):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if hasattr(module, "installed_cuda_version"):
                    tolerate_no_toolkit(module)

            spec.loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def without_needing_a_toolkit() -> Iterator[None]:
    """Import DeepSpeed inside this."""
    sys.meta_path.insert(0, finder := _BuilderFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
