"""Loads an op, and remembers the ops that this process has loaded."""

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
from opbuild.jit.spec import LoadResult, OpRequest, OpSpec

_by_settings: dict[tuple[str, tuple[str | None, ...]], LoadedOp] = {}
# Every open version of each op, by library path, with the most recently used last. Libraries are never closed.
_versions: dict[tuple[str, LoadResult], dict[Path, LoadedOp]] = {}
_LATEST_TRIED = 4  # only this many open versions are checked directly; older versions are found through their store
_MOST_ATTEMPTS = 8
_thread_locks: dict[str, threading.RLock] = {}
host.after_fork(_thread_locks.clear)  # the threads that held these locks do not exist in a forked child


@contextlib.contextmanager
def _thread_lock(op: str) -> Iterator[None]:
    """Let only one thread at a time load this op, so that all threads get the same result."""
    lock = _thread_locks.setdefault(op, threading.RLock())
    with host.forks_postponed():
        while not lock.acquire(blocking=False):
            host.sleep(0.01)
        try:
            yield
        finally:
            lock.release()


def retry_if_sources_change(spec: OpSpec, attempt: Callable[[], LoadedOp]) -> LoadedOp:
    """Call `attempt`, and retry if the sources change meanwhile, as they do when every rank writes the same file."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return attempt()
        except (SourcesChanged, MissingFile) as error:
            if isinstance(error, MissingFile) and not spec.texts:
                raise
            announce(f"{': '.join((error.summary, *error.found[:1]))}, so it starts again")
            from opbuild.cache.store import inline  # imported late, to keep a warm load fast

            inline.write(spec.name, spec.texts)  # `cache clear` may have removed inline sources
    return attempt()


def _note_in_any_recording(spec: OpSpec) -> None:
    if recording := settings.recording():
        from opbuild.jit.recording import file, ops

        file.note(recording, ops.to_json(spec))


def load_once(spec: OpSpec) -> LoadedOp:
    """Load an op whose sources never change while a program runs. Search again only if the settings have changed."""
    key = (spec.name, settings.snapshot())
    if key not in _by_settings:
        with _thread_lock(spec.name):
            if key not in _by_settings:
                op = retry_if_sources_change(spec, lambda: _find_or_build(Search(spec), OpRequest(spec)))
                _note_in_any_recording(spec)
                _by_settings[key] = op
    return _by_settings[key]


def load_op(request: OpRequest) -> LoadedOp:
    """Load an op from its current sources and flags, and make its module importable by name."""
    spec = request.spec
    with _thread_lock(spec.name):
        op = retry_if_sources_change(spec, lambda: _current_version(request))
    _note_in_any_recording(spec)
    if isinstance(op.handle, ModuleType) and vars(op.handle).get("__file__") == str(op.info.path):
        from opbuild.jit.loading import importable  # imported late, as opbuild's own kernels do not need it

        importable.offer(spec.name, op.handle)
    if request.verbose:
        announce(f"loaded {spec.name} for {op.info.target} from {op.info.path}")
    return op


def _current_version(request: OpRequest) -> LoadedOp:
    """Return an open version of the op if its inputs are unchanged, or else find or build the current version."""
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
    from opbuild.jit.building import on_a_miss  # imported late: this code locks, builds and writes

    return on_a_miss.build_or_fall_back(search, request)
