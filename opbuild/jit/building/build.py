"""Builds an entry. A load, `prebuild` and a wheel each take the lock, search again, plan, and then call `build`."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import scratch
from opbuild.cache.deps import folders
from opbuild.cache.objects.progress import Activity
from opbuild.cache.store import header_room, lock, logs, places, publish, size_limit
from opbuild.cache.store.layout import Entry, Origin, Store
from opbuild.errors import OpBuildError, announce, logger
from opbuild.jit.building import clangd, runner, verify
from opbuild.jit.building.compiling import Compilation
from opbuild.jit.building.plan import Plan
from opbuild.jit.loading import known_limits, opener, selection
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest, OpSpec


class BuildLock:
    """The lock for building one op into `store`. Objects and logs always go to `cache`, which may be another store."""

    def __init__(self, spec: OpSpec, store: Store, cache: Store, name: str) -> None:
        self.store, self.cache = store, cache
        self.activity, self.has_compiled, self._op = Activity(), False, spec.name
        paths = [each.path for kind in folders.KINDS for each in folders.for_search(kind, spec.inputs)]
        self._failure = lock.SharedFailure(self.cache, name, paths)

    @contextlib.contextmanager
    def working(self) -> Iterator[runner.Worker]:
        """Start a worker, which imports cpp_extension while the caller plans. Share any failure with the waiters."""
        self.activity.note_a_sign()
        with self._failure.raised_or_shared():
            try:
                with runner.started(self._op, self.store.home / "staging") as worker:
                    yield worker
            except OSError as error:
                if isinstance(error, OpBuildError):
                    raise
                raise diagnose.from_os_error(error, scratch.for_tools()).error(f"cannot build {self._op}") from None


def _cache_beside(store: Store, stack: contextlib.ExitStack) -> Store:
    """Return the cache for a build into `store`. Without a writable cache, use a temporary folder inside `store`."""
    try:
        return places.writable() if store.origin.is_shipped else store
    except OpBuildError:
        places.prepare(lent := Store(stack.enter_context(publish.staging(store)), Origin.CACHE))
        return lent


@contextlib.contextmanager
def locked(spec: OpSpec, store: Store, identity: str) -> Iterator[BuildLock]:
    """Hold the lock for building the op with this identity. If the block has compiled, trim the cache afterwards."""
    name, limit = f"{spec.name}-{identity}", settings.cache_max_size()
    with contextlib.ExitStack() as stack:
        held = BuildLock(spec, store, _cache_beside(store, stack), name)
        header_room.free_space(held.cache, limit)
        with lock.hold(held.cache, spec.name, name, held.activity.is_working):
            yield held
        if held.has_compiled:
            size_limit.enforce(held.cache, limit)


def build(
    plan: Plan, request: OpRequest, held: BuildLock, worker: runner.Worker, search: Search | None = None
) -> LoadedOp:
    """Compile, link, verify and publish the op.

    A load passes its `search`. The op is then opened too, and is returned even if it cannot be stored.
    """
    _announce(plan)
    started, commands = time.monotonic(), worker.commands_for(plan)
    if (folder := plan.inputs.build_directory) and os.access(folder, os.W_OK):
        clangd.write_database([commands], Path(folder, "compile_commands.json"))

    compilation = Compilation(plan, commands, worker, held.cache, precompiles=request.precompiles)
    built, log = compilation.run(held.activity, is_shipped=held.store.origin.is_shipped)
    held.has_compiled, kept = True, logs.keep(held.cache, plan.op, log)
    if request.verbose:
        announce(f"{f'this log is kept in {kept}' if kept else 'the build ran these commands'}\n{log.rstrip()}")

    for op in search.open_already.values() if search and plan.why_untrackable else ():
        if (op.manifest.source_digest, op.manifest.code_sha256) == (plan.source_digest, built.manifest.code_sha256):
            return op  # this code is open already, and a second copy could not register its operators
    built = verify.in_a_child(plan, built, is_opened_here=bool(search))

    op = _open_and_publish(plan, built, held.store, search.unopenable) if search else _publish(built, held.store)
    if held.store == held.cache:
        size_limit.note_growth(held.cache, op.info.path.parent)
    logger.info("built %s in %.1f s", op.info.path, time.monotonic() - started)
    return op


def record_any_limit(plan: Plan, required: selection.LoadRequirements, store: Store) -> selection.Rank:
    """Return the rank of the planned entry. Record a rank below the ideal, so that later loads skip planning."""
    rank = selection.rank(
        plan.target.name, plan.trial.cpu_model, plan.toolchain.archs, plan.toolchain.cuda_version, required
    )
    if rank != selection.IDEAL:
        known_limits.record(store, required, rank, plan.rejections, plan.reasons)
    return rank


def _announce(plan: Plan) -> None:
    toolchain = plan.toolchain
    why = f", because {toolchain.why_not_nvcc}" if toolchain.nvrtc else ""
    announce(f"building {plan.op} for {plan.label} with {plan.tools}{why}")
    untracked = [f"it is built each time, as {plan.why_untrackable}"] if plan.why_untrackable else []
    for note in dict.fromkeys((*plan.notes, *(toolchain.cuda.changes if toolchain.cuda else ()), *untracked)):
        logger.warning("opbuild: %s: %s", plan.op, note)


def _not_kept(built: Entry, store: Store, error: OSError) -> OpBuildError:
    summary = f"{built.manifest.op} was built, but not kept in {store.root}"
    return diagnose.from_os_error(error, store.root).error(summary)


def _publish(built: Entry, store: Store) -> LoadedOp:
    try:
        with publish.staged(store, built.library, built.manifest) as staged:
            return LoadedOp(publish.publish(store, staged), built=True)
    except OSError as error:
        raise _not_kept(built, store, error) from None


def _open_and_publish(plan: Plan, built: Entry, store: Store, unopenable: Collection[Path]) -> LoadedOp:
    """Open the library and then publish it, so that a broken library is never visible and pruning cannot interfere.

    Debuggers read a library from the path by which it was opened. So that path is a symlink, which points first to the
    staging folder and then to the published entry.
    """
    handle, lasting = None, built._replace(folder=scratch.lasting_name(store.home / "staging"))
    try:
        with publish.staged(store, built.library, built.manifest) as staged:
            lasting.folder.symlink_to(staged.folder)
            try:
                handle = verify.by_opening(plan, lasting)
                entry = publish.publish(store, staged, unopenable)
            finally:
                lasting.folder.unlink()
    except OSError as error:
        if isinstance(error, OpBuildError):
            raise
        logger.warning("%s\n  this process uses it, and the next will build it again", _not_kept(built, store, error))
        lasting.folder.mkdir()
        shutil.move(built.library, lasting.library)
        entry = lasting
        if handle is None:
            handle = verify.by_opening(plan, lasting)
    else:
        lasting.folder.symlink_to(entry.folder)
    opener.note_move(handle, entry.library)
    return LoadedOp(entry, handle, built=True)
