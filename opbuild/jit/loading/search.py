"""Looks through the stores for the best entry that opens. It needs no compiler, no lock and no write."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.store import places
from opbuild.cache.store.layout import Entry, Store
from opbuild.errors import OpBuildError, logger
from opbuild.jit.loading import lookup, opening, requirements, selection
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.spec import OpSpec


class Search:
    """One load's view of the stores, which remembers the entries that would not open."""

    def __init__(self, spec: OpSpec, open_already: Mapping[Path, LoadedOp] | None = None) -> None:
        self.spec, self.open_already = spec, open_already or {}
        self.required = requirements.for_this_process(spec)
        self.unopenable: dict[Path, str] = {}

    def open_if_none_better_can_be_built(self) -> LoadedOp | None:
        while (entry := self._best(Situation.CAN_BUILD)) and self._is_good_enough(entry):
            if op := self._open(entry):
                return op
        return None

    def open_best(self, situation: Situation, at_least: selection.Rank | None = None) -> LoadedOp | None:
        """Open the best entry that there is, even though a better one might be built."""
        while entry := self._best(situation):
            if at_least and selection.rank_of(entry.manifest, self.required) > at_least:
                break
            if op := self._open(entry):
                return op
        return None

    def reasons(self, situation: Situation) -> list[str]:
        """Return why no entry serves."""
        rejections = lookup.rejections(self._stores(), self.required, situation)
        return [*places.problems(), *self.unopenable.values(), *map(str, rejections)]

    def miss(self) -> OpBuildError:
        """Return the error for a miss when nothing may be built."""
        name, stores = self.spec.name, self._stores()
        kinds = {problem.kind for problem in lookup.rejections(stores, self.required, Situation.CANNOT_BUILD)}
        fix = Problem(kinds.pop() if len(kinds) == 1 else Kind.NO_ENTRY, "").fix_in(self.spec.terms)
        return OpBuildError(
            f"no stored {name} fits, and OPBUILD_NO_COMPILE is set",
            needed=f"{name} from these sources, to run on {self.required.gpus or self.required.targets[0].name}",
            found=self.reasons(Situation.CANNOT_BUILD)
            or f"no entry in {', '.join(str(store.root) for store in stores)}",
            fix=fix if "OPBUILD_NO_COMPILE" in fix else f"{fix}, or unset the variable",
        )

    def is_current(self, op: LoadedOp) -> bool:
        """Return whether an op that this process has open is what these sources and settings would give."""
        if selection.rejection(op.manifest, self.required, Situation.CAN_BUILD.for_store(op.origin)):
            return False
        return selection.rank_of(op.manifest, self.required) == selection.IDEAL

    def _stores(self) -> list[Store]:
        return places.readable(self.spec.package_store)

    def _best(self, situation: Situation) -> Entry | None:
        entries = lookup.usable(self._stores(), self.required, situation)
        return next((entry for entry in entries if entry.folder not in self.unopenable), None)

    def _open(self, entry: Entry) -> LoadedOp | None:
        if entry.library in self.open_already:
            return self.open_already[entry.library]
        try:
            return LoadedOp(entry, opening.open_entry(entry, self.spec))
        except (OSError, ImportError) as error:  # it was pruned just now, or needs a library that is missing
            self.unopenable[entry.folder] = f"{entry.manifest.target} in {entry.folder}: {error}"
            return None

    def _is_good_enough(self, entry: Entry) -> bool:
        if (rank := selection.rank_of(entry.manifest, self.required)) == selection.IDEAL:
            return True
        from opbuild.jit.loading import known_limits

        if reason := known_limits.why_no_better(self._stores(), self.required, rank):
            logger.info("%s: using %s, because %s", self.required.op, entry.manifest.target, reason)
        return bool(reason)
