"""Loads an op, and holds the tables of what this process has loaded."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

from opbuild import host, settings
from opbuild.jit import again
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.jit.search import Search
from opbuild.ops.definition import OpDefinition, Result

_by_settings: dict[tuple[str, tuple[str | None, ...]], LoadedOp] = {}
# By library, the latest last. A library cannot be closed again.
_versions: dict[tuple[str, Result], dict[Path, LoadedOp]] = {}
_LATEST_TRIED = 4  # any other is found through its store
_turns: dict[str, threading.RLock] = {}
host.after_fork(_turns.clear)  # a thread that holds one does not exist in the child


@contextlib.contextmanager
def _turn(op: str) -> Iterator[None]:
    """Threads that ask for one op take turns, and so get one load."""
    turn = _turns.setdefault(op, threading.RLock())
    with host.forks_postponed():
        while not turn.acquire(blocking=False):
            host.sleep(0.01)
        try:
            yield
        finally:
            turn.release()


def load_once(definition: OpDefinition) -> LoadedOp:
    """Load an op whose sources are not edited while a program runs. Only other settings make it look again."""
    request = (definition.name, settings.snapshot())
    if request not in _by_settings:
        with _turn(definition.name):
            if request not in _by_settings:
                _by_settings[request] = again.if_sources_change(
                    lambda: _find_or_build(Search(definition), BuildOptions())
                )
    return _by_settings[request]


def load_current(definition: OpDefinition, options: BuildOptions) -> LoadedOp:
    """Load an op as its sources and flags are now. An open version serves only if nothing that it read has changed."""
    with _turn(definition.name):
        return again.if_sources_change(lambda: _current(definition, options))


def _current(definition: OpDefinition, options: BuildOptions) -> LoadedOp:
    versions = _versions.setdefault((definition.name, definition.result), {})
    search = Search(definition, versions)
    latest = itertools.islice(reversed(versions.values()), _LATEST_TRIED)
    op = next(filter(search.is_current, latest), None) or _find_or_build(search, options)
    versions.pop(op.info.path, None)
    versions[op.info.path] = op
    return op


def _find_or_build(search: Search, options: BuildOptions) -> LoadedOp:
    if settings.no_compile():
        if op := search.open_best(can_build=False):
            return op
        raise search.miss()
    if op := search.open_if_none_better_can_be_built():
        return op
    from opbuild.store import known_limits

    if known_limits.why_nothing_can_be_built(search.required) and (op := search.open_best(can_build=False)):
        return op
    from opbuild.jit import miss  # only now the code that locks, builds and writes

    return miss.build_on_miss(search, options)
