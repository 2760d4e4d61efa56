"""Loads an op, and holds the one table of what this process has loaded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from opbuild import settings
from opbuild.jit.op import Op
from opbuild.jit.search import Search
from opbuild.ops import built_in
from opbuild.ops.definition import OpDefinition
from opbuild.probe import system

_loaded: dict[Hashable, Op] = {}
_turns: dict[Hashable, threading.RLock] = {}  # so that threads that ask for one op get one load
system.after_fork(_turns.clear)  # a thread that holds one does not exist in the child


def load(name: str) -> Op:
    """Load "cpu_adam" or "fused_adam", building it first if no stored entry serves.

    The result's `info` gives the library's `target`, `origin` and `path`. Raises OpBuildError with the cause and
    the fix if the op can be neither found nor built.
    """
    return load_once((name, settings.snapshot()), lambda: built_in.named(name))


def load_once(request: Hashable, define: Callable[[], OpDefinition]) -> Op:
    """The op that an equal `request` got before, or else that of the definition."""
    with _turns.setdefault(request, threading.RLock()):
        if request not in _loaded:
            system.require_supported()
            _loaded[request] = _find_or_build(define())
        return _loaded[request]


def loaded() -> list[Op]:
    return list(_loaded.values())


def _find_or_build(definition: OpDefinition) -> Op:
    search = Search(definition)
    if settings.no_compile():
        if op := search.open_best():
            return op
        raise search.miss()
    if op := search.open_if_none_better_can_be_built():
        return op
    from opbuild.jit import miss  # only now the code that locks, builds and writes

    return miss.build_on_miss(search)
