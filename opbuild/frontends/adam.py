"""Offers CPUAdamBuilder and FusedAdamBuilder, whose `load` returns what DeepSpeed's native modules offer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from opbuild.base.system import host
from opbuild.errors import OpBuildError, announce
from opbuild.frontends.builders import CUDAOpBuilder, OpBuilder
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.optim.kernels import definitions, loading

if TYPE_CHECKING:
    from opbuild.frontends.adam_modules import CpuAdamModule, FusedAdamModule

# The AdamW mode of each optimizer id from `create_adam`. The ids stay valid if a later load chooses another library.
_adamw_modes: dict[int, bool] = {}


@functools.cache
def _cpu_module(op: LoadedOp) -> CpuAdamModule:
    from opbuild.frontends.adam_modules import CpuAdamModule

    return CpuAdamModule(op, _adamw_modes)


class _AdamBuilder(OpBuilder):
    """A builder that describes one of opbuild's own ops. Overriding its methods does not change the build."""

    def _spec(self) -> OpSpec:
        return definitions.named(self.NAME)

    def _request(self) -> OpRequest:
        return OpRequest(self._spec())

    def _op_to_load(self) -> str:
        return self.NAME

    def absolute_name(self) -> str:
        """Return the name under which DeepSpeed knows this op's module."""
        return f"deepspeed.ops.adam.{self.NAME}_op"

    def sources(self) -> list[str]:
        return list(map(str, self._spec().inputs.sources))

    def include_paths(self) -> list[str]:
        return [str(definitions.CSRC)]

    def cxx_args(self) -> list[str]:
        tuning = [self.cpu_arch(), self.simd_width()] if self._spec().tuned else []
        return [*self._spec().inputs.cxx_flags, *tuning]

    def nvcc_args(self) -> list[str]:
        return list(self._spec().inputs.nvcc_flags)

    def extra_ldflags(self) -> list[str]:
        return list(self._spec().inputs.link_flags)

    @host.forks_postponed()
    def is_compatible(self, verbose: bool = False) -> bool:
        """Try to load the op, and return whether that worked. After a failure, `error_log` says why."""
        try:
            loading.loaded(self._op_to_load())
        except OpBuildError as error:
            self.error_log = str(error)
            if verbose:
                announce(str(error).removeprefix("opbuild: "))
            return False
        return True

    def jit_load(self, verbose: bool = False) -> Any:
        """Do the same as `load`."""
        return self.load(verbose)

    def builder(self) -> Any:
        """Raise OpBuildError: the library is no Python extension, and is shipped by prebuilding instead."""
        fix = f"build opbuild's wheel with OPBUILD_PREBUILD={self.NAME}, or run `opbuild prebuild {self.NAME}`"
        raise OpBuildError(f"{self.NAME} cannot be a setuptools Extension", fix=fix)


class CPUAdamBuilder(_AdamBuilder):
    """A replacement for DeepSpeed's CPUAdamBuilder, which works with or without DeepSpeed.

        module = opbuild.CPUAdamBuilder().load()
        module.create_adam(0, 1e-3, 0.9, 0.999, 1e-8, 0.0, True, False)
        module.adam_update(0, step, 1e-3, 0.9, 0.999, 1e-8, 0.0, True, param, grad, exp_avg, exp_avg_sq)

    To train a model, opbuild.CPUAdam is simpler.
    """

    BUILD_VAR, NAME = "DS_BUILD_CPU_ADAM", "cpu_adam"

    @host.forks_postponed()
    def load(self, verbose: bool = False) -> CpuAdamModule:
        """Return the module, building its library if needed. All loaded modules share their optimizer ids."""
        module = _cpu_module(loading.loaded(self.NAME))
        if verbose:
            announce(f"loaded {module.info}")
        return module


class FusedAdamBuilder(_AdamBuilder, CUDAOpBuilder):
    """A replacement for DeepSpeed's FusedAdamBuilder, which works with or without DeepSpeed and needs no CUDA toolkit.

        module = opbuild.FusedAdamBuilder().load()
        lists = [grads, params, exp_avgs, exp_avg_sqs]
        module.multi_tensor_adam(65536, None, lists, 1e-3, 0.9, 0.999, 1e-8, step, 1, 1, 0.0)

    To train a model, opbuild.FusedAdam is simpler.
    """

    BUILD_VAR, NAME = "DS_BUILD_FUSED_ADAM", "fused_adam"

    def _op_to_load(self) -> str:
        host.require_supported()
        from opbuild.toolchain import torch_build
        from opbuild.toolchain.cuda import gpu

        return "fused_adam" if torch_build.probe().cuda and gpu.probe().devices else "cpu_adam"

    @host.forks_postponed()
    def load(self, verbose: bool = False) -> FusedAdamModule:
        """Load the CUDA kernel where there is a GPU. The module takes CPU tensors everywhere."""
        from opbuild.frontends.adam_modules import FusedAdamModule

        module = FusedAdamModule(cuda=self._op_to_load() == "fused_adam")
        if verbose:
            announce(f"loaded {module.info}")
        return module
