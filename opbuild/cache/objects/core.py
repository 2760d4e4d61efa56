"""Makes the object of one command: reuses a stored object, or else waits for a slot, compiles and stores."""

from __future__ import annotations

import functools
import math
import os
import re
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import children
from opbuild.base.targets import gpu
from opbuild.cache.deps.folders import HEADER
from opbuild.cache.deps.recorder import Files
from opbuild.cache.deps.tracker import Tracker, named_in
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.dependency_finder import DependencyFinder
from opbuild.cache.objects.progress import Activity
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.objects.stored import StoredObjects
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import SourcesChanged, logger
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

if TYPE_CHECKING:
    from opbuild.cache.objects.fast.compiler import FastCompiler

# The first estimate of a compile's memory in bytes. The key is True for CUDA and for users of _HEAVY_LIBRARIES.
_FIRST_GUESSES = {True: 2 << 30, False: 256 << 20}
_HEAVY_LIBRARIES = {"torch", "aten", "pybind11"}


def _threads_of(command: Command) -> int:
    """Return how many architectures nvcc may compile at once. --threads=0 means one for each core."""
    words = command.compiler if command.is_cuda else ()
    counts = map(int, re.findall(r"\0(?:-t|--threads)[\0=]?([0-9]+)(?=\0)", "\0".join((*words, ""))))
    threads = max((count or job_count() for count in counts), default=1)
    return min(threads, max(1, len(gpu.named_in(words)) or threads))


class Core:
    """The maker of one workspace's objects. Each command has its own thread, in a child process of opbuild's."""

    def __init__(self, workspace: Workspace, scheduler: Scheduler) -> None:
        self.workspace, self._scheduler = workspace, scheduler
        self._finder, self._activity = DependencyFinder(workspace), Activity()
        self._activity.watch(os.getpid())
        self._guesses = dict(_FIRST_GUESSES)

    @functools.cached_property
    def _fast(self) -> FastCompiler:
        from opbuild.cache.objects.fast.compiler import FastCompiler  # imported late: opbuild's kernels do not need it

        return FastCompiler(self.workspace, self.run, self._may_be_stored)

    def make(self, command: Command) -> CommandResult:
        """Write the command's object, or return a result with a problem. Raise SourcesChanged if an input changes."""
        if not (stored := self._stored_for(command)):
            return self._compile_and_keep(command, None)
        if not (reused := stored.fetch()):
            with stored.lock(self._activity.is_working):
                if not (reused := stored.fetch()):  # another build may have stored the object meanwhile
                    return self._compile_and_keep(command, stored)
        return reused

    def _stored_for(self, command: Command) -> StoredObjects | None:
        """Return the command's stored objects, or None if this compile cannot be cached."""
        flags = command.compiler
        if self._is_generated(command) or options.any_has(Trait.LEAVES_FILES, flags):
            return None
        inputs = self._finder.inputs_of(command)
        return None if options.why_untrackable(flags) else StoredObjects(self.workspace, command, inputs)

    def _may_be_stored(self, command: Command) -> bool:
        return bool((stored := self._stored_for(command)) and stored.versions_of_todays_source())

    def _is_generated(self, command: Command) -> bool:
        return command.source.parent == self.workspace.folder

    def _compile_and_keep(self, command: Command, stored: StoredObjects | None) -> CommandResult:
        inputs = self._finder.inputs_of(command)
        tracker = Tracker(inputs, self.workspace.owners)
        tracker.look_ahead(HEADER, named_in(inputs.cxx_flags))
        is_on_torch = not _HEAVY_LIBRARIES.isdisjoint(tracker.files.scanner.first_parts)
        is_heavy = command.is_cuda or is_on_torch
        expected_peak = (stored and stored.last_peak()) or self._guesses[is_heavy]
        result = self._compile_with_room(command, expected_peak, tracker.files if is_on_torch else None)
        self._guesses[is_heavy] = max(self._guesses[is_heavy], result.peak)
        if result.problem or self._is_generated(command):
            return result
        try:
            dependencies = self._finder.after(command, tracker.files, result.dependencies)
            record, system = tracker.record(HEADER, dependencies), tracker.system_stamps(dependencies)
        finally:
            if changes := tracker.changes():  # a change also explains any error in reading a file
                raise SourcesChanged.during_build(self.workspace.label, *changes)
        if stored and not dependencies.holds_the_time:
            stored.keep(record, system, dependencies, result)
        return result._replace(dependencies=dependencies)

    def _compile_with_room(self, command: Command, expected_peak: int, files: Files | None) -> CommandResult:
        """Compile when the scheduler gives a slot. A compile that is killed for lack of memory runs once more, alone.

        Pass `files` to try a precompiled header or lighter headers, which pay only for a source with heavy headers.
        """
        with self._scheduler.slot(expected_peak * _threads_of(command)):
            result = self._compile(command, files)
        if result.problem and result.problem.kind is Kind.MEMORY:
            self._scheduler.note_a_kill()
            op, name = self.workspace.label, command.source.name
            logger.warning("opbuild: %s: %s seems to lack memory, so it is compiled again, alone", op, name)
            one_thread = options.without(Trait.THREADS, command.compiler) if command.is_cuda else command.compiler
            with self._scheduler.slot(math.inf):
                result = self._compile(command._replace(compiler=one_thread))
        return result

    def _compile(self, command: Command, files: Files | None = None) -> CommandResult:
        workspace = self.workspace
        if lasting := workspace.lasting_outputs.get(command.output):  # tools name extra files after the object
            result = self.run((*command.words[:-1], lasting))
            if not result.problem:
                shutil.move(lasting, workspace.cwd / command.output)
            return result
        return self._fast.compile(command, files) if files else self.run(command.words)

    def run(self, words: Sequence[str], stdout_to: str = "") -> CommandResult:
        """Run a command with no cache and no tracking, as a link needs."""
        output, status, peak = children.run_measured(words, self.workspace.cwd, stdout_to)
        printed, place = self.workspace.with_real_paths(output), self.workspace.folder.parent
        problem = diagnose.from_output(printed, place, otherwise=diagnose.ending(status)) if status else None
        return CommandResult(tuple(words), printed, status, problem, peak=peak)
