"""Builds, caches and loads native training ops. Importing it imports no torch and probes nothing."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from opbuild.base.system import host as _host
from opbuild.errors import OpBuildError

if TYPE_CHECKING:
    from opbuild.frontends.adam import CPUAdamBuilder, FusedAdamBuilder
    from opbuild.frontends.builders import CUDAOpBuilder, OpBuilder, TorchCPUOpBuilder, installed_cuda_version
    from opbuild.optim.adam import Adam, AdamW
    from opbuild.optim.cpu_adam import CPUAdam, DeepSpeedCPUAdam
    from opbuild.optim.fused_adam import FusedAdam
    from opbuild.optim.kernels.loading import load

__version__ = "0.2.0"
__all__ = [
    "Adam",
    "AdamW",
    "CPUAdam",
    "CPUAdamBuilder",
    "CUDAOpBuilder",
    "DeepSpeedCPUAdam",
    "FusedAdam",
    "FusedAdamBuilder",
    "OpBuildError",
    "OpBuilder",
    "TorchCPUOpBuilder",
    "installed_cuda_version",
    "load",
]

_HOMES = {
    "load": "optim.kernels.loading",
    "Adam": "optim.adam",
    "AdamW": "optim.adam",
    "CPUAdam": "optim.cpu_adam",
    "DeepSpeedCPUAdam": "optim.cpu_adam",
    "FusedAdam": "optim.fused_adam",
    "CPUAdamBuilder": "frontends.adam",
    "FusedAdamBuilder": "frontends.adam",
    "OpBuilder": "frontends.builders",
    "CUDAOpBuilder": "frontends.builders",
    "TorchCPUOpBuilder": "frontends.builders",
    "installed_cuda_version": "frontends.builders",
}

if "OPBUILD_RECORD" in os.environ:
    importlib.import_module("opbuild.base.settings").pin_recording()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'opbuild' has no attribute {name!r}")
    with _host.forks_postponed():
        return getattr(importlib.import_module(f"opbuild.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
