"""Loads an op, and holds the one table of what this process has loaded."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from opbuild import settings
from opbuild.jit.op import Op, Wishes
from opbuild.jit.search import Search
from opbuild.ops import built_in
from opbuild.ops.definition import OpDefinition
from opbuild.probe import system

# By what was asked for and, for a user's op, by the entry: each version that it has had in this process stays open.
_loaded: dict[Hashable, Op] = {}
_turns: dict[str, threading.RLock] = {}  # so that threads that ask for one op get one load
system.after_fork(_turns.clear)  # a thread that holds one does not exist in the child


def load(name: str) -> Op:
    """Load "cpu_adam" or "fused_adam", building it first if no stored entry serves.

    The result's `info` gives the library's `target`, `origin` and `path`. Raises OpBuildError with the cause and
    the fix if the op can be neither found nor built.
    """
    request = (name, settings.snapshot())
    with _turns.setdefault(name, threading.RLock()):
        if request not in _loaded:
            system.require_supported()
            _loaded[request] = _find_or_build(Search(built_in.named(name)), Wishes())
        return _loaded[request]


def load_current(definition: OpDefinition, wishes: Wishes) -> Op:
    """A user's op as its sources and flags are now. An open version serves only if nothing that it read has changed."""
    with _turns.setdefault(definition.name, threading.RLock()):
        search = Search(definition)
        versions = [
            op for request, op in list(_loaded.items()) if request == (op._manifest.op, definition.result, op.info)
        ]
        if not (op := next(filter(search.is_current, reversed(versions)), None)):
            op = _find_or_build(search, wishes)
            _loaded[definition.name, definition.result, op.info] = op
        return op


def loaded() -> list[Op]:
    return list(_loaded.values())


def _find_or_build(search: Search, wishes: Wishes) -> Op:
    if settings.no_compile():
        if op := search.open_best():
            return op
        raise search.miss()
    if op := search.open_if_none_better_can_be_built():
        return op
    from opbuild.jit import miss  # only now the code that locks, builds and writes

    return miss.build_on_miss(search, wishes)
