"""Loads an op, and holds the tables of what this process has loaded."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

from opbuild import settings
from opbuild.deps.freshness import Leniency
from opbuild.errors import logger
from opbuild.library import retry
from opbuild.library.op import LoadedOp
from opbuild.library.spec import OpRequest, OpSpec, Result
from opbuild.loader.search import Search
from opbuild.system import host

_by_settings: dict[tuple[str, tuple[str | None, ...]], LoadedOp] = {}
# By library, the latest last. A library cannot be closed again.
_versions: dict[tuple[str, Result], dict[Path, LoadedOp]] = {}
_LATEST_TRIED = 4  # any other is found through its store
_turns: dict[str, threading.RLock] = {}
host.after_fork(_turns.clear)  # a thread that holds one does not exist in the child


@contextlib.contextmanager
def _turn(op: str) -> Iterator[None]:
    """Make threads that ask for one op take turns, so that they get one load."""
    turn = _turns.setdefault(op, threading.RLock())
    with host.forks_postponed():
        while not turn.acquire(blocking=False):
            host.sleep(0.01)
        try:
            yield
        finally:
            turn.release()


def load_once(spec: OpSpec) -> LoadedOp:
    """Load an op whose sources are not edited while a program runs. Only other settings make it look again."""
    key = (spec.name, settings.snapshot())
    if key not in _by_settings:
        with _turn(spec.name):
            if key not in _by_settings:
                _by_settings[key] = retry.if_sources_change(spec, lambda: _find_or_build(Search(spec), OpRequest(spec)))
    return _by_settings[key]


def load_current(request: OpRequest) -> LoadedOp:
    """Load an op as its sources and flags are now. An open version serves only if nothing that it read has changed."""
    with _turn(request.spec.name):
        return retry.if_sources_change(request.spec, lambda: _current(request))


def _current(request: OpRequest) -> LoadedOp:
    versions = _versions.setdefault((request.spec.name, request.spec.result), {})
    search = Search(request.spec, versions)
    latest = itertools.islice(reversed(versions.values()), _LATEST_TRIED)
    op = next(filter(search.is_current, latest), None) or _find_or_build(search, request)
    versions.pop(op.info.path, None)
    versions[op.info.path] = op
    return op


def _find_or_build(search: Search, request: OpRequest) -> LoadedOp:
    if settings.no_compile():
        if op := search.open_best(Leniency.CANNOT_BUILD):
            return op
        raise search.miss()
    if op := search.open_if_none_better_can_be_built():
        return op
    from opbuild.store import known_limits

    lack = known_limits.why_nothing_can_be_built(search.required)
    if lack and (op := search.open_best(Leniency.CANNOT_BUILD)):
        if settings.text("CXX") and not (request.spec.serves_any_toolchain or op.origin.is_shipped):
            logger.warning("opbuild: %s is from another toolchain than CXX asks for, as %s", request.spec.name, lack)
        return op
    from opbuild.loader import building  # only now the code that locks, builds and writes

    return building.build_or_fall_back(search, request)
