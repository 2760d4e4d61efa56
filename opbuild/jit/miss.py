"""What a load does when no stored entry is good enough."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from opbuild import settings
from opbuild.compile import planning
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError, logger
from opbuild.jit import build
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.jit.search import Search
from opbuild.store import places, selection
from opbuild.store.layout import Store


class _LoadRequest:
    """A load's request: the best entry that these tools can build for this machine, open in this process."""

    is_for_use = True

    def __init__(self, search: Search, store: Store, options: BuildOptions) -> None:
        self._search, self.store, self.options = search, store, options
        self.definition, self.lock_name = search.definition, search.required.identity

    @property
    def unopenable(self) -> Collection[Path]:
        return self._search.unopenable

    def look_again(self) -> LoadedOp | None:
        return self._search.open_if_none_better_can_be_built()

    def plan(self) -> Plan | LoadedOp:
        required = self._search.required
        try:
            listed = settings.cuda_archs() if self.definition.cuda else ()
            plan = planning.make(self.definition, required.targets, gpus=required.gpus, archs=listed)
        except OpBuildError as error:
            # On a node with no compiler, the real question is why the prebuilt entries did not fit.
            found = [*error.found, *(f"passed over {reason}" for reason in self._search.reasons())]
            raise OpBuildError(error.summary, error.needed, found, error.fix, error.log) from None
        if (rank := build.record_any_limit(plan, required, self.store)) != selection.IDEAL:
            logger.warning("opbuild: %s is limited to %s: %s", plan.op, plan.label, "; ".join(plan.reasons))
            if as_good := self._search.open_best(at_least=rank):
                return as_good
        for problem in places.problems():
            logger.warning("opbuild: %s", problem)
        for reason in self._search.reasons():
            logger.info("passed over %s", reason)
        return plan


def build_on_miss(search: Search, options: BuildOptions) -> LoadedOp:
    """Build the op. If that fails and a lesser entry is stored, say so and take that."""
    try:
        return build.build_entry(_LoadRequest(search, places.writable(), options))
    except OpBuildError as error:
        if not (op := search.open_best()):
            raise
        logger.warning("%s\n  using the stored %s instead", error, op.info.target)
        return op
