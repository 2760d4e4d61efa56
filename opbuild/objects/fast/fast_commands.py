"""Compiles a source with a fast command if one is found, and remembers the sources for which that did not work."""

from __future__ import annotations

import gc
from collections.abc import Callable
from pathlib import Path

from opbuild import settings
from opbuild.deps import folders
from opbuild.deps.inputs import BuildInputs, Words
from opbuild.deps.recorder import Dependencies
from opbuild.diagnostics.problems import Kind
from opbuild.errors import logger
from opbuild.objects.command import Command, Result, Workspace
from opbuild.objects.fast import analysis, precompiled, repeat
from opbuild.objects.fast.analysis import FastCommand
from opbuild.objects.fast.job import HeaderJob, NoFastCommand, with_flags, write_files
from opbuild.store import publish
from opbuild.store.layout import SHORT
from opbuild.system import children, digest, records

_BUILDS_WITHOUT = 20  # after a fast command has failed for a source. By then it may be quite another text.
# gcc would spend a fifth of its time on collecting garbage. With this it starts at 1.5 GB, about the memory that the
# whole headers take. The object is the same.
_LATE_COLLECTION = "--param=ggc-min-heapsize=786432"


def _find(job: HeaderJob) -> FastCommand | str:
    """Return a fast command, or else any reason against one. It runs in a child process."""
    gc.disable()
    try:
        if found := repeat.fast_command_for(job):
            return found
        analysed = analysis.make(job)
        repeat.keep(job, analysed)
        return analysed.fast_command
    except (NoFastCommand, OSError) as reason:
        return str(reason)


class FastAttempt:
    """One compile on torch's headers. `inputs` are its source and flags, with real paths."""

    def __init__(self, workspace: Workspace, command: Command, inputs: BuildInputs) -> None:
        self._workspace, self._command, self._inputs = workspace, command, inputs
        key = [workspace.label, command.name, command.source.name, workspace.toolchain, workspace.trims]
        self._note = workspace.cache and workspace.cache.header_note(digest.for_value(key)[:SHORT])

    def _remember(self, **note: object) -> None:
        if self._note:
            records.write(self._note, note)

    def _give_up(self, reason: str) -> None:
        op, name = self._workspace.label, self._command.source.name
        logger.warning("opbuild: %s: %s gets all of torch's headers, as %s", op, name, reason)
        self._remember(builds_without=_BUILDS_WITHOUT)

    def _find_in_a_child(self) -> FastCommand | None:
        every = folders.for_search(folders.HEADER, self._inputs)
        job = HeaderJob(
            self._workspace,
            self._command,
            self._workspace.preprocessor(self._command).passes,
            named_by_op=[each.path for each in every if each.place is not None],
            searched=[each.path for each in every if each.is_searched],
        )
        with children.Python(settings.environment()) as child:
            found = child.call(_find, job)
            for line in child.output.splitlines():
                logger.warning("%s", line)
        if isinstance(found, FastCommand):
            return found
        if found:
            self._give_up(found)
        return None

    def _blame(self, precompiled_folder: Path | None) -> None:
        if self._workspace.cache and precompiled_folder:
            try:
                publish.withdraw(self._workspace.cache, precompiled_folder)  # it may be damaged
            except FileNotFoundError:
                return  # it was pruned during the build, which says nothing against the source
            except OSError as error:
                logger.info("%s stays: %s", precompiled_folder, error)
        self._give_up("it does not compile with fewer")

    def _words_of(self, fast: FastCommand) -> Words:
        command = self._command
        tuning = () if self._workspace.is_clang else (("-Xcompiler=" if command.is_cuda else "") + _LATE_COLLECTION,)
        return command._replace(compiler=with_flags(command.compiler, (*fast.flags, *tuning))).words

    def compile(self, run: Callable[[Words], tuple[Result, int]]) -> tuple[Result, int]:
        """Return what `run` makes of the fast command, or if that fails of the ordinary one, whose error users know.

        After the fast one, the result's dependencies hold what the ordinary one would have read.
        """
        note = records.read(self._note) if self._note else {}
        if isinstance(builds := note.get("builds_without"), int) and builds > 0:
            self._remember(builds_without=builds - 1)
            return run(self._command.words)
        if fast := None if note.get("has_a_mistake") else self._find_in_a_child():
            write_files(self._workspace.folder, fast.files)
            result, peak = run(self._words_of(fast))
            if not result.problem or result.problem.kind is Kind.MEMORY:
                as_if_whole = Dependencies(set(fast.listed), in_others=set(fast.mentioned))
                return result._replace(dependencies=as_if_whole, files=fast.files), peak
        result, peak = run(self._command.words)
        if fast and result.problem:
            self._remember(has_a_mistake=True)
        elif fast:
            self._blame(precompiled.folder_in(fast.flags))
        elif note.get("has_a_mistake") and not result.problem:
            self._remember()
        return result, peak
