"""Finds DeepSpeed's op builders, and turns a builder into a request for opbuild's loader.

DeepSpeed's own ops get a portable level in place of -march=native, as they use nothing beyond it. Anybody else's
subclass of its builders keeps `native`. The gds op needs cuFile in the toolkit that torch finds.
"""

from __future__ import annotations

import copy
import importlib
import os
import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Terms
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.frontends import builder_specs
from opbuild.frontends.deepspeed_import import BUILDER_PACKAGES
from opbuild.jit.spec import OpRequest
from opbuild.toolchain.flags import flag_paths, flag_words

_PACKAGE = "deepspeed.ops.op_builder"
# Up to DeepSpeed 0.19, these ops derive from TorchCPUOpBuilder as the CPU optimizers do, but their sources call CUDA.
_USE_CUDA_FROM_THE_HOST = ("dc", "gds")
_CUDA_LIBRARIES = ("-lcuda", "-lcudart", "-lcublas", "-lcurand")
_LISTS = ("include_paths", "cxx_args", "extra_ldflags")
_NO_TOOLKIT = "/opbuild-supplies-the-toolkit"


def accelerator() -> str:
    return str(importlib.import_module("deepspeed.accelerator").get_accelerator()._name)


def by_name(for_accelerator: str | None = None) -> dict[str, Any]:
    """Return the builders by op name, preferring the accelerator's. Omit fused_adam; list cpu_adam as "zenflow"."""
    found: dict[str, Any] = {}
    packages = [importlib.import_module(name) for name in (_PACKAGE, f"{_PACKAGE}.cpu")]
    for package in packages if (for_accelerator or accelerator()) == "cuda" else packages[::-1]:
        for listed in pkgutil.iter_modules(package.__path__):
            if listed.ispkg or listed.name in ("all_ops", "no_impl"):
                continue
            module = importlib.import_module(f"{package.__name__}.{listed.name}")
            for kind in vars(module).values():
                is_defined_here = isinstance(kind, type) and kind.__module__ == module.__name__
                if is_defined_here and getattr(kind, "NAME", None):
                    found.setdefault(kind.NAME, kind)
    found["zenflow"] = found.pop("cpu_adam")
    del found["fused_adam"]
    return found


def _without_toolkit(method: Callable[[], list[str]], libraries: tuple[str, ...]) -> Callable[[], list[str]]:
    """Wrap a builder's method, to drop from its list `libraries` and the folders under torch's CUDA_HOME."""

    def ask() -> list[str]:
        with mock.patch("torch.utils.cpp_extension.CUDA_HOME", _NO_TOOLKIT):
            return [item for item in method() if item and _NO_TOOLKIT not in item and item not in libraries]

    return ask


def _folders_in(variable: str, *options: str) -> tuple[str, ...]:
    folders = flag_words.values_of(variable, settings.words(variable), options)
    return tuple(folder for folder in map(flag_paths.absolute, folders) if not flag_paths.is_system_folder(folder))


def _with_site_folders(inputs: BuildInputs) -> BuildInputs:
    """Add the folders in CFLAGS and LDFLAGS, where DeepSpeed advises users to name a libaio of their own."""
    return inputs._replace(
        site_include_dirs=(*inputs.site_include_dirs, *_folders_in("CFLAGS", "-I", "-isystem")),
        site_library_dirs=(*inputs.site_library_dirs, *_folders_in("LDFLAGS", "-L")),
    )


def is_deepspeeds_own(builder: Any) -> bool:
    return type(builder).__module__.startswith(tuple(f"{package}." for package in BUILDER_PACKAGES))


def request_for(stock: Any) -> OpRequest:
    """Return a request for what the builder would build on a GPU node, with opbuild's toolkit in place of torch's.

    Up to DeepSpeed 0.19, the CPU optimizers and async_io link to CUDA libraries that they never call. The request
    leaves those libraries out, so that these ops need no toolkit.
    """
    builder = copy.copy(stock)
    kinds = {kind.__name__ for kind in type(builder).__mro__}
    is_hybrid = "TorchCPUOpBuilder" in kinds
    cuda = builder.name in _USE_CUDA_FROM_THE_HOST if is_hybrid else "CUDAOpBuilder" in kinds
    builder.build_for_cpu = False  # with True, the builders would drop -O3 and -laio along with CUDA
    if is_hybrid:
        flag = "-D__ENABLE_CUDA__" if cuda else "-D__DISABLE_CUDA__"
        builder.get_cuda_compile_flag = builder.is_cuda_enable = lambda: flag
    guess = importlib.import_module("torch.utils.cpp_extension").CUDA_HOME
    if is_hybrid or (cuda and not (guess and os.path.isdir(guess))):
        for method in _LISTS:
            setattr(builder, method, _without_toolkit(getattr(builder, method), () if cuda else _CUDA_LIBRARIES))
    command_name = "zenflow" if builder.name == "cpu_adam" else str(builder.name)
    with builder_specs.errors_reported_as_from(builder):
        terms = Terms.for_command(command_name) if is_deepspeeds_own(builder) else builder_specs.terms_for(builder)
        is_recent = hasattr(builder, "extra_compile_args")
        spec = builder_specs.spec_of(builder, terms, cuda=cuda, bf16_before_ampere=is_recent)
    levels = {name: _with_site_folders(inputs) for name, inputs in spec.levels.items()}
    spec = spec._replace(inputs=_with_site_folders(spec.inputs), levels=levels)
    if is_deepspeeds_own(builder):
        # A recording holds only the op's name and accelerator, so it stays valid after an upgrade of DeepSpeed.
        built_for = "cpu" if ".cpu." in type(builder).__module__ else "cuda"
        recorded_as = {"name": command_name, "kind": "deepspeed", "accelerator": built_for}
        spec = spec._replace(kind="deepspeed", recorded_as=recorded_as)
    return builder_specs.request_for(builder, spec)
