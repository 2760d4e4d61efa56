"""Makes the object of one command: reuses a stored object, or else waits for a slot, compiles and stores."""

from __future__ import annotations

import functools
import math
import shutil
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import children
from opbuild.cache.deps.folders import HEADER
from opbuild.cache.deps.recorder import Files
from opbuild.cache.deps.tracker import Tracker, named_in
from opbuild.cache.objects import costs, cuda_threads, progress
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.costs import Cost
from opbuild.cache.objects.dependency_finder import DependencyFinder
from opbuild.cache.objects.scheduler import Scheduler
from opbuild.cache.objects.stored import StoredObjects
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store.manifest import SPLIT_COMPILE
from opbuild.errors import OpBuildError, SourcesChanged, logger
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

if TYPE_CHECKING:
    from opbuild.cache.objects.fast.compiler import FastCompiler

# The first estimate of a compile's memory in bytes. The key is True for CUDA and for users of _HEAVY_LIBRARIES.
_FIRST_GUESSES = {True: 2 << 30, False: 256 << 20}
_HEAVY_LIBRARIES = {"torch", "aten", "pybind11"}


def not_stored(label: str, source: object) -> OpBuildError:
    """Return the error for a package's source that would have to be compiled under OPBUILD_NO_COMPILE."""
    summary = f"{label} must be compiled, and OPBUILD_NO_COMPILE is set"
    needed = "each of its objects in the cache or in OPBUILD_PATH, from the same sources, flags, torch and compilers"
    fix = "name a cache that has them in OPBUILD_PATH, or run this command with `OPBUILD_NO_COMPILE=0`"
    return OpBuildError(summary, needed, f"no such object of {source}", fix)


class Core:
    """The maker of one workspace's objects. Each command has its own thread, in a child process of opbuild's."""

    def __init__(self, workspace: Workspace, scheduler: Scheduler) -> None:
        self.workspace, self._scheduler = workspace, scheduler
        self._finder, self._guesses = DependencyFinder(workspace), dict(_FIRST_GUESSES)
        self._unannounced, self._announcing = workspace.commands, threading.Lock()
        scheduler.share_machine(workspace.cache, is_package=bool(workspace.checkout))

    @functools.cached_property
    def _fast(self) -> FastCompiler:
        from opbuild.cache.objects.fast.compiler import FastCompiler  # imported late: opbuild's kernels do not need it

        return FastCompiler(self.workspace, self._run_compile, self.run)

    def _tell(self, kind: str, command: Command, seconds: float | None = None) -> None:
        event = progress.Compile(str(self.workspace.cwd / command.output), command.source.name, seconds)
        progress.note_compile(self.workspace.folder, kind, event)

    def _announce_commands(self) -> None:
        """Give the commands that are known in advance to the scheduler and to the display, once."""
        with self._announcing:
            commands, self._unannounced = self._unannounced, ()
            expected = {command: costs.expected(self.workspace, command) for command in commands}
            for command, cost in expected.items():
                self._tell(progress.PLANNED, command, cost.seconds if cost.peak else None)
            if expected:
                self._scheduler.expect({each.output: Job(cost.seconds, 0) for each, cost in expected.items()})

    def make(self, command: Command) -> CommandResult:
        """Write the command's object, or return a result with a problem. Raise SourcesChanged if an input changes."""
        self._announce_commands()
        try:
            stored = self._stored_for(command)
            if stored and (reused := stored.fetch()):
                return reused
            if self.workspace.checkout and settings.no_compile():
                raise not_stored(self.workspace.label, command.source.name)
            if not stored:
                return self._compile_and_keep(command, None)
            with stored.lock(self._scheduler.is_working):  # another build may store the object meanwhile
                return stored.fetch() or self._compile_and_keep(command, stored)
        finally:
            self._scheduler.forget(command.output)
            self._tell(progress.ENDED, command)

    def _stored_for(self, command: Command) -> StoredObjects | None:
        """Return the command's stored objects, or None if this compile cannot be cached."""
        flags = command.compiler
        if self._is_generated(command) or options.any_has(Trait.LEAVES_FILES, flags):
            return None
        inputs = self._finder.inputs_of(command)
        return None if options.why_untrackable(flags) else StoredObjects(self.workspace, command, inputs)

    def _is_generated(self, command: Command) -> bool:
        return command.source.parent == self.workspace.folder

    def _compile_and_keep(self, command: Command, stored: StoredObjects | None) -> CommandResult:
        """Compile when the scheduler gives a slot. A compile that is killed for memory runs once more, alone."""
        workspace, inputs = self.workspace, self._finder.inputs_of(command)
        tracker = Tracker(inputs, workspace.owners)
        tracker.look_ahead(HEADER, named_in(inputs.cxx_flags))
        is_on_torch = not _HEAVY_LIBRARIES.isdisjoint(tracker.files.scanner.first_parts)
        is_heavy, cost = command.is_cuda or is_on_torch, costs.expected(workspace, command)
        job = cuda_threads.job_for(workspace, command, cost.seconds, cost.peak or self._guesses[is_heavy])
        queued = functools.partial(self._tell, progress.QUEUED, command)

        with self._scheduler.slot(job, command.output, queued) as cores:
            result = self._compile_on(cores, command, cost, tracker.files if is_on_torch else None)
            self._guesses[is_heavy] = max(self._guesses[is_heavy], result.peak)
            if not (result.problem and result.problem.kind is Kind.MEMORY):
                return self._finish(command, result, tracker, stored)
            self._scheduler.note_a_kill()
        op, name = workspace.label, command.source.name
        logger.warning("opbuild: %s: %s seems to lack memory, so it is compiled again, alone", op, name)
        with self._scheduler.slot(Job(job.seconds, math.inf), command.output, queued):
            return self._finish(command, self._compile_on(1, command, cost), tracker, stored)

    def _compile_on(self, cores: int, command: Command, cost: Cost, files: Files | None = None) -> CommandResult:
        """Compile, and remember the cost. Pass `files` for a source on heavy headers, which has quicker commands."""
        started, at_once = time.monotonic(), min(cores, command.architectures)
        self._tell(progress.STARTED, command, cost.seconds / at_once if cost.peak else None)
        threaded = cuda_threads.on_cores(command, cores)
        if lasting := self.workspace.lasting_outputs.get(command.output):  # tools name extra files after the object
            result = self.run((*threaded.words[:-1], lasting))
            if not result.problem:
                shutil.move(lasting, self.workspace.cwd / command.output)
        else:
            result = self._fast.compile(threaded, files) if files else self._run_compile(threaded)
        if not result.problem:
            costs.remember(self.workspace, command, Cost((time.monotonic() - started) * at_once, result.peak))
        return result._replace(is_split=cores // at_once > 1)

    def _finish(
        self, command: Command, result: CommandResult, tracker: Tracker, stored: StoredObjects | None
    ) -> CommandResult:
        """Find what a compile has read, and store its object. After a failure, let no waiting command take the slot."""
        if result.problem:
            self._scheduler.cancel_requests()
        if result.problem or self._is_generated(command):
            return result
        try:
            dependencies = self._finder.after(command, tracker.files, result.dependencies)
            dependencies.shortcuts |= {SPLIT_COMPILE} if result.is_split else set()
            record, system = tracker.record(HEADER, dependencies), tracker.system_stamps(dependencies)
        finally:
            if changes := tracker.changes():  # a change also explains any error in reading a file
                raise SourcesChanged.during_build(self.workspace.label, *changes)
        if stored and not dependencies.holds_the_time:
            stored.keep(record, system, dependencies, result)
        return result._replace(dependencies=dependencies)

    def _run_compile(self, command: Command) -> CommandResult:
        return cuda_threads.run(self.workspace, self._scheduler, command, self.run)

    def run(self, words: Sequence[str], stdout_to: str = "") -> CommandResult:
        """Run a command with no cache and no tracking, as a link needs."""
        output, status, peak = children.run_measured(words, self.workspace.cwd, stdout_to)
        printed, place = self.workspace.with_real_paths(output), self.workspace.folder.parent
        problem = diagnose.from_output(printed, place, otherwise=diagnose.ending(status)) if status else None
        return CommandResult(tuple(words), printed, status, problem, peak=peak)
