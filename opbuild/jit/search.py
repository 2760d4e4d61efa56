"""Looks through the stores for the best entry that opens. It needs no compiler, no lock and no write."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opbuild.errors import OpBuildError, logger
from opbuild.jit import opening
from opbuild.jit.op import LoadedOp
from opbuild.ops.definition import OpDefinition
from opbuild.problems import Kind, Problem
from opbuild.store import lookup, places, requirements, selection
from opbuild.store.layout import Entry, Store


class Search:
    """One load's view of the stores, which remembers the entries that would not open."""

    def __init__(self, definition: OpDefinition, open_already: Mapping[Path, LoadedOp] | None = None) -> None:
        self._open_already = open_already or {}
        self.definition = definition
        self.required = requirements.of(definition)
        self.unopenable: dict[Path, str] = {}

    def open_if_none_better_can_be_built(self) -> LoadedOp | None:
        while (entry := self._best(can_build=True)) and self._is_good_enough(entry):
            if op := self._open(entry):
                return op
        return None

    def open_best(self, *, can_build: bool, at_least: selection.Rank | None = None) -> LoadedOp | None:
        """Takes a lesser entry even though a better one might be built. If none can be, it takes one in some doubt."""
        while entry := self._best(can_build=can_build):
            if at_least and selection.rank_of(entry.manifest, self.required) > at_least:
                break
            if op := self._open(entry):
                return op
        return None

    def reasons(self, *, can_build: bool) -> list[str]:
        """Why no entry serves."""
        rejections = lookup.rejections(self._stores(), self.required, can_build=can_build)
        return [*places.problems(), *self.unopenable.values(), *map(str, rejections)]

    def miss(self) -> OpBuildError:
        """The error for a miss when nothing may be built."""
        name, stores = self.definition.name, self._stores()
        kinds = {problem.kind for problem in lookup.rejections(stores, self.required, can_build=False)}
        fix = Problem(kinds.pop() if len(kinds) == 1 else Kind.NO_ENTRY, "").fix_in(self.definition.terms)
        return OpBuildError(
            f"no stored {name} fits, and OPBUILD_NO_COMPILE is set",
            needed=f"{name} from these sources, to run on {self.required.gpus or self.required.targets[0].name}",
            found=self.reasons(can_build=False) or f"no entry in {', '.join(str(store.root) for store in stores)}",
            fix=fix if "OPBUILD_NO_COMPILE" in fix else f"{fix}, or unset the variable",
        )

    def is_current(self, op: LoadedOp) -> bool:
        """Whether an op that this process has open is what these sources and settings would give."""
        if selection.rejection(op.manifest, self.required, lookup.leniency_for(op.origin, can_build=True)):
            return False
        return selection.rank_of(op.manifest, self.required) == selection.IDEAL

    def _stores(self) -> list[Store]:
        return places.readable(self.definition.package_store)

    def _best(self, *, can_build: bool) -> Entry | None:
        entries = lookup.usable(self._stores(), self.required, can_build=can_build)
        return next((entry for entry in entries if entry.folder not in self.unopenable), None)

    def _open(self, entry: Entry) -> LoadedOp | None:
        if entry.library in self._open_already:
            return self._open_already[entry.library]
        try:
            return LoadedOp(entry, opening.open_entry(entry, opening.OpenOptions.of(self.definition)))
        except (OSError, ImportError) as error:  # it was pruned just now, or needs a library that is missing
            self.unopenable[entry.folder] = f"{entry.manifest.target} in {entry.folder}: {error}"
            return None

    def _is_good_enough(self, entry: Entry) -> bool:
        if (rank := selection.rank_of(entry.manifest, self.required)) == selection.IDEAL:
            return True
        from opbuild.store import known_limits

        if reason := known_limits.why_no_better(self._stores(), self.required, rank):
            logger.info("%s: using %s, because %s", self.required.op, entry.manifest.target, reason)
        return bool(reason)
