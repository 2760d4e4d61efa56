"""Pure planning: from what the probes found to one target, its exact flags and the build key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opbuild import digest
from opbuild.errors import OpBuildError
from opbuild.probe import compiler
from opbuild.probe.compiler import Command, Trial
from opbuild.probe.toolkit import Toolkit
from opbuild.spec import OpSpec, Recipe
from opbuild.targets import gpu, macros
from opbuild.targets.cpu import CpuTarget


@dataclass(frozen=True)
class CudaChoice:
    toolkit: Toolkit
    archs: tuple[gpu.CudaArch, ...]
    reasons: tuple[str, ...] = ()
    user_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    op: str
    spec: OpSpec
    source_digest: str
    abi: str  # empty for a plain C library
    command: Command
    trial: Trial
    cuda: CudaChoice | None
    search_paths: Mapping[str, str]
    reasons: tuple[str, ...]

    @property
    def target(self) -> CpuTarget:
        return self.trial.target

    @property
    def archs(self) -> tuple[gpu.CudaArch, ...]:
        return self.cuda.archs if self.cuda else ()

    @property
    def cuda_version(self) -> gpu.Version:
        return self.cuda.toolkit.version if self.cuda else (0, 0)

    @property
    def label(self) -> str:
        return gpu.label(self.archs) or self.target.name

    @property
    def tools(self) -> str:
        host = compiler.describe(self.command, self.trial.macros)
        return f"{self.cuda.toolkit} and {host}" if self.cuda else host

    @property
    def cxx_flags(self) -> tuple[str, ...]:
        macro = (f"-D{self.target.simd_macro}",) if self.spec.wants_simd_macro else ()
        return (*self.spec.cxx_flags, *self.trial.flags, *macro)

    @property
    def nvcc_flags(self) -> tuple[str, ...]:
        if not self.cuda:
            return ()
        host = (f"-Xcompiler={flag}" for flag in self.trial.flags)
        return (*self.cuda.user_flags, *self.spec.nvcc_flags, *host, *gpu.gencode(self.archs))

    @property
    def key_inputs(self) -> dict[str, Any]:
        """No paths and no times. The macros stand for the compiler, and for whatever its wrapper adds."""
        stable = {name: value for name, value in self.trial.macros.items() if name not in ("__DATE__", "__TIME__")}
        return {
            "sources": self.source_digest,
            "target": self.target.name,
            "target_flags": [*self.trial.flags, *gpu.gencode(self.archs)],
            "compiler": compiler.version(self.trial.macros),
            "compiler_macros": digest.of_value(stable),
            "nvcc": self.cuda.toolkit.build if self.cuda else "",
            "abi": self.abi,
            "environment": digest.of_value(
                [
                    dict(self.search_paths),
                    [word for word in self.command if word.startswith("-")],
                    self.cuda.user_flags if self.cuda else (),
                ]
            ),
        }

    @property
    def key(self) -> str:
        return digest.of_value([self.op, self.key_inputs])


def choose_target(recipe: Recipe, command: Command, trials: Iterable[Trial]) -> tuple[Trial, tuple[str, ...]]:
    """The first target that the compiler really honours, and why not each one before it."""
    reasons: list[str] = []
    names, fix = [], ""
    for trial in trials:
        target = trial.target
        who = compiler.describe(command, trial.macros)
        if beyond := recipe.spec_for(target).features - target.features:
            reason = f"the op's own flags ask for {', '.join(f'-m{feature}' for feature in sorted(beyond))}"
            fix = fix or "drop that flag, and mark the functions that need it with __attribute__((target(...)))"
        elif trial.problem:
            reason = f"{who}: {trial.problem}"
        elif reason := macros.why_not_honoured(target, trial.macros, exact_math=not recipe.uses_torch):
            reason = f"{who} {reason}"
        else:
            return trial, tuple(reasons)
        names.append(target.name)
        reasons.append(f"not {target.name}: {reason}")
    raise OpBuildError(
        f"cannot build {recipe.name}",
        needed=f"a compiler that builds exactly {' or '.join(names)}",
        found=reasons,
        fix=fix or "set CXX to a working compiler for that target, without a wrapper that forces flags",
    )
