"""Searches the stores for the best entry that opens, or explains why no entry serves."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.doubts import Doubt
from opbuild.cache.store import layout, manifest, places
from opbuild.cache.store.layout import MOST_TRIED, Entry, Store, read_entry
from opbuild.cache.store.manifest import Unreadable
from opbuild.errors import OpBuildError, logger
from opbuild.jit.loading import opener, requirements, selection
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.spec import OpSpec

_MOST_EXPLAINED = 40


class Search:
    """One load's search through the stores. It remembers the entries that failed to open, and skips them.

    Each `situation` argument applies to the caches. A shipped store is always judged as `Situation.SHIPPED`.
    """

    def __init__(self, spec: OpSpec, open_already: Mapping[Path, LoadedOp] | None = None) -> None:
        self.spec, self.open_already = spec, open_already or {}
        self.required = requirements.for_this_process(spec)
        self.unopenable: dict[Path, str] = {}

    def open_if_none_better_can_be_built(self) -> LoadedOp | None:
        return self._open_best_if(self._is_good_enough, Situation.CAN_BUILD)

    def open_best(self, situation: Situation, at_least: selection.Rank | None = None) -> LoadedOp | None:
        """Open the best stored entry, even if a build might give a better entry."""
        return self._open_best_if(lambda entry: not at_least or self._rank(entry) <= at_least, situation)

    def reasons(self, situation: Situation) -> list[str]:
        """Return the reasons why no entry serves."""
        return [*places.problems(), *self.unopenable.values(), *map(str, self._rejections(situation))]

    def miss(self) -> OpBuildError:
        """Return the error to raise when no entry serves and OPBUILD_NO_COMPILE forbids a build."""
        name = self.spec.name
        kinds = {problem.kind for problem in self._rejections(Situation.CANNOT_BUILD)}
        fix = Problem(kinds.pop() if len(kinds) == 1 else Kind.NO_ENTRY, "").fix_in(self.spec.terms)
        return OpBuildError(
            f"no stored {name} fits, and OPBUILD_NO_COMPILE is set",
            needed=f"{name} from these sources, to run on {self.required.gpus or self.required.targets[0].name}",
            found=self.reasons(Situation.CANNOT_BUILD)
            or f"no entry in {', '.join(str(store.root) for store in self._stores())}",
            fix=fix if "OPBUILD_NO_COMPILE" in fix else f"{fix}, or unset the variable",
        )

    def is_current(self, op: LoadedOp) -> bool:
        """Return whether an op that is already open is still the best for today's sources and settings."""
        if selection.rejection(op.manifest, self.required, Situation.CAN_BUILD.for_store(op.origin)):
            return False
        return self._rank(op) == selection.IDEAL

    def _stores(self) -> list[Store]:
        return places.readable(self.spec.package_store)

    def _rank(self, entry: Entry | LoadedOp) -> selection.Rank:
        return selection.rank_of(entry.manifest, self.required)

    def _open_best_if(self, is_wanted: Callable[[Entry], bool], situation: Situation) -> LoadedOp | None:
        while (entry := next(self._usable(situation), None)) and is_wanted(entry):
            if entry.library in self.open_already:
                return self.open_already[entry.library]
            try:
                return LoadedOp(entry, opener.open_entry(entry, self.spec))
            except (OSError, ImportError) as error:  # the entry was just pruned, or needs a missing library
                self.unopenable[entry.folder] = f"{entry.manifest.target} in {entry.folder}: {error}"
        return None

    def _is_good_enough(self, entry: Entry) -> bool:
        if (rank := self._rank(entry)) == selection.IDEAL:
            return True
        from opbuild.jit.loading import known_limits

        if reason := known_limits.why_no_better(self._stores(), self.required, rank):
            logger.info("%s: using %s, because %s", self.required.op, entry.manifest.target, reason)
        return bool(reason)

    def _from_todays_sources(self, store: Store, target: str, situation: Situation) -> list[Path]:
        """Return the entries' folders for today's sources, newest first: at most MOST_TRIED if the op can be built."""
        bucket = store.bucket(self.spec.name, target, self.required.sources[target].digest)
        most = None if situation.for_store(store.origin).accepts(Doubt.OTHER_TOOLCHAIN) else MOST_TRIED
        return layout.newest_first(bucket, manifest.FILE_NAME, most)

    def _from_earlier_releases(self, store: Store, target: str, situation: Situation) -> list[Path]:
        """Return the folders of the second release's entries, and then the folders of the first release's."""
        found: list[tuple[bool, Path]] = []
        may_serve = situation.for_store(store.origin).accepts(Doubt.EARLIER_RELEASE)
        buckets = layout.newest_first(store.home / "ops" / self.spec.name / target) if may_serve else []
        for bucket in buckets if store.origin.is_shipped else buckets[-MOST_TRIED:]:  # the oldest buckets of a cache
            for folder in layout.newest_first(bucket, manifest.FILE_NAME):
                with contextlib.suppress(Unreadable):
                    if (record := manifest.read(folder)).looked_for is not None:
                        break  # a later release wrote this entry, and so all the others in this bucket
                    found.append((record.files_read is None, folder))
        return [folder for _, folder in sorted(found, key=lambda pair: pair[0])]

    def _judge(self, folder: Path, store: Store, situation: Situation) -> Entry | Problem:
        """Judge an entry by its manifest alone, which is much cheaper than reading the library."""
        try:
            entry = read_entry(folder, store.origin)
        except Unreadable as damage:
            return Problem(Kind.DAMAGED, str(damage)).about(f"{folder.parent.parent.name} in {store.root}")
        problem = selection.rejection(entry.manifest, self.required, situation.for_store(store.origin))
        return problem.about(f"{entry.manifest.target} in {store.root}") if problem else entry

    def _best_first(self, verdicts: Iterable[Entry | Problem]) -> Iterator[Entry | Problem]:
        """Sort one target's entries lazily: an unbeatable entry comes at once, before the next manifest is read."""
        lesser = []
        for verdict in verdicts:
            if isinstance(verdict, Problem) or selection.is_best_for_its_target(verdict.manifest, self.required):
                yield verdict
            else:
                lesser.append(verdict)
        yield from sorted(lesser, key=lambda entry: selection.preference(entry.manifest, self.required))

    def _usable(self, situation: Situation) -> Iterator[Entry]:
        """Yield verified entries, best first. Among equals, the earlier store wins, and then the newer entry.

        The first two releases can miss a change of a file. So their entries are not tried once a later release's entry
        has been found that fits, or that fails only because its sources or its toolchain differ.
        """
        stores, has_met_later = self._stores(), False
        for find_folders in (self._from_todays_sources, self._from_earlier_releases):
            for target in self.required.sources:
                folders = ((each, store) for store in stores for each in find_folders(store, target, situation))
                for verdict in self._best_first(self._judge(each, store, situation) for each, store in folders):
                    if isinstance(verdict, Entry) or verdict.kind in (Kind.OTHER_SOURCES, Kind.OTHER_TOOLS):
                        has_met_later = True
                    if isinstance(verified := _verified(verdict), Problem):
                        logger.info("passed over %s", verified)
                    elif verified.folder not in self.unopenable:
                        yield verified
            if has_met_later:
                return

    def _rejections(self, situation: Situation) -> list[Problem]:
        """Return why entries were rejected: first the newest entries from today's sources, then some other entries."""
        verdicts: list[Entry | Problem] = []
        for store in self._stores():
            for folder in store.other_formats():
                verdicts.append(Problem(Kind.OTHER_SOURCES, f"{folder}: a format that this opbuild does not read"))
            targets = self.required.sources
            nearest = (each for target in targets for each in self._from_todays_sources(store, target, situation))
            folders = (itertools.islice(some, _MOST_EXPLAINED) for some in (nearest, store.folders(self.spec.name)))
            for folder in dict.fromkeys(itertools.chain(*folders)):
                verdicts.append(_verified(self._judge(folder, store, situation)))
        return list(dict.fromkeys(verdict for verdict in verdicts if isinstance(verdict, Problem)))


def _verified(verdict: Entry | Problem) -> Entry | Problem:
    """Turn an entry whose library is damaged into a problem. Return any other verdict unchanged."""
    if isinstance(verdict, Entry):
        try:
            verdict.verify()
        except Unreadable as damage:
            return Problem(Kind.DAMAGED, str(damage)).about(f"{verdict.manifest.target} in {verdict.folder}")
    return verdict
