"""Gives a build's units their quicker commands, and remembers those for which that did not work."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from opbuild import children, settings
from opbuild.compile.commands import Commands, Unit, Words, job_count
from opbuild.compile.fast import precompiled, repeat, survey
from opbuild.compile.fast.job import Job, NoShortcut, with_flags
from opbuild.compile.fast.survey import Shortcut
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity
from opbuild.compile.tracking.preprocessor import Preprocessor
from opbuild.compile.tracking.tracker import Tracker
from opbuild.errors import announce, logger
from opbuild.ops import digest, folders
from opbuild.store import publish, records
from opbuild.store.layout import SHORT, Store

_BUILDS_WITHOUT = 20  # after a shortcut has failed for a source. By then it may be quite another text.
# gcc would spend a fifth of its time on collecting garbage. With this it starts at 1.5 GB, about the memory that the
# whole headers take. The object is the same.
_LATE_COLLECTION = "--param=ggc-min-heapsize=786432"


def _find_all(jobs: list[Job]) -> list[Shortcut | str]:
    """It runs in a child process. For each job a shortcut, or else any reason against one."""
    found: list[Shortcut | str] = []
    gc.disable()  # once for each job is enough
    for job in jobs:
        gc.collect()
        try:
            if not (shortcut := repeat.shortcut_for(job)):
                surveyed = survey.make(job)
                repeat.keep(job, surveyed)
                shortcut = surveyed.shortcut
            found.append(shortcut)
        except (NoShortcut, OSError) as reason:
            found.append(str(reason))
    return found


_announce_once = functools.cache(announce)


def mention_the_switch(read: Iterable[str]) -> None:
    """After a slow build that has read these files."""
    if any(path.endswith("/ATen/Functions.h") for path in read):
        _announce_once("OPBUILD_FAST_BUILD=1 would make such a build quicker, by reading fewer of torch's headers")


class Shortcuts:
    """Those of one build, which works in `folder`."""

    def __init__(self, plan: Plan, commands: Commands, tracker: Tracker, store: Store, folder: Path) -> None:
        self._plan, self._commands, self._tracker, self._folder = plan, commands, tracker, folder
        self._cache = None if store.origin.is_shipped else store
        self._tools = digest.of_value(plan.tools_inputs)
        self._is_clang = "__clang__" in plan.trial.macros
        self._tried: dict[Unit, Shortcut] = {}
        self._mistaken: list[Unit] = []  # those that failed both ways in their last build

    def _note_of(self, unit: Unit) -> Path | None:
        key = digest.of_value([self._plan.op, unit.name, unit.source.name, self._tools, settings.fast_build()])
        return self._cache and self._cache.header_note(key[:SHORT])

    def _remember(self, unit: Unit, **note: object) -> None:
        if path := self._note_of(unit):
            records.write(path, note)

    def _is_worth_trying(self, unit: Unit) -> bool:
        path = self._note_of(unit)
        note = records.read(path) if path else {}
        if note.get("has_a_mistake"):
            self._mistaken.append(unit)
            return False
        if isinstance(builds := note.get("builds_without"), int) and builds > 0:
            self._remember(unit, builds_without=builds - 1)
            return False
        return True

    def _give_up(self, unit: Unit, reason: str) -> None:
        logger.warning("opbuild: %s: %s gets all of torch's headers, as %s", self._plan.op, unit.source.name, reason)
        self._remember(unit, builds_without=_BUILDS_WITHOUT)

    def _job(self, unit: Unit, *, trims: bool, precompiles_at_once: bool) -> Job:
        every = folders.of(folders.HEADER, self._plan.inputs)
        return Job(
            unit,
            Preprocessor(self._plan, unit, self._folder).passes,
            self._folder,
            self._commands.links,
            supplied=[*self._tracker.supplied, *([str(self._cache.headers)] if self._cache else [])],
            named_by_op=[each.path for each in every if each.place is not None],
            searched=[each.path for each in every if each.is_searched],
            tools=self._tools,
            is_clang=self._is_clang,
            cache=self._cache,
            trims=trims,
            precompiles_at_once=precompiles_at_once,
        )

    def _tuning_for(self, unit: Unit) -> Words:
        if self._is_clang:
            return ()
        return (f"-Xcompiler={_LATE_COLLECTION}" if unit.is_cuda else _LATE_COLLECTION,)

    def _in_children(self, jobs: list[Job], activity: Activity) -> dict[Unit, Shortcut | str]:
        shares = [jobs[start :: job_count()] for start in range(min(len(jobs), job_count()))]
        found: dict[Unit, Shortcut | str] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(activity.watch, None)
            workers = [stack.enter_context(children.Python(settings.environment())) for _ in shares]
            answers = [worker.begin(_find_all, share) for worker, share in zip(workers, shares, strict=True)]
            for worker, share, answer in zip(workers, shares, answers, strict=True):
                activity.watch(worker.pid)
                found |= zip((job.unit for job in share), answer(), strict=True)
                for line in worker.output.splitlines():
                    logger.warning("%s", line)
        return found

    def add_to_commands(self, units: Collection[Unit], activity: Activity, *, trims: bool, precompiles: bool) -> None:
        """With `precompiles`, a precompiled header is made whether or not it will pay."""
        wanted = [unit for unit in units if trims or not unit.is_cuda]
        jobs = [
            self._job(unit, trims=trims, precompiles_at_once=precompiles)
            for unit in wanted
            if self._is_worth_trying(unit)
        ]
        for unit, found in self._in_children(jobs, activity).items():
            if isinstance(found, Shortcut):
                self._tried[unit] = found
                self._commands.files |= found.files
                flags = (*found.flags, *self._tuning_for(unit))
                self._commands.quicker[unit.output] = unit._replace(compiler=with_flags(unit.compiler, flags))
            elif found:
                self._give_up(unit, found)

    def _blame(self, unit: Unit, of_precompiled: Path | None) -> None:
        if self._cache and of_precompiled:
            try:
                publish.withdraw(self._cache, of_precompiled)  # it may be damaged
            except FileNotFoundError:
                return  # it was pruned during the build, which says nothing against the source
            except OSError as error:
                logger.info("%s stays: %s", of_precompiled, error)
        self._give_up(unit, "it does not compile with fewer")

    def judge(self, *, finished: Collection[str], fell_back: Collection[str]) -> Mapping[Unit, Shortcut]:
        """Note what came of each, by the names of the outputs, and return those that worked."""
        for unit in self._mistaken:
            if unit.output in finished:
                self._remember(unit)
        for unit, shortcut in self._tried.items():
            if unit.output in fell_back and unit.output in finished:
                self._blame(unit, precompiled.folder_in(shortcut.flags))
            elif unit.output in fell_back:
                self._remember(unit, has_a_mistake=True)
        return {unit: shortcut for unit, shortcut in self._tried.items() if unit.output not in fell_back}
