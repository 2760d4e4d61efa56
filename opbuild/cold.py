"""What a load does on a miss: take a turn, look again, plan, build, open, publish."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild import building, planning, selection, settings
from opbuild.compile import diagnose
from opbuild.errors import OpBuildError, logger
from opbuild.loader import Op, OpInfo, Search
from opbuild.plan import Plan
from opbuild.store import limits, lock, places
from opbuild.store.layout import Store


def obtain(search: Search) -> Op:
    store = places.writable()
    with lock.take_turn(store, search.need.op, search.need.identity) as turn:
        if op := search.open_best(settle=False):
            return op
        try:
            turn.raise_if_it_just_failed()
            try:
                return _build(search, store)
            except OpBuildError as error:
                turn.share(error)
                raise
        except OpBuildError as error:
            if not (op := search.open_best(settle=True)):
                raise
            logger.warning("%s\n  using the stored %s instead", error, op.info.target)
            return op


def _plan(search: Search) -> Plan:
    recipe, need = search.recipe, search.need
    listed = settings.cuda_archs() if recipe.cuda else ()
    try:
        return planning.make(recipe, need.targets, need.gpus, listed)
    except OpBuildError:
        if not listed or need.archs or not (need.gpus and need.gpus.devices):
            raise
    # A container's list was written for its torch, and must not keep our op from the GPUs that are here.
    plan = planning.make(recipe, need.targets, need.gpus, ())
    logger.warning("opbuild: no toolkit here builds all of TORCH_CUDA_ARCH_LIST, so only %s is built", plan.label)
    return plan


def _build(search: Search, store: Store) -> Op:
    recipe, need = search.recipe, search.need
    try:
        plan = _plan(search)
    except OpBuildError as error:
        # On a node with no compiler, the real question is why the prebuilt variants did not fit.
        passed_over = [f"passed over {reason}" for reason in search.reasons()]
        raise OpBuildError(error.summary, error.needed, [*error.found, *passed_over], error.fix, error.log) from None
    rank = selection.rank(plan.target.name, plan.archs, plan.cuda_version, need)
    if rank != selection.IDEAL:
        limits.record(store, need, rank, plan.reasons)
        logger.warning("opbuild: %s is limited to %s: %s", recipe.name, plan.label, "; ".join(plan.reasons))
        if (stored := search.best()) and search.rank(stored) <= rank and (op := search.open_best(settle=True)):
            return op
    for problem in places.problems():
        logger.warning("opbuild: %s", problem)
    for reason in search.reasons():
        logger.info("passed over %s", reason)

    opened: list[Any] = []

    def open_before_publishing(library: Path) -> None:
        # So a library that cannot be opened is never published, and no prune can take it away first.
        try:
            opened.append(recipe.open(library))
        except (OSError, ImportError) as error:
            raise diagnose.load_failure(plan, str(error).replace(f"{library.parent}/", "")) from None

    entry = building.build(plan, store, open_before_publishing)
    if isinstance(opened[0], ModuleType):
        opened[0].__file__ = str(entry.library)
    return Op(OpInfo(plan.label, "built", entry.library), opened[0])
