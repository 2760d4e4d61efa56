"""Pure planning: from what the probes found to one target, its exact flags and the build key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbuild import diagnose
from opbuild.compile.cuda_choice import CudaChoice
from opbuild.errors import OpBuildError, shorten
from opbuild.ops import digest, flags
from opbuild.ops.definition import BuildInputs, NvrtcInputs, OpDefinition
from opbuild.probe import compiler, tools
from opbuild.probe.compiler import Command, Trial
from opbuild.probe.cpu import Cpu
from opbuild.probe.nvrtc import Nvrtc
from opbuild.probe.toolkit import Toolkit
from opbuild.problems import Kind, Problem
from opbuild.targets import gpu, macros
from opbuild.targets.cpu import CpuTarget


@dataclass(frozen=True)
class Plan:
    """Everything that one build will do, and why nothing better."""

    definition: OpDefinition
    inputs: BuildInputs
    source_digest: str
    abi: str  # empty if the op is built without torch's and Python's headers
    command: Command  # the host compiler
    trial: Trial
    cuda: CudaChoice | None
    search_paths: Mapping[str, str]
    rejections: tuple[Problem, ...]  # against each better target, and each tool that was passed over

    @property
    def op(self) -> str:
        return self.definition.name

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
        """Which of the op's flags are overruled, and why."""
        standard = self.inputs.oldest_standard
        too_old = flags.standards_before(standard, (*self.inputs.cxx_flags, *self.inputs.nvcc_flags))
        why = f"gives way to C++{standard}, which this torch's headers are written for"
        return tuple(dict.fromkeys((*self.inputs.notes, *(f"{flag} {why}" for flag in too_old))))

    @property
    def sources(self) -> tuple[Path, ...]:
        return self.nvrtc_inputs.host_sources if self.nvrtc_inputs else self.inputs.sources

    @property
    def cxx_flags(self) -> tuple[str, ...]:
        simd = (f"-D{self.target.simd_macro}",) if self.inputs.wants_simd_macro and self.target.simd_macro else ()
        # NVRTC tells the device code its version, and the host code must size a launch's argument alike.
        version = (f"-DOPBUILD_CUDA_MAJOR={self.cuda_version[0]}",) if self.nvrtc else ()
        own = flags.without_standards_before(self.inputs.oldest_standard, self.inputs.cxx_flags)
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
        own = flags.without_standards_before(self.inputs.oldest_standard, self.inputs.nvcc_flags)
        return (*self.cuda.user_flags, *own, *self._site_headers, *host, *self.cuda.flags)

    @property
    def nvrtc_flags(self) -> tuple[str, ...]:
        """NVRTC runs once for each architecture, with that one's option added."""
        return self.nvrtc_inputs.flags if self.nvrtc_inputs else ()

    @property
    def link_flags(self) -> tuple[str, ...]:
        if self.nvrtc_inputs:
            return self.nvrtc_inputs.link_flags
        site = (flag for folder in self.inputs.site_library_dirs for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}"))
        return (*self.inputs.link_flags, *site)

    @property
    def key_inputs(self) -> dict[str, Any]:
        """No paths and no times. The macros stand for the compiler, and for whatever its wrapper adds."""
        stable = {name: value for name, value in self.trial.macros.items() if name not in ("__DATE__", "__TIME__")}
        flags_in_cxx = [word for word in self.command if word.startswith("-")]
        environment = [dict(self.search_paths), flags_in_cxx, self.cuda.user_flags if self.cuda else ()]
        inputs = {
            "sources": self.source_digest,
            "target": self.target.name,
            "target_flags": [*self.trial.flags, *(self.cuda.flags if self.cuda else ())],
            "compiler": compiler.version(self.trial.macros),
            "compiler_macros": digest.of_value(stable),
            "nvcc": self.toolkit.build if self.toolkit else "",
            "abi": self.abi,
            "environment": digest.of_value(environment),
        }
        where_they_apply = {
            "nvrtc": gpu.dotted(self.cuda_version) if self.nvrtc else "",
            "cpu": self.trial.cpu_model,
            "cuda_home": self.inputs.cuda_home and digest.of_value(self.inputs.cuda_home),
        }
        return inputs | {name: value for name, value in where_they_apply.items() if value}

    @property
    def tools_inputs(self) -> dict[str, Any]:
        """All that an object depends on besides its command and its files.

        A wrapper may spoil code without a trace in the macros, and its objects must not outlive it.
        """
        inputs = {name: value for name, value in self.key_inputs.items() if name != "sources"}
        return inputs | {"programs": tools.file_identity(self.command)}

    def true_cause(self, problem: Problem) -> Problem:
        """A C source that was compiled as C++ fails in ways that say nothing of that, and so does another ABI."""
        if problem.kind is Kind.SYMBOL:
            name = diagnose.demangled(problem.subject)
            problem = Problem(Kind.SYMBOL, shorten(problem.text.replace(problem.subject, name)), name)
            old_abi = "-D_GLIBCXX_USE_CXX11_ABI=0"
            if old_abi in (*self.cxx_flags, *self.nvcc_flags) and "::" in name:
                return Problem(Kind.OTHER_STRING_ABI, problem.text, old_abi)
        for source in (source for source in self.sources if source.suffix == ".c"):
            if problem.kind is Kind.SYMBOL or (problem.kind is Kind.UNEXPLAINED and f"{source}:" in problem.text):
                return Problem(Kind.C_SOURCE, problem.text, source.name)
        return problem

    @property
    def key(self) -> str:
        return digest.of_value([self.op, self.key_inputs])


def _why_not(definition: OpDefinition, command: Command, trial: Trial, cpu: Cpu | None) -> Problem | None:
    who, target = compiler.describe(command, trial.macros), trial.target
    if trial.problem:
        return trial.problem.about(who)
    exact_math, may_exceed = definition.exact_math, trial.may_exceed
    if reason := macros.why_not_honoured(target, trial.macros, exact_math=exact_math, may_exceed=may_exceed):
        return Problem(Kind.FORCED_FLAGS, f"{who} {reason}")
    if cpu and (reason := cpu.why_not_runnable(target.machine, trial.features, trial.cpu_model)):
        return Problem(Kind.CPU_LACKS, reason)
    return None


def choose_target(
    definition: OpDefinition, command: Command, trials: Iterable[Trial], cpu: Cpu | None
) -> tuple[Trial, tuple[Problem, ...]]:
    """The first target that the compiler really honours and that runs on any `cpu`, and why not each one before it."""
    rejections: dict[str, Problem] = {}
    for trial in trials:
        if not (problem := _why_not(definition, command, trial, cpu)):
            return trial, tuple(rejections.values())
        rejections[trial.target.name] = problem.about(trial.target.name)
    summary, found = f"cannot build {definition.name}", [f"not {problem}" for problem in rejections.values()]
    # The last target asks least of the compiler, so what stopped that one is the thing to mend.
    last = list(rejections.values())[-1]
    if last.kind is Kind.UNEXPLAINED:
        needed = f"a compiler that builds exactly {' or '.join(rejections)}"
        fix = "set CXX to a working compiler for that target"
        raise OpBuildError(
            summary, needed, found, f"{fix}, or correct {definition.terms.flags}" if definition.asked_target else fix
        )
    raise OpBuildError(summary, last.needed, found, last.fix_in(definition.terms))
