"""Decides on one CPU target, its exact flags and the entry's key, from the results of the probes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import digest
from opbuild.base.targets import gpu, macros
from opbuild.base.targets.cpu import CpuTarget
from opbuild.cache.deps.inputs import BuildInputs, NvrtcInputs
from opbuild.errors import OpBuildError, shorten
from opbuild.jit.spec import OpSpec
from opbuild.toolchain import compiler, mends
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.compiler import Trial, Words
from opbuild.toolchain.cpu import Cpu
from opbuild.toolchain.flags import options


@dataclass(frozen=True)
class Plan:
    """The toolchain, the target and the flags of one build, and the reasons why no better target was chosen."""

    spec: OpSpec
    inputs: BuildInputs
    source_digest: str
    toolchain: Toolchain
    trial: Trial
    search_paths: Mapping[str, str]
    rejections: tuple[Problem, ...]  # why each better target and each other tool was rejected

    @property
    def op(self) -> str:
        return self.spec.name

    @property
    def target(self) -> CpuTarget:
        return self.trial.target

    @property
    def abi(self) -> str:
        """Return the torch build and the Python ABI whose headers the op is built with, or ""."""
        return self.toolchain.torch.abi if self.toolchain.torch else ""

    @property
    def nvrtc_inputs(self) -> NvrtcInputs | None:
        return self.inputs.nvrtc if self.toolchain.nvrtc else None

    @property
    def label(self) -> str:
        return gpu.label(self.toolchain.archs) or self.target.name

    @property
    def tools(self) -> str:
        cxx, cuda = compiler.describe(self.toolchain.cxx, self.trial.macros), self.toolchain.cuda
        return f"{cuda.compiler} and {cxx}" if cuda else cxx

    @property
    def reasons(self) -> tuple[str, ...]:
        for_cuda = (*cuda.notes, *cuda.changes) if (cuda := self.toolchain.cuda) else ()
        return (*(f"not {problem}" for problem in self.rejections), *for_cuda)

    @property
    def notes(self) -> tuple[str, ...]:
        """Return a note for each of the op's flags that is overruled, with the reason."""
        standard = self.inputs.oldest_standard
        _, too_old = mends.with_standard((*self.inputs.cxx_flags, *self.inputs.nvcc_flags), standard)
        why = f"gives way to C++{standard}, which this torch's headers are written for"
        return tuple(dict.fromkeys((*self.inputs.notes, *(f"-std={name} {why}" for name in too_old))))

    @property
    def sources(self) -> tuple[Path, ...]:
        return self.nvrtc_inputs.host_sources if self.nvrtc_inputs else self.inputs.sources

    @property
    def cxx_flags(self) -> tuple[str, ...]:
        simd = (f"-D{self.target.simd_macro}",) if self.inputs.has_simd_macro and self.target.simd_macro else ()
        # The host code needs NVRTC's version, to give a kernel's argument the size that the device code expects.
        version = (f"-DOPBUILD_CUDA_MAJOR={nvrtc.version[0]}",) if (nvrtc := self.toolchain.nvrtc) else ()
        return (*self._mended(self.inputs.cxx_flags), *version, *self.trial.flags, *simd)

    def _mended(self, own_flags: Words) -> Words:
        """Return the op's flags for one compiler, with a standard that torch accepts and with `site_include_dirs`."""
        flags, _ = mends.with_standard(own_flags, self.inputs.oldest_standard)
        return (*flags, *mends.as_system_folders(self.inputs.site_include_dirs))

    @property
    def nvcc_flags(self) -> tuple[str, ...]:
        if not ((cuda := self.toolchain.cuda) and self.toolchain.toolkit):
            return ()
        for_the_cpu = self.target.nvcc_flags if self.target.is_as_asked else self.trial.flags
        host = (f"-Xcompiler={flag}" for flag in for_the_cpu)
        return (*self.toolchain.nvcc_flags, *self._mended(self.inputs.nvcc_flags), *host, *cuda.flags)

    @property
    def nvrtc_flags(self) -> tuple[str, ...]:
        """Return NVRTC's flags with the options of all architectures. Each run of NVRTC gets one of those options."""
        for_archs = map(gpu.nvrtc_option, self.toolchain.archs)
        return (*self.nvrtc_inputs.flags, *for_archs) if self.nvrtc_inputs else ()

    @property
    def link_flags(self) -> tuple[str, ...]:
        if self.nvrtc_inputs:
            return self.nvrtc_inputs.link_flags
        site = (flag for folder in self.inputs.site_library_dirs for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}"))
        return (*self.inputs.link_flags, *site)

    @property
    def all_flags(self) -> tuple[str, ...]:
        return (*self.cxx_flags, *self.nvcc_flags, *self.link_flags)

    @property
    def key_inputs(self) -> dict[str, Any]:
        """Return the inputs of the entry's key. CUDA's home and variables such as CPATH appear only as digests."""
        inputs = {"sources": self.source_digest, "target": self.target.name}
        where_they_apply = {
            "cpu": self.trial.cpu_model,
            "cuda_home": self.inputs.cuda_home and digest.for_value(self.inputs.cuda_home),
        }
        of_toolchain = self.toolchain.describe(self.trial, self.search_paths)
        return inputs | of_toolchain | {name: value for name, value in where_they_apply.items() if value}

    @property
    def why_untrackable(self) -> str:
        of_compilers = options.why_untrackable((*self.cxx_flags, *self.nvcc_flags))
        return of_compilers or options.why_untrackable(self.link_flags, is_link=True)

    def true_cause(self, problem: Problem) -> Problem:
        """Return a more specific problem if the plan explains this problem, or else return the problem unchanged.

        For example, the compiler's message does not say that a C source was compiled as C++, or that ABIs differ.
        """
        has_followed_the_advice = self.inputs.follows or (self.spec.asked_target and self.spec.asked_target.is_native)
        if problem.kind is Kind.INTRINSICS and has_followed_the_advice and self.spec.kind != "deepspeed":
            return Problem(Kind.INTRINSICS_BEYOND_TARGET, problem.text, self.target.name)
        if problem.kind is Kind.SYMBOL:
            name = diagnose.demangled(problem.subject)
            problem = Problem(Kind.SYMBOL, shorten(problem.text.replace(problem.subject, name)), name)
            old_abi = "-D_GLIBCXX_USE_CXX11_ABI=0"
            if old_abi in (*self.cxx_flags, *self.nvcc_flags) and "::" in name:
                return Problem(Kind.OTHER_STRING_ABI, problem.text, old_abi)
        for source in (source for source in self.sources if source.suffix == ".c"):
            text = source.read_text(errors="replace")
            lacks_linkage = problem.kind is Kind.SYMBOL and problem.subject in text and 'extern "C"' not in text
            if lacks_linkage or (problem.kind is Kind.UNEXPLAINED and f"{source}:" in problem.text):
                return Problem(Kind.C_SOURCE, problem.text, source.name)
        return problem

    @property
    def key(self) -> str:
        return digest.for_value([self.op, self.key_inputs])


def _why_not(spec: OpSpec, command: Words, trial: Trial, cpu: Cpu | None) -> Problem | None:
    who, target = compiler.describe(command, trial.macros), trial.target
    if trial.problem:
        return trial.problem.about(who)
    exact_math, may_exceed = spec.exact_math, trial.may_exceed
    if reason := macros.why_not_honoured(target, trial.macros, exact_math=exact_math, may_exceed=may_exceed):
        return Problem(Kind.FORCED_FLAGS, f"{who} {reason}")
    if cpu and (reason := cpu.why_not_runnable(target.machine, trial.features, trial.cpu_model)):
        return Problem(Kind.CPU_LACKS, reason)
    return None


def choose_target(
    spec: OpSpec, command: Words, trials: Iterable[Trial], cpu: Cpu | None
) -> tuple[Trial, tuple[Problem, ...]]:
    """Return the first trial that the compiler honours and any given `cpu` can run, and why earlier trials failed."""
    rejections: dict[str, Problem] = {}
    for trial in trials:
        if not (problem := _why_not(spec, command, trial, cpu)):
            return trial, tuple(rejections.values())
        rejections[trial.target.name] = problem.about(trial.target.name)
    summary, found = f"cannot build {spec.name}", [f"not {problem}" for problem in rejections.values()]
    # The last target is the least demanding, so its problem is the problem that the user must fix.
    last = list(rejections.values())[-1]
    if last.kind is Kind.UNEXPLAINED:
        needed = f"a compiler that builds exactly {' or '.join(rejections)}"
        fix = "set CXX to a working compiler for that target"
        raise OpBuildError(
            summary, needed, found, f"{fix}, or correct {spec.terms.flags}" if spec.asked_target else fix
        )
    raise OpBuildError(summary, last.needed, found, last.fix_in(spec.terms))
