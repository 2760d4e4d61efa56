"""Offers OpBuilder and CUDAOpBuilder: subclass one for your own op, as you would with DeepSpeed."""

from __future__ import annotations

import abc
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.base.system import host
from opbuild.errors import OpBuildError, announce, logger
from opbuild.frontends import target
from opbuild.jit.spec import OpRequest, OpSpec


class OpBuilder(abc.ABC):
    """The base class for a native op that uses torch's headers. `load` returns the op, and builds it if needed.

    Set NAME and override `sources`. Override the other methods that return lists to add folders and flags:

        class MyBuilder(opbuild.OpBuilder):
            NAME = "my_op"

            def sources(self):
                return ["my_op.cpp"]  # beside this file

            def cxx_args(self):
                return ["-O3", self.cpu_arch(), self.simd_width()]

        my_op = MyBuilder().load()

    The methods match DeepSpeed's OpBuilder. `opbuild prebuild my_module:MyBuilder` builds the op ahead of time.
    A failure raises OpBuildError.
    """

    NAME = ""
    build_for_cpu = False  # builders written for DeepSpeed read this attribute

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME
        self.error_log: str | None = None

    @abc.abstractmethod
    def sources(self) -> list[str]:
        """Return the source files. `deepspeed_src_path` says how a relative path is resolved."""

    def absolute_name(self) -> str:
        """Return the import name of the setuptools Extension that `builder()` makes."""
        return self.name

    def include_paths(self) -> list[str]:
        """Return the folders to search for headers."""
        return []

    def cxx_args(self) -> list[str]:
        """Return the C++ compiler's flags. A method that uses `cpu_arch` or `simd_width` runs once per CPU target."""
        return []

    def nvcc_args(self) -> list[str]:
        """Return the flags for nvcc."""
        return []

    def extra_ldflags(self) -> list[str]:
        """Return the linker's flags."""
        return []

    def libraries_args(self) -> list[str]:
        """Return the libraries to link, by name: "aio" is libaio."""
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        """Return whether the op can be built; if not, call `warning` with the reason. Called only before a build."""
        return True

    def cpu_arch(self) -> str:
        """Return the CPU target's -march flag. Put it in `cxx_args` to give the op a variant for each CPU target."""
        return target.cpu_arch()

    def simd_width(self) -> str:
        """Return the CPU target's macro: -D__AVX512__, -D__AVX256__, -D__SVE__, -D__NEON__ or -D__SCALAR__."""
        return target.simd_width()

    def deepspeed_src_path(self, code_path: str) -> str:
        """Resolve the path of a source or an include folder.

        A relative path is tried in this order: beside the file that defines the subclass, in the working directory, and
        in each folder above that file, up to the folder that contains the top-level package.
        """
        module = type(self).__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        beside = Path(os.path.abspath(file)).parent if file else Path.cwd()
        enclosing = list(beside.parents)[: module.count(".") + 1]
        for folder in (beside, Path(), *enclosing):
            if (folder / code_path).exists():
                return str(folder / code_path)
        return str(beside / code_path)

    def strip_empty_entries(self, args: Iterable[str]) -> list[str]:
        return [arg for arg in args if arg]

    def warning(self, msg: str) -> None:
        """Log `msg` as a warning. If `is_compatible` then returns False, the error quotes `msg` as the reason."""
        self.error_log = str(msg)
        logger.warning("opbuild: %s: %s", self.name, msg)

    @staticmethod
    def is_rocm_pytorch() -> bool:
        from opbuild.toolchain import torch_build

        return torch_build.probe().rocm

    def has_function(
        self, funcname: str, libraries: Sequence[str], library_dirs: Sequence[str] | None = None, verbose: bool = False
    ) -> bool:
        """Return whether a program that calls this C function links against these libraries."""
        from opbuild.base.system import tools
        from opbuild.toolchain import compiler

        links = [*(f"-L{folder}" for folder in library_dirs or ()), *(f"-l{name}" for name in libraries)]
        program = f'extern "C" void {funcname}(); int main() {{ {funcname}(); }}'
        command = [*compiler.require(self.name), "-x", "c++", "-", "-o", os.devnull, *links]
        problem = tools.ask(command, stdin=program).problem
        if problem and verbose:
            self.warning(problem.text)
        return not problem

    @host.forks_postponed()
    def _spec(self) -> OpSpec:
        from opbuild.frontends import builder_specs  # imported late: the built-in Adam builders do not need it

        spec = builder_specs.spec_of(self, builder_specs.terms_for(self), cuda=self._uses_cuda())
        return spec._replace(refused_gpus=builder_specs.refused_gpus(self)) if spec.cuda else spec

    @host.forks_postponed()
    def _request(self) -> OpRequest:
        from opbuild.frontends import builder_specs

        return builder_specs.request_for(self, self._spec())

    def _uses_cuda(self) -> bool:
        return False

    def filter_ccs(self, ccs: list[Any]) -> list[Any]:
        """Return the architectures in `ccs` that the op supports. Each is a string like "8.6", with a `major` field."""
        return ccs

    def load(self, verbose: bool = False) -> Any:
        """Return the op's pybind11 module, or `torch.ops.<name>` if it only uses TORCH_LIBRARY.

        Each call checks the sources, so a call after an edit returns the new code. `verbose` shows a build's commands
        and the compiler's warnings.
        """
        return self.jit_load(verbose)

    @host.forks_postponed()
    def jit_load(self, verbose: bool = False) -> Any:
        """Load the op. `load` calls this method, as in DeepSpeed."""
        from opbuild.jit.loading.loader import load_op

        return load_op(self._request()._replace(verbose=verbose)).handle

    def builder(self) -> Any:
        """Return a setuptools Extension for the op, tied to one CPU target and to the installed torch.

        Importing the extension on a CPU that lacks the target's features raises ImportError.
        """
        from opbuild.frontends import setuptools_extension
        from opbuild.jit.building import planning
        from opbuild.jit.loading import requirements

        request = self._request()
        archs = settings.cuda_archs() if request.spec.cuda else ()
        plan = planning.make(request, requirements.targets_for(request.spec)[0], archs=archs)
        announce(f"the extension {self.absolute_name()} is for {plan.label}")
        return setuptools_extension.for_setuptools(plan, self.absolute_name())


class CUDAOpBuilder(OpBuilder):
    """An OpBuilder for an op with CUDA code. It needs an nvcc of torch's major CUDA version, but no GPU to build.

    The op is built for the visible GPUs, for TORCH_CUDA_ARCH_LIST and for any architecture that `nvcc_args` names. Set
    MIN_COMPUTE_CAPABILITY if the op cannot run on older GPUs.
    """

    MIN_COMPUTE_CAPABILITY: int | None = None  # the major version only: 8 means sm_80 or later

    def _uses_cuda(self) -> bool:
        return True

    def cxx_args(self) -> list[str]:
        return ["-O3"]

    def nvcc_args(self) -> list[str]:
        """Return DeepSpeed's default flags, which sources written for DeepSpeed may rely on."""
        halves = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")
        return ["-O3", "--use_fast_math", *(f"-U__CUDA_NO_{name}__" for name in halves)]

    def compute_capability_args(self, cross_compile_archs: str | None = None) -> list[str]:
        """Return no flags, because opbuild adds the -gencode flags itself."""
        if cross_compile_archs:
            raise ValueError("name architectures in TORCH_CUDA_ARCH_LIST, or with `prebuild --cuda-arch`")
        return []

    def version_dependent_macros(self) -> list[str]:
        return [f"-DVERSION_GE_1_{minor}" for minor in (1, 3, 5)]


class TorchCPUOpBuilder(CUDAOpBuilder):
    """An OpBuilder for a CPU op that uses OpenMP and has a variant for each CPU target.

    Unlike DeepSpeed's class of this name, it links to CUDA and needs a toolkit only if a source is a .cu file.
    """

    build_for_cpu = True

    def _uses_cuda(self) -> bool:
        return any(os.fspath(source).endswith(".cu") for source in self.sources())

    def get_cuda_compile_flag(self) -> str:
        return "-D__ENABLE_CUDA__" if self._uses_cuda() else "-D__DISABLE_CUDA__"

    def cxx_args(self) -> list[str]:
        return ["-O3", "-fopenmp", self.cpu_arch(), self.simd_width(), self.get_cuda_compile_flag()]


def installed_cuda_version(name: str = "") -> tuple[int, int]:
    """Return the major and minor version of the CUDA toolkit that a CUDAOpBuilder would use.

    If there is no such toolkit, return torch's CUDA version, so that a builder still works on a machine that only loads
    prebuilt ops. A CPU-only torch raises OpBuildError, with `name` in the message.
    """
    from opbuild.toolchain import torch_build
    from opbuild.toolchain.cuda import toolkit

    if not (of_torch := torch_build.probe().cuda):
        raise OpBuildError(f"cannot build {name or 'a CUDA op'}", "a CUDA build of torch", fix="install one")
    for candidate in toolkit.candidates():
        version = toolkit.version_of(candidate)
        if version and version[0] == of_torch[0]:
            return version
    return of_torch
