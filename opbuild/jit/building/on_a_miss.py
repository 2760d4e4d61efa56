"""Builds an op for a load that has found no stored entry good enough."""

from __future__ import annotations

import logging

from opbuild.base import settings
from opbuild.cache.store import places
from opbuild.errors import NotImportable, NotOpenable, OpBuildError, SourcesChanged, Unsupported, logger
from opbuild.jit.building import build, planning
from opbuild.jit.building.plan import Plan
from opbuild.jit.loading import requirements, selection
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest


def _plan(search: Search, request: OpRequest) -> Plan:
    spec, required = request.spec, search.required
    try:
        listed = settings.cuda_archs() if spec.cuda else ()
        targets, _ = requirements.targets_for(spec)
        return planning.make(request, targets, cpu=required.cpu, gpus=required.gpus, archs=listed)
    except OpBuildError as error:
        # Add why each stored entry was rejected. On a node without a compiler, the user needs to know that most.
        found = [*error.found, *(f"passed over {reason}" for reason in search.reasons(Situation.CANNOT_BUILD))]
        raise type(error)(error.summary, error.needed, found, error.fix, error.log) from None


def _build(search: Search, request: OpRequest) -> LoadedOp:
    with build.locked(request.spec, places.writable(), search.required.identity) as held:
        if op := search.open_if_none_better_can_be_built():
            return op
        with held.working() as worker:
            plan = _plan(search, request)
            rank = build.record_any_limit(plan, search.required, held.store)
            if rank != selection.IDEAL or plan.target != requirements.targets_for(request.spec)[0][0]:
                logger.warning("opbuild: %s is limited to %s: %s", plan.op, plan.label, "; ".join(plan.reasons))
                if as_good := search.open_best(Situation.CAN_BUILD, at_least=rank):
                    return as_good
            for problem in places.problems():
                logger.warning("opbuild: %s", problem)
            for reason in search.reasons(Situation.CAN_BUILD) if logger.isEnabledFor(logging.INFO) else ():
                logger.info("passed over %s", reason)
            return build.build(plan, request, held, worker, search)


def build_or_fall_back(search: Search, request: OpRequest) -> LoadedOp:
    """Build the op. If the build fails and a stored entry is an acceptable fallback, warn and return that entry."""
    try:
        return _build(search, request)
    except (SourcesChanged, Unsupported):
        raise
    except OpBuildError as error:
        have_tools_run = error.log or isinstance(error, NotImportable | NotOpenable)
        if not (op := search.open_best(Situation.BUILD_FAILED if have_tools_run else Situation.CANNOT_BUILD)):
            raise
        logger.warning("%s\n  using the stored %s instead", error, op.info.target)
        return op
