"""Runs the commands of one package: compiles through the object cache, and other commands, such as links, directly."""

from __future__ import annotations

import itertools
import logging
import math
import re
import shlex
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem, Terms
from opbuild.base.system import children, stamps, tools
from opbuild.base.targets import gpu, macros
from opbuild.base.targets.gpu import CudaArch
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects import batch, service
from opbuild.cache.objects.command import Command, CommandResult, take_apart
from opbuild.cache.objects.progress import Progress
from opbuild.cache.objects.workspace import CheckoutUse, Workspace
from opbuild.cache.store import header_room, logs, places, size_limit
from opbuild.errors import OpBuildError
from opbuild.packages.build import PackageBuild
from opbuild.packages.channel import Built
from opbuild.packages.setup_py import mending
from opbuild.packages.setup_py.mending import Mender
from opbuild.toolchain import compiler, torch_build
from opbuild.toolchain.cuda import arch_mends
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

_TERMS = Terms(
    enable_intrinsics="set `CPPFLAGS=-march=native` on a CPU that has them",
    flags="the package's flags",
    force_header="set `CPPFLAGS='-include {}' NVCC_APPEND_FLAGS='-include {}'`",
    leave_out_arch="name only GPUs that are newer than {}, with `--cuda-arch LIST`",
)


class Step(NamedTuple):
    """One command as torch or setuptools wrote it, and where it would run."""

    words: Words
    cwd: Path


def steps_of_ninja(folder: Path) -> list[Step]:
    """Ask ninja for the commands of the build file in this folder, in an order in which they can run."""
    answer = children.run([tools.ninja(), "-t", "commands"], settings.environment(), cwd=folder)
    if answer.problem:
        raise answer.problem.error("ninja cannot read the build file that torch has written")
    return [Step(tuple(shlex.split(line)), folder) for line in answer.output.splitlines()]


class _Compiled(NamedTuple):
    """A finished compile whose object file has not yet been handed over to its extension."""

    result: CommandResult
    object: Path
    own_files: stamps.Stamps  # files that the compile read; the setup script may rewrite them before the object is used


def cpu_features_of(workspace: Workspace) -> set[str]:
    """Ask the compiler which features of the CPU the flags of the workspace's commands let it use."""
    questions = set()
    for command in workspace.commands:
        flags = re.split(r"[=,\s]+(?=-)|\0", "\0".join(command.compiler))  # also those within -Xcompiler
        questions.add((*workspace.host_of(command), *(flag for flag in flags if re.match(r"-m(?!axrreg|llvm)", flag))))
    return {feature for question in questions for feature in macros.features_of(compiler.predefined(question))}


class Steps:
    """Runs the steps of one BuildExtension. `folder` is a private folder for temporary files."""

    def __init__(self, build: PackageBuild, label: str, checkout_use: CheckoutUse, folder: Path) -> None:
        self._build, self._label, self._cache = build, label, places.writable()
        self._checkout_use, self._folder = checkout_use, folder
        self._mender, self._numbers = Mender(build, label), itertools.count()
        self._mended: dict[Step, Words] = {}
        self._compiled: dict[Step, _Compiled] = {}
        self._log: list[str] = []
        self._were_reused: list[bool] = []
        self._handed_over: set[CudaArch] = set()  # the architectures in objects that extensions have been given
        (folder / "scratch").mkdir()

    @property
    def tally(self) -> Built:
        return Built(self._label, self._were_reused.count(False), self._were_reused.count(True))

    def _workspace(self, cwd: Path) -> Workspace:
        torch = torch_build.probe()
        return Workspace(
            self._folder,
            self._label,
            self._mender.toolchain,
            self._cache,
            torch.header_folders,
            runs_in=cwd,
            checkout=self._build.root,
            checkout_use=self._checkout_use,
            lighter_headers=torch.folder if settings.fast_build() else None,
        )

    def _mend(self, steps: Sequence[Step]) -> None:
        new = [step for step in dict.fromkeys(steps) if step not in self._mended]
        self._mended.update(zip(new, self._mender.mended(new), strict=True))

    def _compile_in(self, step: Step) -> Command | None:
        """Return the step as a compile command for the object cache, or None if the cache cannot handle the step."""
        written = take_apart(self._mended[step], step.cwd)
        return written and self._workspace(step.cwd).command_for(written)

    def _relay(self, level: int, message: str) -> None:
        if level >= logging.WARNING:
            self._build.channel.say(message.removeprefix("opbuild: "))

    def _run_together(self, cwd: Path, commands: Collection[Command]) -> dict[Command, CommandResult]:
        workspace, limit = replace(self._workspace(cwd), commands=list(commands)), settings.cache_max_size()
        self._build.cpu_features |= cpu_features_of(workspace)
        shown = Progress(self._label, len(commands), self._build.channel.say)
        header_room.free_space(self._cache, limit)
        try:
            with children.Python(tools.environment(), own_folder=self._folder) as child:
                return service.run(child, workspace, batch.run_all, shown, log=self._relay)
        except children.ChildFailed as failure:
            self._log.append(failure.output)
            raise self._error(failure.problem.about("the build process"), "") from None
        finally:
            size_limit.enforce(self._cache, limit)

    def compile_all(self, steps: Sequence[Step], *, is_ahead: bool = False) -> None:
        """Compile these steps in parallel, and keep the results for `run`. After a failure, some may not be compiled.

        With `is_ahead`, objects get temporary paths, as two extensions may compile one source to one path.
        """
        self._mend(steps)
        by_folder: dict[Path, dict[Step, Command]] = {}
        for step in dict.fromkeys(steps):
            if step in self._compiled or not (command := self._compile_in(step)):
                continue
            if is_ahead and options.any_has(Trait.LEAVES_FILES, command.compiler):
                continue  # its extra outputs, such as .gcno files, would be named after the temporary object
            (step.cwd / command.output).parent.mkdir(parents=True, exist_ok=True)
            private = command._replace(output=f"{self._folder}/unit{next(self._numbers)}.o")
            by_folder.setdefault(step.cwd, {})[step] = private if is_ahead else command
        for cwd, commands in by_folder.items():
            results = self._run_together(cwd, dict.fromkeys(commands.values()))
            for step, command in commands.items():
                if result := results.get(command):
                    own_files = stamps.take(result.dependencies.listed if result.dependencies else ())
                    self._compiled[step] = _Compiled(result, cwd / command.output, own_files)
        if self._leave_out_old_gpus({step: each for found in by_folder.values() for step, each in found.items()}):
            self.compile_all(steps, is_ahead=is_ahead)

    def _too_old_for(self, command: Command, cwd: Path) -> list[CudaArch]:
        """Ask nvcc which of a failed command's architectures are too old for its source."""

        def compiles(archs: Sequence[CudaArch]) -> bool:
            self._build.channel.say(f"{self._label}: {command.source.name} fails, and is tried for {gpu.label(archs)}")
            words, output = mending.for_only(archs, command.compiler), f"{self._folder}/unit{next(self._numbers)}.o"
            trial = command._replace(compiler=words, output=output)
            return not self._run_together(cwd, [trial])[trial].problem

        archs = self._mender.archs_of(command.compiler)
        return arch_mends.too_old(archs, compiles) if archs else []

    def _leave_out_old_gpus(self, tried: dict[Step, Command]) -> bool:
        """Shorten the default list, and return True, if a compile has failed for an old architecture in that list.

        In any other list, or once an extension has code for that architecture, the failure's advice names the entry.
        """
        step = next((step for step in tried if step in self._compiled and self._compiled[step].result.problem), None)
        if not step:
            return False
        command, failed = tried[step], self._compiled[step]
        assert failed.result.problem
        if failed.result.problem.kind is not Kind.UNEXPLAINED or not (old := self._too_old_for(command, step.cwd)):
            return False
        if not self._mender.has_default_list(command.compiler) or self._handed_over.intersection(old):
            entries = " or ".join(str(arch._replace(ptx=False, cubin=True)) for arch in old)
            problem = failed.result.problem._replace(kind=Kind.NEWER_GPU, subject=entries)
            self._compiled[step] = failed._replace(result=failed.result._replace(problem=problem))
            return False
        self._mender.leave_out(old, command.source.name)
        before, self._mended = self._mended, {}
        self._mend(list(before))
        self._compiled = {step: each for step, each in self._compiled.items() if self._mended[step] == before[step]}
        return True

    def _terms_for(self, problem: Problem) -> Terms:
        """Return the advice's phrases, which name the user's own list if an architecture in that list has failed."""
        if problem.kind is not Kind.NEWER_GPU:
            return _TERMS
        named = self._build.request.cuda_archs
        setting = "--cuda-arch" if named else "TORCH_CUDA_ARCH_LIST"
        listed = " ".join(map(str, named)) or self._build.users_arch_list
        is_listed = any(entry in listed for entry in problem.subject.split(" or "))
        return _TERMS._replace(leave_out_arch=f"in {setting}, name only GPUs newer than {{}}") if is_listed else _TERMS

    def _error(self, problem: Problem, printed: str) -> OpBuildError:
        log = logs.keep(self._cache, self._label, "".join(self._log))
        found = diagnose.findings(printed, problem, lambda path: path.startswith(f"{self._build.root}/"))
        return problem.error(f"cannot build {self._label}", found=found, log=log, terms=self._terms_for(problem))

    def _show(self, result: CommandResult, cwd: Path) -> None:
        """Print the command and its output, as ninja would, and raise if it has failed."""
        self._log.append(f"{result.line}\n{result.printed}")
        if result.problem:
            raise self._error(mending.explained(result.problem, result.words, cwd), result.printed)
        print(self._log[-1].encode(errors="replace").decode(), end="", flush=True)

    def _raise_any_failure(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step in self._compiled and self._compiled[step].result.problem:
                self._show(self._compiled[step].result, step.cwd)

    def run_as_it_is(self, step: Step) -> None:
        words = self._mended.get(step) or self._mender.mended_link(step.words, step.cwd)
        variables = tools.environment() if step in self._mended else settings.environment()
        answer = children.run(words, variables, cwd=step.cwd, timeout=math.inf)
        self._show(CommandResult(words, answer.output, problem=answer.problem), step.cwd)
        self._handed_over.update(self._mender.archs_of(words) if step in self._mended else ())

    def run(self, steps: Sequence[Step]) -> None:
        """Leave the outputs of these steps where torch expects them, or raise the first failure.

        Only consecutive compiles run in parallel, as any other command may write a file that a later compile reads.
        """
        self._mend(steps)
        stretches = itertools.groupby(dict.fromkeys(steps), lambda step: bool(self._compile_in(step)))
        try:
            for number, (are_compiles, stretch) in enumerate(stretches):
                if are_compiles and number:
                    self._compiled.clear()  # the commands that just ran may have changed these objects' inputs
                if are_compiles:
                    self._compile_and_take(list(stretch))
                else:
                    for step in stretch:
                        self.run_as_it_is(step)
        finally:
            for step in steps:  # a header, a response file or a variable may change before the same command comes again
                self._mended.pop(step, None)
                self._compiled.pop(step, None)

    def _compile_and_take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step in self._compiled and stamps.first_change(self._compiled[step].own_files):
                del self._compiled[step]
        self._raise_any_failure(steps)
        self.compile_all(steps)
        self._raise_any_failure(steps)
        for step in steps:
            if (compiled := self._compiled.get(step)) and (command := self._compile_in(step)):
                shutil.move(compiled.object, step.cwd / command.output)
                self._show(compiled.result, step.cwd)
                self._handed_over.update(self._mender.archs_of(command.compiler))
                self._were_reused.append(compiled.result.was_reused)
            else:
                self.run_as_it_is(step)
