"""CPUAdamBuilder and FusedAdamBuilder, whose `load` returns what DeepSpeed's native modules offer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild import loader, settings, spec
from opbuild.errors import OpBuildError, announce

if TYPE_CHECKING:
    from opbuild.builders.adam_modules import CpuAdamModule, FusedAdamModule

_cpu_modules: dict[object, CpuAdamModule] = {}


class _AdamBuilder:
    NAME = ""

    def __init__(self) -> None:
        self.name = self.NAME

    def _op(self) -> str:
        return self.NAME

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the op loads. The only sure way to know is to load it."""
        try:
            loader.load(spec.built_in(self._op()).name)
        except OpBuildError as error:
            if verbose:
                announce(str(error).removeprefix("opbuild: "))
            return False
        return True


class CPUAdamBuilder(_AdamBuilder):
    NAME = "cpu_adam"

    def load(self, verbose: bool = False) -> CpuAdamModule:
        from opbuild.builders.adam_modules import CpuAdamModule

        # One module for the process, since it holds the optimizer ids.
        if (key := settings.snapshot()) not in _cpu_modules:
            _cpu_modules.setdefault(key, CpuAdamModule())
        if verbose:
            announce(f"loaded {_cpu_modules[key].info}")
        return _cpu_modules[key]


class FusedAdamBuilder(_AdamBuilder):
    NAME = "fused_adam"

    def _op(self) -> str:
        from opbuild.probe import gpu, torch_build

        return "fused_adam" if torch_build.probe().cuda and gpu.probe().devices else "cpu_adam"

    def load(self, verbose: bool = False) -> FusedAdamModule:
        """Loads the CUDA kernel where there is a GPU. The module takes CPU tensors everywhere."""
        from opbuild.builders.adam_modules import FusedAdamModule

        module = FusedAdamModule(cuda=self._op() == "fused_adam")
        if verbose:
            announce(f"loaded {module.info}")
        return module
