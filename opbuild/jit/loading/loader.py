"""Loads an op, and holds the tables of what this process has loaded."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from opbuild.base import settings
from opbuild.base.system import host
from opbuild.errors import MissingFile, SourcesChanged, announce, logger
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest, OpSpec, Result

_by_settings: dict[tuple[str, tuple[str | None, ...]], LoadedOp] = {}
# By library, the latest last. A library cannot be closed again.
_versions: dict[tuple[str, Result], dict[Path, LoadedOp]] = {}
_LATEST_TRIED = 4  # any other is found through its store
_MOST_ATTEMPTS = 8
_thread_locks: dict[str, threading.RLock] = {}
host.after_fork(_thread_locks.clear)  # a thread that holds one does not exist in the child


@contextlib.contextmanager
def _thread_lock(op: str) -> Iterator[None]:
    """Make threads that ask for one op take turns, so that they get one load."""
    lock = _thread_locks.setdefault(op, threading.RLock())
    with host.forks_postponed():
        while not lock.acquire(blocking=False):
            host.sleep(0.01)
        try:
            yield
        finally:
            lock.release()


def retry_if_sources_change(spec: OpSpec, attempt: Callable[[], LoadedOp]) -> LoadedOp:
    """Call `attempt` again if its inputs change under it, as they do when each rank writes the same file."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return attempt()
        except (SourcesChanged, MissingFile) as error:
            if isinstance(error, MissingFile) and not spec.texts:
                raise
            announce(f"{': '.join((error.summary, *error.found[:1]))}, so it starts again")
            from opbuild.cache.store import inline  # a warm load does not need it

            inline.write(spec.name, spec.texts)  # `cache clear` may have removed inline sources
    return attempt()


def _note_in_any_recording(spec: OpSpec) -> None:
    if recording := settings.recording():
        from opbuild.jit.recording import file, ops

        file.note(recording, ops.to_json(spec))


def load_once(spec: OpSpec) -> LoadedOp:
    """Load an op whose sources are not edited while a program runs. Only other settings make it look again."""
    key = (spec.name, settings.snapshot())
    if key not in _by_settings:
        with _thread_lock(spec.name):
            if key not in _by_settings:
                op = retry_if_sources_change(spec, lambda: _find_or_build(Search(spec), OpRequest(spec)))
                _note_in_any_recording(spec)
                _by_settings[key] = op
    return _by_settings[key]


def load_op(request: OpRequest) -> LoadedOp:
    """Load an op as its sources and flags are now, and let its module be imported by its name."""
    spec = request.spec
    with _thread_lock(spec.name):
        op = retry_if_sources_change(spec, lambda: _current(request))
    _note_in_any_recording(spec)
    if isinstance(op.handle, ModuleType) and vars(op.handle).get("__file__") == str(op.info.path):
        from opbuild.jit.loading import importable  # a load of our own kernels does not need it

        importable.offer(spec.name, op.handle)
    if request.verbose:
        announce(f"loaded {spec.name} for {op.info.target} from {op.info.path}")
    return op


def _current(request: OpRequest) -> LoadedOp:
    """Return an open version of the op if nothing that it read has changed, or else find or build one."""
    versions = _versions.setdefault((request.spec.name, request.spec.result), {})
    search = Search(request.spec, versions)
    latest = itertools.islice(reversed(versions.values()), _LATEST_TRIED)
    op = next(filter(search.is_current, latest), None) or _find_or_build(search, request)
    versions.pop(op.info.path, None)
    versions[op.info.path] = op
    return op


def _find_or_build(search: Search, request: OpRequest) -> LoadedOp:
    if settings.no_compile():
        if op := search.open_best(Situation.CANNOT_BUILD):
            return op
        raise search.miss()
    if op := search.open_if_none_better_can_be_built():
        return op
    from opbuild.jit.loading import known_limits

    lack = known_limits.why_nothing_can_be_built(search.required)
    if lack and (op := search.open_best(Situation.CANNOT_BUILD)):
        if settings.text("CXX") and not (request.spec.serves_any_toolchain or op.origin.is_shipped):
            logger.warning("opbuild: %s is from another toolchain than CXX asks for, as %s", request.spec.name, lack)
        return op
    from opbuild.jit.building import on_a_miss  # only now the code that locks, builds and writes

    return on_a_miss.build_or_fall_back(search, request)
