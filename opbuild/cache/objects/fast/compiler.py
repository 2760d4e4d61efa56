"""Chooses and runs the quickest command that gives a source's object. The fallback is the ordinary command."""

from __future__ import annotations

import re
from collections.abc import Callable

from opbuild.base.diagnostics.problems import Kind
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.recorder import Dependencies, Files
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.fast import lighter, precompiled
from opbuild.cache.objects.fast.job import HeaderJob, write_files
from opbuild.cache.objects.fast.lighter import LighterSet, NeedsAllHeaders
from opbuild.cache.objects.fast.precompiled import PrecompiledHeader, Run
from opbuild.cache.objects.fast.preprocessed import UMBRELLAS
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store.manifest import LIGHTER_HEADERS, PRECOMPILED_HEADER
from opbuild.errors import OpBuildError, logger

# Delay gcc's garbage collection, which takes a tenth of its time, until 1.5 GB are in use. The output is the same.
_LATE_COLLECTION = "--param=ggc-min-heapsize=786432"
# Matches errors that the precompiled header may have caused. These include warnings made errors, such as [-Werror=x],
# because gcc's precompiled header forgets which warnings a pragma has silenced.
_MAY_BLAME_THE_HEADER = re.compile(r"(?i)pch|precompiled|pragma|error: .*\[-|internal compiler error|please submit")


def _about(job: HeaderJob, topic: str) -> list[str]:
    """Return the key of a note about this source. The key depends on neither the source's text nor its folder."""
    return [topic, job.workspace.label, job.command.name, job.command.source.name]


def _names_an_umbrella(files: Files) -> bool:
    """Return whether the source or a header of its own includes one of the headers that a lighter set replaces."""
    own = [path for path in list(files.scanner.digests) if files.is_own(path)]
    return any(not files.in_header(path).searched.isdisjoint(UMBRELLAS) for path in own)


def _say_why_all(job: HeaderJob, reason: object) -> None:
    op, name = job.workspace.label, job.command.source.name
    logger.warning("opbuild: %s: %s gets all of torch's headers, as %s", op, name, reason)


class FastCompiler:
    """The fast compiler of one workspace. `run_compile` runs the compile of a source, and `run` any other command."""

    def __init__(self, workspace: Workspace, run_compile: Callable[[Command], CommandResult], run: Run) -> None:
        self._workspace, self._run_compile, self._run = workspace, run_compile, run

    def _precompiled_header(self, job: HeaderJob, light: LighterSet | None) -> PrecompiledHeader | None:
        """Return a checked precompiled header, which is made if it is missing, or None."""
        preamble_digest = light.remaining[-1].preamble_digest if light else job.ordinary[-1].preamble_digest
        header = PrecompiledHeader(job, preamble_digest, light.headers if light else {})
        return header if (header.is_whole() or header.make(self._run)) and header.gives_the_same_tokens() else None

    def _choose(self, job: HeaderJob) -> tuple[PrecompiledHeader | None, LighterSet | None]:
        """Return the precompiled header and the lighter set to use. Preprocess only if the user asked for one."""
        workspace, refusal = self._workspace, None
        may_precompile = workspace.precompiles and precompiled.is_possible(job)
        may_lighten = (
            workspace.lighter_headers and _names_an_umbrella(job.files) and not job.recall(_about(job, "needs all"))
        )
        if not (may_precompile or may_lighten) or not job.ordinary:
            return None, None

        for light in lighter.sets_for(job) if may_lighten else ():
            try:
                light.check_names()
                if may_precompile and (header := self._precompiled_header(job, light)):
                    return header, light
                light.check_tokens()
                return None, light
            except NeedsAllHeaders as reason:
                refusal = reason
        if refusal:
            _say_why_all(job, refusal)
        return (self._precompiled_header(job, None) if may_precompile else None), None

    def _run_with(self, job: HeaderJob, flags: Words) -> CommandResult:
        late_collection = () if job.is_clang else (("-Xcompiler=" if job.command.is_cuda else "") + _LATE_COLLECTION,)
        return self._run_compile(job.command._replace(compiler=job.compiler_with((*flags, *late_collection))))

    def compile(self, command: Command, files: Files) -> CommandResult:
        """Compile the source. After a fast command, the result lists the files that the ordinary command reads."""
        job = HeaderJob(self._workspace, command, files)
        (self._workspace.folder / "scratch").mkdir(exist_ok=True)
        try:
            header, light = self._choose(job)
            generated = light.files if light and not header else {}
            write_files(self._workspace.folder, generated)
        except (OSError, OpBuildError, ValueError, LookupError) as error:  # a raw string can look like a line marker
            logger.info("%s gets the ordinary command: %s", command.source, error)
            header, light = None, None
        if not (shortcut := header or light):
            return self._run_with(job, ())

        result = self._run_with(job, shortcut.flags)
        if not result.problem:
            used = {name for name, is_used in ((PRECOMPILED_HEADER, header), (LIGHTER_HEADERS, light)) if is_used}
            return result._replace(dependencies=Dependencies(job.listed, shortcuts=used), files=generated)
        # With an intact precompiled header, the ordinary command would see the same tokens and give the same error.
        blames_the_source = "error: " in result.printed and not _MAY_BLAME_THE_HEADER.search(result.printed)
        if result.problem.kind is Kind.MEMORY or (blames_the_source and header and not light and header.is_whole()):
            return result

        result = self._run_with(job, ())
        if not result.problem and light:
            _say_why_all(job, "it does not compile with fewer")
            job.remember(_about(job, "needs all"), True)
        elif not result.problem and header:
            header.discard()
        return result
