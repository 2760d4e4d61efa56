"""Points DeepSpeed's builder classes at our kernels, planner and store."""

from __future__ import annotations

import copy
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from packaging.version import InvalidVersion, Version

from opbuild.builders import recipe
from opbuild.builders.adam import FusedAdamBuilder
from opbuild.builders.adam_modules import CpuAdamModule, FusedAdamModule
from opbuild.errors import OpBuildError
from opbuild.probe import torch_build
from opbuild.spec import Recipe

OLDEST, NEWEST = (0, 16), (0, 20)
_PACKAGES = ("deepspeed.ops.op_builder", "op_builder")  # a source checkout can hold both, with separate classes
_FIX = "leave out `import opbuild.deepspeed` and `opbuild run` to use DeepSpeed's own builder"


def refuse_unsupported(version: str, accelerator: str, rocm: bool) -> None:
    try:
        tested = OLDEST <= Version(version).release[:2] <= NEWEST
    except InvalidVersion:
        tested = False
    if not tested:
        needed = "DeepSpeed {}.{} to {}.{}, whose native interface is known".format(*OLDEST, *NEWEST)
        raise OpBuildError("cannot hook DeepSpeed", needed, f"DeepSpeed {version}", f"install one of those, or {_FIX}")
    if accelerator not in ("cpu", "cuda") or rocm:
        found = "ROCm" if rocm else f"the {accelerator} accelerator"
        raise OpBuildError("cannot hook DeepSpeed", "its cpu or NVIDIA cuda accelerator", found, _FIX)


def _accelerator() -> Any:
    return importlib.import_module("deepspeed.accelerator").get_accelerator()


def recipe_of(builder: Any) -> Recipe:
    builder = copy.copy(builder)
    kinds = {kind.__name__ for kind in type(builder).__mro__}
    # Older releases derive the CPU optimizers from the CUDA builder, and link them to libraries that they never call.
    host_only = "TorchCPUOpBuilder" in kinds and builder.name != "gds"
    cuda = "CUDAOpBuilder" in kinds and not host_only
    builder.build_for_cpu = not cuda
    if host_only:
        builder.get_cuda_compile_flag = builder.is_cuda_enable = lambda: "-D__DISABLE_CUDA__"
    importlib.import_module("torch.utils.cpp_extension")  # some builders use it without importing it
    with recipe.blamed_on(builder):
        return recipe.recipe_of(builder, cuda, bf16_before_ampere=hasattr(builder, "extra_compile_args"))


class _CpuAdam(CpuAdamModule):
    """ZenFlow's functions keep a registry of their own, so they come from DeepSpeed's sources, on first use."""

    def __init__(self, builder: Any) -> None:
        super().__init__()
        self._builder, self._stock = builder, None

    def create_adam(self, optimizer_id: int, *arguments: Any, **named: Any) -> int:
        super().create_adam(optimizer_id, *arguments, **named)
        if self._stock:
            self._mirror(self._stock, optimizer_id)
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        if self._stock:
            self._stock.destroy_adam(optimizer_id)
        return super().destroy_adam(optimizer_id)

    def _mirror(self, stock: Any, optimizer_id: int) -> None:
        stock.create_adam(optimizer_id, 1e-3, 0.9, 0.999, 1e-8, 0.0, self._adamw[optimizer_id], False)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("zenflow_"):
            raise AttributeError(f"opbuild's cpu_adam has no {name}")
        if not self._stock:
            stock = recipe.load_once(self._builder, recipe_of)
            for optimizer_id in self._adamw:
                self._mirror(stock, optimizer_id)
            self._stock = stock
        return getattr(self._stock, name)


_adam_modules: dict[str, object] = {}


def _load(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(self: Any, *arguments: Any, **named: Any) -> Any:
        is_deepspeeds = type(self).__module__.startswith(tuple(f"{package}." for package in _PACKAGES))
        if not is_deepspeeds or self.name not in ("cpu_adam", "fused_adam"):
            return original(self, *arguments, **named)
        if self.name not in _adam_modules:
            if self.name == "cpu_adam":
                _adam_modules.setdefault(self.name, _CpuAdam(self))
            else:
                on_gpu = _accelerator()._name == "cuda"
                _adam_modules.setdefault(self.name, FusedAdamBuilder().load() if on_gpu else FusedAdamModule(False))
        return _adam_modules[self.name]

    return load


def _while_planning(original: Callable[..., Any], ours: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return ours() if recipe.considered.get() else original(self, *arguments, **named)

    return method


def _replacements(module: ModuleType) -> list[tuple[type, str, Callable[..., Any]]]:
    base, cuda = module.OpBuilder, module.CUDAOpBuilder

    def jit_load(self: Any, verbose: bool = True) -> Any:
        return base._loaded_ops.setdefault(self.name, recipe.load_once(self, recipe_of))

    return [
        (base, "load", _load(base.load)),
        (base, "jit_load", jit_load),
        (cuda, "jit_load", jit_load),
        (base, "cpu_arch", _while_planning(base.cpu_arch, recipe.cpu_arch)),
        (base, "simd_width", _while_planning(base.simd_width, recipe.simd_width)),
        (cuda, "compute_capability_args", _while_planning(cuda.compute_capability_args, list)),
    ]


def install() -> None:
    """Everything is checked and prepared before the first class changes."""
    try:
        deepspeed = importlib.import_module("deepspeed")
    except ImportError as error:
        raise OpBuildError("cannot hook DeepSpeed", "DeepSpeed", str(error), "pip install deepspeed") from error
    refuse_unsupported(deepspeed.__version__, _accelerator()._name, torch_build.probe().rocm)
    packages = [package for package in _PACKAGES if hasattr(sys.modules.get(package), "__deepspeed__")]
    try:
        modules = [importlib.import_module(f"{package}.builder") for package in packages or _PACKAGES[:1]]
        changes = [change for module in modules for change in _replacements(module)]
    except (ImportError, AttributeError) as error:
        raise OpBuildError("cannot hook DeepSpeed", "its usual builder classes", str(error), _FIX) from error
    for kind, name, function in changes:
        setattr(kind, name, function)


def builders() -> dict[str, Any]:
    """DeepSpeed's buildable ops by name: the accelerator's own, and the CUDA ones even with no GPU here."""
    found: dict[str, Any] = {}
    top = importlib.import_module(_PACKAGES[0])
    packages = [top, importlib.import_module(f"{_PACKAGES[0]}.cpu")]
    for package in packages if _accelerator()._name == "cuda" else packages[::-1]:
        for listed in pkgutil.iter_modules(package.__path__):
            if listed.ispkg or listed.name in ("all_ops", "no_impl"):
                continue
            module = importlib.import_module(f"{package.__name__}.{listed.name}")
            for kind in vars(module).values():
                if (
                    isinstance(kind, type)
                    and kind.__module__ == module.__name__
                    and (name := getattr(kind, "NAME", None))
                ):
                    found.setdefault(name, kind)
    found["zenflow"] = found.pop("cpu_adam")
    del found["fused_adam"]
    return found
