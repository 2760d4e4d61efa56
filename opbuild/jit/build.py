"""The one way that an entry is built, for a load, for `prebuild` and for a wheel."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from opbuild import diagnose, settings
from opbuild.compile import clangd, library
from opbuild.compile.adapter import runner
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity
from opbuild.errors import OpBuildError, announce, logger
from opbuild.jit import opening, verify
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops import digest, folders
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.probe import elf, scratch
from opbuild.store import known_limits, lock, logs, publish, selection, size_limit
from opbuild.store.layout import Entry, Origin, Store
from opbuild.store.manifest import Manifest


class BuildRequest(Protocol):
    """What a caller wants built, and how to tell that another process has built it meanwhile."""

    definition: OpDefinition
    inputs: BuildInputs  # for the best target
    store: Store
    lock_name: str  # the same in all processes that want the same thing
    is_for_use: bool  # this process will run the op, so it is opened here, and a failure to keep it is not fatal
    options: BuildOptions

    @property
    def unopenable(self) -> Collection[Path]:
        """Entries that this process has failed to open."""

    def look_again(self) -> LoadedOp | None:
        """The stored op that makes a build needless, if there is one by now."""

    def plan(self) -> Plan | LoadedOp:
        """The plan, or a stored op that is as good as the plan's result would be."""


def build_entry(request: BuildRequest) -> LoadedOp:
    """Lock, look again, compile, verify, publish, and trim the cache."""
    store = request.store
    limit = 0 if store.origin.is_shipped else settings.cache_max_size()
    op = _build_in_turn(request)
    if limit and op.origin is Origin.BUILT:
        size_limit.note_growth(store, op.info.path.parent)
        size_limit.enforce(store, limit)
    return op


def _build_in_turn(request: BuildRequest) -> LoadedOp:
    op, store, activity = request.definition.name, request.store, Activity()
    with contextlib.ExitStack() as held:
        failure = None
        if not store.origin.is_shipped:
            lock_name = f"{op}-{request.lock_name}"
            places = [each.path for kind in folders.KINDS for each in folders.of(kind, request.inputs)]
            failure = lock.SharedFailure(store, lock_name, places)
            held.enter_context(lock.take_turn(store, op, lock_name, activity.is_working))
        activity.note_a_sign()
        if found := request.look_again():
            return found
        if failure:
            held.enter_context(failure.raised_or_shared())
        try:
            return _plan_and_build(request, activity)
        except OSError as error:
            raise diagnose.of_os_error(error, scratch.for_tools()).error(f"cannot build {op}") from None


def _plan_and_build(request: BuildRequest, activity: Activity) -> LoadedOp:
    store = request.store
    with runner.started(request.definition.name, store.home / "staging") as worker:
        plan = request.plan()
        if isinstance(plan, LoadedOp):
            return plan
        _announce(plan)
        started = time.monotonic()
        commands = worker.commands_for(plan)
        if request.options.compile_commands:
            clangd.write_database([commands], request.options.compile_commands)
        compiled = library.build(plan, commands, worker, store, activity, precompiles=request.options.precompiles)
        _report(request, compiled.log)
        built = Entry(compiled.library.parent, Origin.BUILT, _describe(plan, compiled))
        built = verify.in_a_child(plan, built, is_opened_here=request.is_for_use)
        op = _open_and_publish(request, plan, built) if request.is_for_use else _publish(store, built)
    logger.info("built %s in %.1f s", op.info.path, time.monotonic() - started)
    return op


def record_any_limit(plan: Plan, required: selection.LoadRequirements, store: Store) -> selection.Rank:
    """The rank of what the plan builds. If that is short of the best, later loads need not plan again."""
    rank = selection.rank(plan.target.name, plan.trial.cpu_model, plan.archs, plan.cuda_version, required)
    if rank != selection.IDEAL:
        known_limits.record(store, required, rank, plan.rejections, plan.reasons)
    return rank


def _announce(plan: Plan) -> None:
    why = f", because {plan.cuda.why_not_nvcc}" if plan.cuda and plan.nvrtc else ""
    announce(f"building {plan.op} for {plan.label} with {plan.tools}{why}")
    for note in dict.fromkeys((*plan.notes, *(plan.cuda.changes if plan.cuda else ()))):
        logger.warning("opbuild: %s: %s", plan.op, note)


def _report(request: BuildRequest, log: str) -> None:
    path = "" if request.store.origin.is_shipped else logs.keep(request.store, request.definition.name, log)
    if request.options.verbose:
        heading = f"this log is kept in {path}" if path else "the build ran these commands"
        announce(f"{heading}\n{log.rstrip()}")


def _describe(plan: Plan, compiled: library.Compiled) -> Manifest:
    return Manifest(
        op=plan.op,
        key=plan.key,
        source_digest=plan.source_digest,
        machine=plan.target.machine,
        cpu_target=plan.target.name,
        cpu_features=plan.trial.features,
        cuda_archs=plan.archs,
        cuda_version=plan.cuda_version,
        glibc=elf.glibc_needed(compiled.library),
        abi=plan.abi,
        library_sha256=digest.of_file(compiled.library),
        library_size=compiled.library.stat().st_size,
        built_with=plan.key_inputs,
        looked_for=compiled.looked_for,
        library_facts=elf.facts_of(compiled.library),
        ties=compiled.ties,
        code_sha256=elf.code_digest(compiled.library),
    )


def _not_kept(store: Store, built: Entry, error: OSError) -> OpBuildError:
    return diagnose.of_os_error(error, store.root).error(f"{built.manifest.op} was built, but not kept in {store.root}")


def _publish(store: Store, built: Entry) -> LoadedOp:
    try:
        with publish.staged(store, built.library, built.manifest) as staged:
            return LoadedOp(publish.publish(store, staged), built=True)
    except OSError as error:
        raise _not_kept(store, built, error) from None


def _open_and_publish(request: BuildRequest, plan: Plan, built: Entry) -> LoadedOp:
    """The library is opened before the rename, so one that does not open is never seen and no prune can come between.

    Debuggers go by the name under which it was opened. So that name is a link, which follows it to where it ends up.
    """
    store, handle = request.store, None
    lasting = built._replace(folder=scratch.lasting_name(store.home / "staging"))
    try:
        with publish.staged(store, built.library, built.manifest) as staged:
            lasting.folder.symlink_to(staged.folder)
            try:
                handle = verify.by_opening(plan, lasting)
                entry = publish.publish(store, staged, request.unopenable)
            finally:
                lasting.folder.unlink()
    except OSError as error:
        logger.warning("%s\n  this process uses it, and the next will build it again", _not_kept(store, built, error))
        lasting.folder.mkdir()
        shutil.move(built.library, lasting.library)
        entry = lasting
        if handle is None:
            handle = verify.by_opening(plan, lasting)
    else:
        lasting.folder.symlink_to(entry.folder)
    opening.note_move(handle, entry.library)
    return LoadedOp(entry, handle, built=True)
