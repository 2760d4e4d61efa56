"""Finds C++ compilers, and tests what a compiler really does with a CPU target's flags."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import programs, tools
from opbuild.base.targets import features, macros
from opbuild.base.targets.cpu import CpuTarget
from opbuild.errors import OpBuildError
from opbuild.toolchain import cpu

Words = tuple[str, ...]

FIX_INSTALL = "install g++ (apt install g++, or conda install cxx-compiler), set CXX, or use a prebuilt wheel"


@dataclass(frozen=True)
class Trial:
    """The result of trying a CPU target on a compiler: the flags used, and the predefined macros or the failure."""

    target: CpuTarget
    flags: tuple[str, ...]
    macros: macros.Macros
    problem: Problem | None = None
    may_exceed: bool = False  # whether the op's own flags may enable features beyond the target's
    features_for_nvcc: frozenset[str] = frozenset()  # the features that the op's flags for nvcc's host compiler enable
    cpu_model: str = ""  # Set only if the flags depend on this CPU's model, as -march=native does.

    @property
    def features(self) -> frozenset[str]:
        return self.target.features | macros.features_of(self.macros) | self.features_for_nvcc


def require(op: str) -> Words:
    if command := programs.cxx():
        return command
    found, fix = f"none of {', '.join(programs.USUAL_COMPILERS)} on PATH", FIX_INSTALL
    if chosen := settings.text("CXX"):
        found = f"CXX={chosen}, which is not a program"
        fix = "correct CXX, or set `CXX=` to get the usual compiler" if alternatives() else fix
    raise OpBuildError(f"cannot build {op}", "a C++17 compiler", found, fix)


def alternatives() -> list[Words]:
    """Return fallbacks for nvcc's host compiler: on PATH g++, each g++-N from the newest, then clang++ likewise."""
    names = set()
    for folder in os.get_exec_path():
        if os.path.isdir(folder) and os.access(folder, os.R_OK):
            names |= {name for name in os.listdir(folder) if re.fullmatch(r"(g|clang)\+\+(-[0-9]+)?", name)}
    ordered = sorted(names, key=lambda name: (name[0] != "g", -int(name.partition("-")[2] or 999)))
    return [command for name in [*ordered, "/usr/bin/g++"] if (command := programs.located((name,)))]


def describe(command: Words, defined: macros.Macros | None = None) -> str:
    name = shlex.join((os.path.basename(command[0]), *command[1:]))
    return f"{name} ({version(defined)})" if defined else name


def version(defined: macros.Macros) -> str:
    if "__clang__" in defined:
        return "clang " + ".".join(defined.get(f"__clang_{part}__", "?") for part in ("major", "minor", "patchlevel"))
    return "gcc " + ".".join(defined.get(f"__GNUC{part}__", "?") for part in ("", "_MINOR", "_PATCHLEVEL"))


def distinct(commands: Iterable[Words | None]) -> list[Words]:
    """Return the compilers in order, without duplicates. A symlink to an earlier compiler is a duplicate."""
    by_program: dict[object, Words] = {}
    for command in filter(None, commands):
        by_program.setdefault((os.path.realpath(command[0]), command[1:]), command)
    return list(by_program.values())


def predefined(command: Words) -> macros.Macros:
    """Return the compiler's predefined macros, except __DATE__ and __TIME__."""
    defined = macros.parse(tools.ask([*command, "-x", "c++", "-dM", "-E", os.devnull]).output)
    return without_the_time(defined)


def without_the_time(defined: macros.Macros) -> macros.Macros:
    return {name: value for name, value in defined.items() if name not in ("__DATE__", "__TIME__")}


def parts(command: Words) -> list[str]:
    """Return the assembler, the compiler proper and the linker. Each can be upgraded without the compiler's driver."""
    answers = (tools.ask([*command, f"-print-prog-name={name}"]) for name in ("as", "cc1plus", "ld"))
    return [answer.output.strip().splitlines()[-1] for answer in answers if answer.output.strip()]


def _attempt(command: Words, target: CpuTarget, before: Words, flags: Words) -> Trial:
    start = (*command, *before, *flags, "-x", "c++")
    answer = tools.ask([*start, "-dM", "-E", os.devnull])
    defined = macros.parse(answer.output)
    problem = answer.problem
    if not problem and "__cplusplus" not in defined:
        problem = Problem(Kind.UNEXPLAINED, "does not answer as a C++ compiler does")
    problem = problem or tools.ask([*start, "-pipe", "-c", "-", "-o", os.devnull], stdin=target.trial).problem
    return Trial(target, flags, defined, problem)


def _try_exactly(command: Words, target: CpuTarget, op_flags: Words, *, may_exceed: bool) -> Trial:
    """Try the target's flags, or else a flag for each feature. Turn off extra features unless `may_exceed` is set."""
    trial = _attempt(command, target, op_flags, target.flags)
    if trial.problem and target.features and target.spelled_out:
        spelled = _attempt(command, target, op_flags, target.spelled_out)
        # If both attempts fail, prefer a temporary failure, so that no lasting limit of the compiler is recorded.
        if not spelled.problem or (trial.problem.kind.is_lasting and not spelled.problem.kind.is_lasting):
            trial = spelled
    extra = (trial.features - target.features) & features.OF_X86
    if extra and not (trial.problem or may_exceed) and target.machine == "x86_64":
        # -mno-<feature> overrides -march in any order, so it also works if a wrapper appends its own -march.
        off = tuple(f"-mno-{feature}" for feature in sorted(extra))
        overridden = _attempt(command, target, op_flags, trial.flags + off)
        if not (overridden.problem and overridden.problem.kind.is_lasting):
            trial = overridden
    return trial


def try_target(
    command: Words, target: CpuTarget, op_flags: Words, *, for_nvcc: Words = (), may_exceed: bool = False
) -> Trial:
    """Test whether the compiler builds this target, and with which CPU features.

    `op_flags` are the op's flags that affect code generation. `for_nvcc` are the same for nvcc's host compiler.
    """
    may_exceed |= target.is_as_asked
    trial = replace(_try_exactly(command, target, op_flags, may_exceed=may_exceed), may_exceed=may_exceed)
    if may_exceed and (for_nvcc or target.nvcc_flags) and not trial.problem:
        of_host = _attempt(command, target, for_nvcc, target.nvcc_flags)
        trial = replace(trial, problem=of_host.problem, features_for_nvcc=of_host.features)
    depends_on_model = target.is_native
    if (cannot_be_probed := trial.features - features.KNOWN) and not depends_on_model:
        depends_on_model = cannot_be_probed <= _attempt(command, target, (), ("-march=native",)).features
    return replace(trial, cpu_model=cpu.probe().model) if depends_on_model else trial
