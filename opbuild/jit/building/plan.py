"""Decides, with no effects, on one target, its exact flags and the build key, from what the probes found."""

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
from opbuild.toolchain import compiler
from opbuild.toolchain.compiler import Trial, Words
from opbuild.toolchain.cpu import Cpu
from opbuild.toolchain.cuda.cuda_choice import CudaChoice
from opbuild.toolchain.cuda.images import NvrtcJob
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.cuda.toolkit import Toolkit
from opbuild.toolchain.flags import options, resolving


@dataclass(frozen=True)
class Plan:
    """Everything that one build will do, and why nothing better."""

    spec: OpSpec
    inputs: BuildInputs
    source_digest: str
    abi: str  # empty if the op is built without torch's and Python's headers
    command: Words  # the C++ compiler
    trial: Trial
    cuda: CudaChoice | None
    search_paths: Mapping[str, str]
    rejections: tuple[Problem, ...]  # against each better target, and each tool that was passed over

    @property
    def op(self) -> str:
        return self.spec.name

    @property
    def target(self) -> CpuTarget:
        return self.trial.target

    @property
    def archs(self) -> tuple[gpu.CudaArch, ...]:
        return self.cuda.archs if self.cuda else ()

    @property
    def cuda_version(self) -> gpu.Version:
        return self.cuda.compiler.version if self.cuda else (0, 0)

    @property
    def toolkit(self) -> Toolkit | None:
        return self.cuda.compiler if self.cuda and isinstance(self.cuda.compiler, Toolkit) else None

    @property
    def hosts(self) -> tuple[Words, ...]:
        """Return the compiler of the C++ sources, and that which nvcc calls."""
        return (self.command, *([self.cuda.host] if self.cuda and self.cuda.host else []))

    @property
    def nvrtc(self) -> Nvrtc | None:
        return self.cuda.compiler if self.cuda and isinstance(self.cuda.compiler, Nvrtc) else None

    @property
    def nvrtc_inputs(self) -> NvrtcInputs | None:
        return self.inputs.nvrtc if self.nvrtc else None

    @property
    def label(self) -> str:
        return gpu.label(self.archs) or self.target.name

    @property
    def tools(self) -> str:
        host = compiler.describe(self.command, self.trial.macros)
        return f"{self.cuda.compiler} and {host}" if self.cuda else host

    @property
    def reasons(self) -> tuple[str, ...]:
        for_cuda = (*self.cuda.notes, *self.cuda.changes) if self.cuda else ()
        return (*(f"not {problem}" for problem in self.rejections), *for_cuda)

    @property
    def notes(self) -> tuple[str, ...]:
        """Return which of the op's flags are overruled, and why."""
        standard = self.inputs.oldest_standard
        too_old = resolving.standards_before(standard, (*self.inputs.cxx_flags, *self.inputs.nvcc_flags))
        why = f"gives way to C++{standard}, which this torch's headers are written for"
        return tuple(dict.fromkeys((*self.inputs.notes, *(f"{flag} {why}" for flag in too_old))))

    @property
    def sources(self) -> tuple[Path, ...]:
        return self.nvrtc_inputs.host_sources if self.nvrtc_inputs else self.inputs.sources

    @property
    def cxx_flags(self) -> tuple[str, ...]:
        simd = (f"-D{self.target.simd_macro}",) if self.inputs.has_simd_macro and self.target.simd_macro else ()
        # NVRTC tells the device code its version, and the host code must size a launch's argument alike.
        version = (f"-DOPBUILD_CUDA_MAJOR={self.cuda_version[0]}",) if self.nvrtc else ()
        own = resolving.without_standards_before(self.inputs.oldest_standard, self.inputs.cxx_flags)
        return (*own, *self._site_headers, *version, *self.trial.flags, *simd)

    @property
    def _site_headers(self) -> list[str]:
        return [word for folder in self.inputs.site_include_dirs for word in ("-isystem", folder)]

    @property
    def nvcc_flags(self) -> tuple[str, ...]:
        if not (self.cuda and self.toolkit):
            return ()
        for_the_cpu = self.target.nvcc_flags if self.target.is_as_asked else self.trial.flags
        host = (f"-Xcompiler={flag}" for flag in for_the_cpu)
        own = resolving.without_standards_before(self.inputs.oldest_standard, self.inputs.nvcc_flags)
        return (*self.cuda.user_flags, *own, *self._site_headers, *host, *self.cuda.flags)

    @property
    def nvrtc_flags(self) -> tuple[str, ...]:
        """Return NVRTC's flags. It runs once for each architecture, with that one's option added."""
        return self.nvrtc_inputs.flags if self.nvrtc_inputs else ()

    def nvrtc_job(self, output: str, *, workers: int) -> NvrtcJob | None:
        if not (self.nvrtc and self.nvrtc_inputs):
            return None
        return NvrtcJob(self.nvrtc.path, self.nvrtc_inputs.device_source, self.nvrtc_flags, self.archs, output, workers)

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
        """Return the inputs of the build key, which hold no path and no time.

        The macros stand for the compiler, and for whatever its wrapper adds.
        """
        stable = {name: value for name, value in self.trial.macros.items() if name not in ("__DATE__", "__TIME__")}
        flags_in_cxx = [word for word in self.command if word.startswith("-")]
        environment = [dict(self.search_paths), flags_in_cxx, self.cuda.user_flags if self.cuda else ()]
        inputs = {
            "sources": self.source_digest,
            "target": self.target.name,
            "target_flags": [*self.trial.flags, *(self.cuda.flags if self.cuda else ())],
            "compiler": compiler.version(self.trial.macros),
            "compiler_macros": digest.for_value(stable),
            "nvcc": self.toolkit.build if self.toolkit else "",
            "abi": self.abi,
            "environment": digest.for_value(environment),
        }
        where_they_apply = {
            "nvrtc": gpu.dotted(self.cuda_version) if self.nvrtc else "",
            "cpu": self.trial.cpu_model,
            "cuda_home": self.inputs.cuda_home and digest.for_value(self.inputs.cuda_home),
        }
        return inputs | {name: value for name, value in where_they_apply.items() if value}

    @property
    def tools_inputs(self) -> dict[str, Any]:
        """Return what the compilers have said of themselves, which is part of every object's key."""
        return {name: value for name, value in self.key_inputs.items() if name != "sources"}

    @property
    def why_untrackable(self) -> str:
        of_compilers = options.why_untrackable((*self.cxx_flags, *self.nvcc_flags))
        return of_compilers or options.why_untrackable(self.link_flags, is_link=True)

    def true_cause(self, problem: Problem) -> Problem:
        """Return the problem, or its cause if that is known.

        A C source that was compiled as C++ fails in ways that say nothing of that, and so does another ABI.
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
    """Return the first target that the compiler really honours and that runs on any `cpu`, and why not each one before
    it.
    """
    rejections: dict[str, Problem] = {}
    for trial in trials:
        if not (problem := _why_not(spec, command, trial, cpu)):
            return trial, tuple(rejections.values())
        rejections[trial.target.name] = problem.about(trial.target.name)
    summary, found = f"cannot build {spec.name}", [f"not {problem}" for problem in rejections.values()]
    # The last target asks least of the compiler, so what stopped that one is the thing to mend.
    last = list(rejections.values())[-1]
    if last.kind is Kind.UNEXPLAINED:
        needed = f"a compiler that builds exactly {' or '.join(rejections)}"
        fix = "set CXX to a working compiler for that target"
        raise OpBuildError(
            summary, needed, found, f"{fix}, or correct {spec.terms.flags}" if spec.asked_target else fix
        )
    raise OpBuildError(summary, last.needed, found, last.fix_in(spec.terms))
