"""Patches DeepSpeed's builder classes to use opbuild's kernels, planner and store."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from opbuild.deepspeed import builders, interface, optimizers, report
from opbuild.errors import OpBuildError, Unsupported, logger
from opbuild.frontends import deepspeed_import, fallback, target
from opbuild.frontends.adam import FusedAdamBuilder
from opbuild.frontends.adam_modules import CpuAdamModule, FusedAdamModule
from opbuild.frontends.deepspeed_import import BUILDER_PACKAGES
from opbuild.jit.loading.loader import load_op
from opbuild.optim.kernels import loading
from opbuild.toolchain import torch_build

OLDEST, NEWEST = (0, 16), (0, 20)
_THEIR_BUILDER = "DeepSpeed's own builder"

_Patch = tuple[type, str, Callable[..., Any]]  # a class, a method's name, and the method's replacement


def _is_tested(version: str) -> bool:
    try:
        return OLDEST <= Version(version).release[:2] <= NEWEST
    except InvalidVersion:
        return False


def _ops_to_replace(deepspeed: ModuleType) -> tuple[str, ...]:
    """Return the names of the DeepSpeed ops that opbuild's kernels replace. Warn if this DeepSpeed is untested."""
    if not _is_tested(deepspeed.__version__):
        untested = "opbuild: DeepSpeed {} is outside the tested {}.{} to {}.{}".format(
            deepspeed.__version__, *OLDEST, *NEWEST
        )
        if reason := interface.why_unlike(Path(deepspeed.__path__[0])):
            logger.warning("%s, and %s. So its Adam is built from its own sources", untested, reason)
            return ()
        logger.warning("%s. Its native Adam has the same functions, so opbuild's is used", untested)
    return ("cpu_adam", "fused_adam")


class _CpuAdam(CpuAdamModule):
    """opbuild's cpu_adam module, plus ZenFlow's functions, which are built from DeepSpeed's sources on first use.

    From then on the updates also use DeepSpeed's code, as ZenFlow's worker and `adam_update` must agree in every bit.
    """

    def __init__(self, builder: Any) -> None:
        super().__init__(loading.loaded("cpu_adam"), {})  # separate ids, as DeepSpeed's and a user's may collide
        self._builder, self._stock = builder, None

    def create_adam(self, optimizer_id: int, *arguments: Any, **named: Any) -> int:
        super().create_adam(optimizer_id, *arguments, **named)
        if self._stock:
            self._create_in(self._stock, optimizer_id)
        return 0

    def _create_in(self, stock: Any, optimizer_id: int) -> None:
        """Register an optimizer in DeepSpeed's module. Only the AdamW mode matters: each update passes the rest."""
        stock.create_adam(optimizer_id, 1e-3, 0.9, 0.999, 1e-8, 0.0, self._adamw[optimizer_id], False)

    def destroy_adam(self, optimizer_id: int) -> int:
        if self._stock:
            self._stock.destroy_adam(optimizer_id)
        return super().destroy_adam(optimizer_id)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("zenflow_"):
            raise AttributeError(f"opbuild's cpu_adam has no {name}")
        if not self._stock:
            stock = load_op(builders.request_for(self._builder)).handle
            for optimizer_id in self._adamw:
                self._create_in(stock, optimizer_id)
            self._stock = stock
        function = getattr(self._stock, name)
        vars(self).update({each: getattr(self._stock, each) for each in dir(self._stock) if each.startswith("adam_")})
        return function


def _load(original: Callable[..., Any], loaded_ops: dict[str, Any], ours: tuple[str, ...]) -> Callable[..., Any]:
    """Wrap a builder's `load` to return opbuild's module for the ops in `ours`. `loaded_ops` is DeepSpeed's cache."""

    @functools.wraps(original)
    def our_load(self: Any, *arguments: Any, **named: Any) -> Any:
        is_deepspeeds = builders.is_deepspeeds_own(self)
        if not is_deepspeeds:
            loaded_ops.pop(self.name, None)  # the cache's key is only the name, but a user's sources may have changed
        if not is_deepspeeds or self.name not in ours:
            return original(self, *arguments, **named)
        if not isinstance(loaded_ops.get(self.name), (CpuAdamModule, FusedAdamModule)):
            loaded_ops[self.name] = _our_module(self)
        return loaded_ops[self.name]

    return our_load


def _our_module(builder: Any) -> CpuAdamModule | FusedAdamModule:
    if builder.name == "cpu_adam":
        return _CpuAdam(builder)
    return FusedAdamBuilder().load() if builders.accelerator() == "cuda" else FusedAdamModule(cuda=False)


def _while_planning(original: Callable[..., Any], ours: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wrap a builder's method so that `ours` answers while opbuild is asking for the builder's flags."""

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return ours(self) if target.query_in_progress.get() else original(self, *arguments, **named)

    return method


def _cpu_arch(builder: Any) -> str:
    """Return a portable -march for DeepSpeed's own ops. Third-party ops keep `native`: they may use any feature."""
    if builders.is_deepspeeds_own(builder):
        return target.cpu_arch()
    return "-mcpu=native" if target.current_target().machine.startswith("ppc") else "-march=native"


def _jit_load(original: Callable[..., Any], loaded_ops: dict[str, Any]) -> Callable[..., Any]:
    """Wrap a builder's `jit_load` to build with opbuild, and to fall back to `original` for an unsupported op."""

    @functools.wraps(original)
    def jit_load(self: Any, *arguments: Any, **named: Any) -> Any:
        if not getattr(self, "_is_falling_back", False):  # a fallback may call the base's patched `jit_load`
            try:
                # Ignore `verbose`: it is on by default in most releases, and would show every command of every build.
                loaded_ops[self.name] = load_op(builders.request_for(self)).handle
                return loaded_ops[self.name]
            except Unsupported as refusal:
                fallback.announce_and_allow(self.name, _THEIR_BUILDER, refusal)
        self._is_falling_back = True
        try:
            return original(self, *arguments, **named)
        finally:
            self._is_falling_back = False

    return jit_load


def _for_every_op(module: ModuleType, ours: tuple[str, ...]) -> list[_Patch]:
    base, cuda = module.OpBuilder, module.CUDAOpBuilder
    return [
        (base, "load", _load(base.load, base._loaded_ops, ours)),
        (base, "jit_load", _jit_load(base.jit_load, base._loaded_ops)),
        (cuda, "jit_load", _jit_load(cuda.jit_load, base._loaded_ops)),
        (base, "cpu_arch", _while_planning(base.cpu_arch, _cpu_arch)),
        (base, "simd_width", _while_planning(base.simd_width, lambda _: target.simd_width())),
        (cuda, "compute_capability_args", _while_planning(cuda.compute_capability_args, lambda _: [])),
    ]


def _unless_forbidden(original: Callable[..., Any], why: str) -> Callable[..., Any]:
    """Wrap a builder's `jit_load` to raise if OPBUILD_NO_COMPILE or OPBUILD_RECORD forbids DeepSpeed's build."""

    @functools.wraps(original)
    def jit_load(self: Any, *arguments: Any, **named: Any) -> Any:
        fallback.check_allowed(self.name, _THEIR_BUILDER, why)
        return original(self, *arguments, **named)

    return jit_load


def _with_subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _for_cpu_adam_alone(module: ModuleType, ours: tuple[str, ...], why: str) -> Iterator[_Patch]:
    """Yield the patches for an unsupported accelerator. Its builders skip the base's methods, so patch each class."""
    loaded_ops = module.OpBuilder._loaded_ops
    for kind in set(_with_subclasses(module.OpBuilder)):
        if "load" in vars(kind) and "cpu_adam" in ours:
            yield kind, "load", _load(kind.load, loaded_ops, ("cpu_adam",))
        if "jit_load" in vars(kind):
            yield kind, "jit_load", _unless_forbidden(kind.jit_load, why)


def _for_the_adam_classes(ours: tuple[str, ...]) -> Iterator[_Patch]:
    classes = importlib.import_module("deepspeed.ops.adam")
    if "cpu_adam" in ours:
        yield classes.DeepSpeedCPUAdam, "__init__", optimizers.patched_cpu_adam_init(classes.DeepSpeedCPUAdam.__init__)
    if "fused_adam" in ours:
        # Wrap the new `step` for torch's hooks here, as optimizers that already exist would otherwise skip the hooks.
        step: Any = torch.optim.Optimizer.profile_hook_step(optimizers.fused_adam_step)
        step.hooked = True
        yield classes.FusedAdam, "step", step


def _patches(deepspeed: ModuleType, modules: list[ModuleType]) -> list[_Patch]:
    ours, accelerator = _ops_to_replace(deepspeed), builders.accelerator()
    is_rocm = torch_build.probe().rocm and accelerator != "cpu"
    if accelerator in ("cpu", "cuda") and not is_rocm:
        patches = [patch for module in modules for patch in _for_every_op(module, ours)]
        return [*patches, *_for_the_adam_classes(ours)]
    why = f"opbuild does not build for {'ROCm' if is_rocm else f'the {accelerator} accelerator'}"
    patches = [patch for module in modules for patch in _for_cpu_adam_alone(module, ours, why)]
    logger.warning("opbuild: all ops%s are left to %s: %s", " but cpu_adam" if ours else "", _THEIR_BUILDER, why)
    return [*patches, *_for_the_adam_classes(ours[:1])]


def install() -> None:
    """Install the hook. All patches are prepared before any is applied, so a failure leaves DeepSpeed unchanged."""
    try:
        with deepspeed_import.without_needing_a_toolkit():
            deepspeed = importlib.import_module("deepspeed")
    except ImportError as error:
        raise OpBuildError("cannot hook DeepSpeed", "DeepSpeed", str(error), "pip install deepspeed") from error
    packages = [package for package in BUILDER_PACKAGES if hasattr(sys.modules.get(package), "__deepspeed__")]
    try:
        modules = [importlib.import_module(f"{package}.builder") for package in packages or BUILDER_PACKAGES[:1]]
        patches = _patches(deepspeed, modules)
    except (ImportError, AttributeError) as error:
        refusal = Unsupported(f"cannot hook DeepSpeed: it lacks its usual builder classes ({error})")
        fallback.announce_and_allow("every op", _THEIR_BUILDER, refusal)
        return
    for module in modules:
        deepspeed_import.tolerate_no_toolkit(module)
    for kind, name, function in patches:
        setattr(kind, name, function)
    report.install()
