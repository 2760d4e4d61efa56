"""What a load does when no stored entry is good enough."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path

from opbuild import settings
from opbuild.compile import planning
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError, SourcesChanged, Unsupported, logger
from opbuild.jit import build
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.jit.search import Search
from opbuild.store import places, requirements, selection
from opbuild.store.layout import Store


class _LoadRequest:
    """A load's request: the best entry that these tools can build for this machine, open in this process."""

    is_for_use = True

    def __init__(self, search: Search, store: Store, options: BuildOptions) -> None:
        self._search, self.store, self.options = search, store, options
        self.definition, self.lock_name = search.definition, search.required.identity
        self.inputs = search.required.sources[search.required.targets[0].name].inputs

    @property
    def unopenable(self) -> Collection[Path]:
        return self._search.unopenable

    def look_again(self) -> LoadedOp | None:
        return self._search.open_if_none_better_can_be_built()

    def plan(self) -> Plan | LoadedOp:
        required = self._search.required
        try:
            listed = settings.cuda_archs() if self.definition.cuda else ()
            targets, _ = requirements.targets_for(self.definition)
            plan = planning.make(self.definition, targets, cpu=required.cpu, gpus=required.gpus, archs=listed)
        except OpBuildError as error:
            # On a node with no compiler, the real question is why the prebuilt entries did not fit.
            found = [*error.found, *(f"passed over {reason}" for reason in self._search.reasons(can_build=False))]
            raise type(error)(error.summary, error.needed, found, error.fix, error.log) from None
        rank = build.record_any_limit(plan, required, self.store)
        if rank != selection.IDEAL or plan.target != targets[0]:
            logger.warning("opbuild: %s is limited to %s: %s", plan.op, plan.label, "; ".join(plan.reasons))
            if as_good := self._search.open_best(can_build=True, at_least=rank):
                return as_good
        for problem in places.problems():
            logger.warning("opbuild: %s", problem)
        for reason in self._search.reasons(can_build=True) if logger.isEnabledFor(logging.INFO) else ():
            logger.info("passed over %s", reason)
        return plan


def build_on_miss(search: Search, options: BuildOptions) -> LoadedOp:
    """Build the op. If that fails, and an entry is stored that would serve with no compiler, say so and take that."""
    try:
        return build.build_entry(_LoadRequest(search, places.writable(), options))
    except OpBuildError as error:
        if isinstance(error, SourcesChanged | Unsupported) or not (op := search.open_best(can_build=False)):
            raise
        logger.warning("%s\n  using the stored %s instead", error, op.info.target)
        return op
