"""Points DeepSpeed's builder classes at our kernels, planner and store."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from packaging.version import InvalidVersion, Version

from opbuild.compat import deepspeed_import, definition, target
from opbuild.compat.adam import FusedAdamBuilder
from opbuild.compat.adam_modules import CpuAdamModule, FusedAdamModule
from opbuild.compat.deepspeed_import import BUILDER_PACKAGES
from opbuild.deepspeed import builders
from opbuild.errors import OpBuildError
from opbuild.kernels import loading
from opbuild.probe import torch_build

OLDEST, NEWEST = (0, 16), (0, 20)
_OWN_MODULES = tuple(f"{package}." for package in BUILDER_PACKAGES)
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


class _CpuAdam(CpuAdamModule):
    """ZenFlow's functions keep a registry of their own, so they come from DeepSpeed's sources, on first use."""

    def __init__(self, builder: Any) -> None:
        super().__init__(loading.loaded("cpu_adam"), {})  # ids of its own: DeepSpeed counts from 0, as a user may too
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
            stock = definition.load_op(builders.definition_of(self._builder), verbose=False).handle
            for optimizer_id in self._adamw:
                self._mirror(stock, optimizer_id)
            self._stock = stock
        return getattr(self._stock, name)


def _load(original: Callable[..., Any], loaded_ops: dict[str, Any]) -> Callable[..., Any]:
    """`loaded_ops` is DeepSpeed's own table, which its `load` answers from."""

    @functools.wraps(original)
    def our_load(self: Any, *arguments: Any, **named: Any) -> Any:
        is_deepspeeds = type(self).__module__.startswith(_OWN_MODULES)
        if not is_deepspeeds:
            loaded_ops.pop(self.name, None)  # it goes by the name alone, and a user's flags or sources may have changed
        if not is_deepspeeds or self.name not in ("cpu_adam", "fused_adam"):
            return original(self, *arguments, **named)
        if not isinstance(loaded_ops.get(self.name), (CpuAdamModule, FusedAdamModule)):
            loaded_ops[self.name] = _our_module(self)
        return loaded_ops[self.name]

    return our_load


def _our_module(builder: Any) -> CpuAdamModule | FusedAdamModule:
    if builder.name == "cpu_adam":
        return _CpuAdam(builder)
    return FusedAdamBuilder().load() if builders.accelerator() == "cuda" else FusedAdamModule(cuda=False)


def _while_planning(original: Callable[..., Any], ours: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return ours() if target.considered.get() else original(self, *arguments, **named)

    return method


def _replacements(module: ModuleType) -> list[tuple[type, str, Callable[..., Any]]]:
    base, cuda = module.OpBuilder, module.CUDAOpBuilder

    def jit_load(self: Any, verbose: bool = True) -> Any:
        # Most releases ask for `verbose` by default, which would show every command of every build.
        base._loaded_ops[self.name] = definition.load_op(builders.definition_of(self), verbose=False).handle
        return base._loaded_ops[self.name]

    return [
        (base, "load", _load(base.load, base._loaded_ops)),
        (base, "jit_load", jit_load),
        (cuda, "jit_load", jit_load),
        (base, "cpu_arch", _while_planning(base.cpu_arch, target.cpu_arch)),
        (base, "simd_width", _while_planning(base.simd_width, target.simd_width)),
        (cuda, "compute_capability_args", _while_planning(cuda.compute_capability_args, list)),
    ]


def install() -> None:
    """Everything is checked and prepared before the first class changes."""
    try:
        with deepspeed_import.without_needing_a_toolkit():
            deepspeed = importlib.import_module("deepspeed")
    except ImportError as error:
        raise OpBuildError("cannot hook DeepSpeed", "DeepSpeed", str(error), "pip install deepspeed") from error
    refuse_unsupported(deepspeed.__version__, builders.accelerator(), torch_build.probe().rocm)
    packages = [package for package in BUILDER_PACKAGES if hasattr(sys.modules.get(package), "__deepspeed__")]
    try:
        modules = [importlib.import_module(f"{package}.builder") for package in packages or BUILDER_PACKAGES[:1]]
        changes = [change for module in modules for change in _replacements(module)]
    except (ImportError, AttributeError) as error:
        raise OpBuildError("cannot hook DeepSpeed", "its usual builder classes", str(error), _FIX) from error
    for module in modules:
        deepspeed_import.tolerate_no_toolkit(module)
    for kind, name, function in changes:
        setattr(kind, name, function)
