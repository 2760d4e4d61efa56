"""Runs the commands of one package: its compiles through the object core, and the others as they are."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Problem, Terms
from opbuild.base.system import children, stamps, tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects import batch, progress
from opbuild.cache.objects.command import Checkout, Command, Result, Workspace
from opbuild.cache.store import header_room, logs, places, size_limit
from opbuild.errors import OpBuildError
from opbuild.packages import channel, project
from opbuild.packages.setup_py import mends, workspaces
from opbuild.packages.setup_py.capture import Step
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

_C_OR_CXX = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")
_TERMS = Terms(
    enable_intrinsics="set `CPPFLAGS=-march=native` on a CPU that has them",
    flags="the package's flags",
    force_header="set `CPPFLAGS='-include {}' NVCC_APPEND_FLAGS='-include {}'`",
)


class _Made(NamedTuple):
    """A compile that has run. Two extensions may compile one source to one path, so each has a private output."""

    result: Result | OpBuildError
    private_output: str
    output: Path
    own_files: stamps.Stamps  # the script may rewrite one before the object is due


class Steps:
    """Serves one run of BuildExtension, which has the private `folder`."""

    def __init__(self, label: str, root: Path, checkout: Checkout, folder: Path) -> None:
        self._label, self._root, self._cache = label, root, places.writable()
        self._bare = Workspace(folder, label, (), "", self._cache, bases=(str(root),), checkout=checkout)
        self._mender, self._numbers = mends.Mender(label), itertools.count()
        self._words: dict[Step, Words] = {}
        self._made: dict[Step, _Made] = {}
        self._log: list[str] = []
        self._were_reused: list[bool] = []
        (folder / "scratch").mkdir()

    @property
    def tally(self) -> channel.Built:
        return channel.Built(self._label, self._were_reused.count(False), self._were_reused.count(True))

    def _compile_in(self, step: Step) -> Command | None:
        """Return the step's compile, if the core can track it."""
        words = self._words[step]
        if not (command := replace(self._bare, runs_in=step.cwd).parse(words)):
            return None
        if mends.is_for_nvcc(words):
            return command if command.is_cuda else None
        after_input = words[words.index(command.input) :]  # where -x would mean something else than before it
        return (
            command if command.input.endswith(_C_OR_CXX) and not any(w.startswith("-x") for w in after_input) else None
        )

    def _make_all(self, workspace: Workspace) -> dict[Command, Result | OpBuildError]:
        ours, limit = channel.current(), settings.cache_max_size()
        shown, before = (
            progress.Progress(self._label, len(workspace.commands), ours.say),
            progress.done_in(workspace.folder),
        )

        def watch(printed: bytes) -> None:
            for note in re.findall(r"(?m)^opbuild: (.*)", os.fsdecode(printed)):
                ours.say(note)
            compiled, reused = progress.done_in(workspace.folder)
            shown.update(compiled - before[0], reused - before[1])

        header_room.give_way(self._cache, limit)
        try:
            with children.Python(tools.environment(), own_folder=workspace.folder) as child:
                child.watch(watch)
                return child.call(batch.make_all, workspace)
        except children.ChildFailed as failure:
            self._log.append(failure.output)
            raise self._error(failure.problem.about("the build process"), "") from None
        finally:
            shown.clear()
            size_limit.enforce(self._cache, limit)

    def compile_ahead(self, steps: Sequence[Step]) -> None:
        """Make the objects of these steps in parallel, and keep them for `run`. It stops early at a failure."""
        new = [step for step in dict.fromkeys(steps) if step not in self._words]
        self._words.update(zip(new, self._mender.mended(new), strict=True))
        wanted = {step: command for step in steps if step not in self._made and (command := self._compile_in(step))}
        for cwd in dict.fromkeys(step.cwd for step in wanted):
            private = {
                step: command._replace(output=f"{self._bare.folder}/unit{next(self._numbers)}.o")
                for step, command in wanted.items()
                if step.cwd == cwd
            }
            outputs = {command.output: cwd / wanted[step].output for step, command in private.items()}
            leaving = (each.output for each in private.values() if options.any_has(Trait.LEAVES_FILES, each.compiler))
            bare = replace(self._bare, runs_in=cwd, lasting_outputs={each: str(outputs[each]) for each in leaving})
            for output in outputs.values():
                output.parent.mkdir(parents=True, exist_ok=True)
            workspace = workspaces.for_commands(bare, list(private.values()), self._mender.cuda)
            project.current().cpu_features |= workspaces.cpu_features(workspace)
            results = self._make_all(workspace)
            for step, command in private.items():
                if command in results:
                    read = getattr(results[command], "dependencies", None)
                    own_files = stamps.take(read.listed if read else ())
                    self._made[step] = _Made(results[command], command.output, outputs[command.output], own_files)

    def _error(self, problem: Problem, printed: str) -> OpBuildError:
        log = logs.keep(self._cache, self._label, "".join(self._log))
        found = diagnose.findings(printed, problem, lambda path: path.startswith(f"{self._root}/"))
        return problem.error(f"cannot build {self._label}", found=found, log=log, terms=_TERMS)

    def _show(self, result: Result) -> None:
        """Print the command and its output, as ninja would, and raise if it has failed."""
        line = shlex.join(result.words) + ("  # reused from an earlier build" if result.was_reused else "")
        self._log.append(f"{line}\n{result.printed}")
        if result.problem:
            raise self._error(result.problem, result.printed)
        print(self._log[-1].encode(errors="replace").decode(), end="", flush=True)

    def run_as_it_is(self, step: Step) -> None:
        words = self._words.get(step, step.words)
        variables = tools.environment() if step in self._words else settings.environment()
        answer = children.run(words, variables, cwd=step.cwd, timeout=math.inf)
        self._show(Result(words, answer.output, answer.problem))

    def run(self, steps: Sequence[Step]) -> None:
        """Leave the outputs of these steps where torch expects them, or raise the first failure."""

        def raise_any_failure() -> None:
            for result in (self._made[step].result for step in steps if step in self._made):
                if isinstance(result, OpBuildError):
                    raise result
                if result.problem:
                    self._show(result)

        for step in steps:
            if step in self._made and stamps.first_change(self._made[step].own_files):
                del self._made[step]
        raise_any_failure()
        self.compile_ahead(steps)
        raise_any_failure()
        for step in dict.fromkeys(steps):
            if made := self._made.pop(step, None):  # a header may change before the same command comes again
                assert isinstance(made.result, Result)
                shutil.copyfile(made.private_output, made.output)
                self._show(made.result)
                self._were_reused.append(made.result.was_reused)
            else:
                self.run_as_it_is(step)
