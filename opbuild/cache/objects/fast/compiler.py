"""Chooses and runs the quickest command that gives a source's object. The fallback is the ordinary command."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable

from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import digest
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.recorder import Dependencies, Files
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.fast import lighter, precompiled
from opbuild.cache.objects.fast.job import HeaderJob, shared_words, write_files
from opbuild.cache.objects.fast.lighter import LighterSet, NeedsAllHeaders
from opbuild.cache.objects.fast.precompiled import PrecompiledHeader, Run
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.objects.workspace import CheckoutUse, Workspace
from opbuild.cache.store.manifest import LIGHTER_HEADERS, PRECOMPILED_HEADER
from opbuild.errors import OpBuildError, logger

# Delay gcc's garbage collection, which takes a tenth of its time, until 1.5 GB are in use. The output is the same.
_LATE_COLLECTION = "--param=ggc-min-heapsize=786432"
# How many compiles in a row must use a precompiled header to repay the time to make it. The key is True for clang.
_USES_THAT_PAY = {False: 4, True: 2}
# Matches errors that the precompiled header may have caused. These include warnings made errors, such as [-Werror=x],
# because gcc's precompiled header forgets which warnings a pragma has silenced.
_MAY_BLAME_THE_HEADER = re.compile(r"(?i)pch|precompiled|pragma|error: .*\[-|internal compiler error|please submit")


def _about(job: HeaderJob, topic: str) -> list[str]:
    """Return the key of a note about this source. The key depends on neither the source's text nor its folder."""
    return [topic, job.workspace.label, job.command.name, job.command.source.name]


def _is_being_edited(job: HeaderJob) -> bool:
    """Return whether the source or its headers have changed since the last compile, and save the current digest."""
    text = digest.for_value(sorted(filter(None, job.files.scanner.digests.values())))
    before = job.recall(_about(job, "text"))
    job.remember(_about(job, "text"), text)
    return before not in (None, text)


def _keeps_its_preamble(job: HeaderJob) -> bool:
    """Return whether the source's preamble is unchanged since the last check, and save the current digest."""
    preamble, before = job.ordinary[-1].preamble_digest, job.recall(_about(job, "opening"))
    job.remember(_about(job, "opening"), preamble)
    return before in (None, preamble)


def _sources_that_pay(job: HeaderJob) -> int:
    """Return how many sources must share a preamble before precompiling it pays, as all jobs wait meanwhile."""
    return (_USES_THAT_PAY[job.is_clang] - 1) * job_count(job.host) + 1


def _say_why_all(job: HeaderJob, reason: object) -> None:
    op, name = job.workspace.label, job.command.source.name
    logger.warning("opbuild: %s: %s gets all of torch's headers, as %s", op, name, reason)


def _likely_preamble(job: HeaderJob) -> tuple[str, str]:
    """Return the digest of the source's preamble, and the name of the first lighter set that passes `check_names`."""
    if not job.ordinary:
        return "", ""
    for candidate in lighter.sets_for(job) if job.workspace.lighter_headers else ():
        with contextlib.suppress(NeedsAllHeaders):
            candidate.check_names()
            return job.ordinary[-1].preamble_digest, candidate.name
    return job.ordinary[-1].preamble_digest, ""


class FastCompiler:
    """The fast compiler of one workspace. `may_be_stored` tells whether a command will probably reuse an object."""

    def __init__(self, workspace: Workspace, run: Run, may_be_stored: Callable[[Command], bool]) -> None:
        self._workspace, self._run, self._may_be_stored = workspace, run, may_be_stored
        self._preambles: dict[Command, tuple[str, str]] = {}  # the cached results of `_likely_preamble`
        self._counting = threading.Lock()

    @functools.cached_property
    def _cpp_sources(self) -> list[Command]:
        """Return the C++ commands that this build will probably have to compile."""
        return [each for each in self._workspace.commands if not each.is_cuda and not self._may_be_stored(each)]

    def _do_enough_share_a_preamble(self, job: HeaderJob, set_name: str) -> bool:
        """Return whether enough sources share this job's flags, preamble and lighter set to make precompiling pay."""
        preamble = job.ordinary[-1].preamble_digest, set_name
        flags = shared_words(job.command)
        others = [each for each in self._cpp_sources if shared_words(each) == flags and each != job.command]
        with self._counting:
            self._preambles[job.command], lacking = preamble, _sources_that_pay(job) - 1
            for number, other in enumerate(others):
                if not 0 < lacking <= len(others) - number:
                    break
                if other not in self._preambles:
                    self._preambles[other] = _likely_preamble(HeaderJob(self._workspace, other, job.files))
                lacking -= self._preambles[other] == preamble
        return lacking <= 0

    def _precompiled_header(
        self, job: HeaderJob, light: LighterSet | None, *, is_due: bool
    ) -> PrecompiledHeader | None:
        """Return a checked precompiled header, or None. Make a missing header if `is_due`, or if that saves time."""
        preamble_digest = light.remaining[-1].preamble_digest if light else job.ordinary[-1].preamble_digest
        header = PrecompiledHeader(job, preamble_digest, light.headers if light else {})
        if not header.is_whole():
            pays = is_due or self._do_enough_share_a_preamble(job, light.name if light else "")
            if not (pays and header.make(self._run)):
                return None
        return header if header.gives_the_same_tokens() else None

    def _choose(self, job: HeaderJob) -> tuple[PrecompiledHeader | None, LighterSet | None]:
        """Return the precompiled header and the lighter set to use. Preprocess only if either is likely to help."""
        workspace, is_edited, may_precompile = self._workspace, False, False
        if precompiled.is_possible(job):
            is_edited = workspace.checkout_use is CheckoutUse.IN_USE and _is_being_edited(job)
            has_company = len(self._cpp_sources) >= _sources_that_pay(job)
            may_exist = precompiled.may_exist(job)
            may_precompile = workspace.precompiles or is_edited or has_company or may_exist
        may_lighten = workspace.lighter_headers and not job.recall(_about(job, "needs all"))
        if not (may_precompile or may_lighten) or not job.ordinary:
            return None, None

        is_due, refusal = (_keeps_its_preamble(job) and is_edited) or workspace.precompiles, None
        for light in lighter.sets_for(job) if may_lighten else ():
            try:
                light.check_names()
                if may_precompile and (header := self._precompiled_header(job, light, is_due=is_due)):
                    return header, light
                light.check_tokens()
                return None, light
            except NeedsAllHeaders as reason:
                refusal = reason
        if refusal:
            _say_why_all(job, refusal)
        return (self._precompiled_header(job, None, is_due=is_due) if may_precompile else None), None

    def _run_with(self, job: HeaderJob, flags: Words) -> CommandResult:
        late_collection = () if job.is_clang else (("-Xcompiler=" if job.command.is_cuda else "") + _LATE_COLLECTION,)
        return self._run(job.command._replace(compiler=job.compiler_with((*flags, *late_collection))).words)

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
