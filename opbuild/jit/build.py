"""The one way that an entry is built, for a load, for `prebuild` and for a wheel."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from opbuild.compile import runner
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity
from opbuild.errors import OpBuildError, announce, logger
from opbuild.jit import verify
from opbuild.jit.op import Op, of_entry
from opbuild.ops import digest, opening
from opbuild.ops.definition import OpDefinition
from opbuild.probe import diagnose, scratch
from opbuild.store import limits, lock, notes, publish, selection
from opbuild.store.layout import Entry, Store
from opbuild.store.manifest import Manifest
from opbuild.targets import gpu


class Order(Protocol):
    """What a caller wants built, and how to tell that another process has built it meanwhile."""

    definition: OpDefinition
    store: Store
    lock_name: str  # the same in all processes that want the same thing
    is_for_use: bool  # this process will run the op, so it is opened here, and a failure to keep it is not fatal
    verbose: bool  # show the commands and the warnings

    @property
    def unopenable(self) -> Collection[Path]:
        """Entries that this process has failed to open."""

    def look_again(self) -> Op | None:
        """The stored op that makes a build needless, if there is one by now."""

    def plan(self) -> Plan | Op:
        """The plan, or a stored op that is as good as the plan's result would be."""


def build_entry(order: Order) -> Op:
    """Lock, look again, compile, verify, publish."""
    op, store, activity = order.definition.name, order.store, Activity()
    with contextlib.ExitStack() as held:
        failure = None
        if store.origin == "cache":  # a folder that is to be shipped gets no lock files
            failure = lock.SharedFailure(store, f"{op}-{order.lock_name}")
            held.enter_context(lock.take_turn(store, op, f"{op}-{order.lock_name}", activity.is_working))
        activity.note_a_sign()
        if found := order.look_again():
            return found
        if failure:
            held.enter_context(failure.raised_or_shared())
        try:
            worker = held.enter_context(runner.started(store, activity))
            if isinstance(plan := order.plan(), Op):
                return plan
            _announce(plan)
            started = time.monotonic()
            compiled = worker.compile(plan)
            _report(order, compiled.log)
            built = _verify_and_publish(order, plan, Entry(compiled.library.parent, "built", _describe(plan, compiled)))
        except OSError as error:
            raise diagnose.of_os_error(error, scratch.for_tools()).error(f"cannot build {op}") from None
        logger.info("built %s in %.1f s", built.info.path, time.monotonic() - started)
        return built


def record_any_limit(plan: Plan, required: selection.LoadRequirements, store: Store) -> selection.Rank:
    """The rank of what the plan builds. If that is short of the best, later loads need not plan again."""
    rank = selection.rank(plan.target.name, plan.archs, plan.cuda_version, required)
    if rank != selection.IDEAL:
        limits.record(store, required, rank, plan.rejections, plan.reasons)
    return rank


def _announce(plan: Plan) -> None:
    why = f", because {plan.cuda.why_not_nvcc}" if plan.cuda and plan.nvrtc else ""
    announce(f"building {plan.op} for {plan.label} with {plan.tools}{why}")
    notes = list(plan.inputs.notes)
    if plan.cuda and plan.cuda.dropped:
        dropped = gpu.label(plan.cuda.dropped)
        notes.append(f"not all of TORCH_CUDA_ARCH_LIST can be built, so what no GPU here needs is left out: {dropped}")
    for note in notes:
        logger.warning("opbuild: %s: %s", plan.op, note)


def _report(order: Order, log: str) -> None:
    """Our own kernels have no warnings to show, and a folder that is to be shipped gets no logs."""
    is_kept = order.definition.links_torch and order.store.origin == "cache"
    path = notes.keep_log(log, order.definition.name, order.store.home / "logs") if is_kept else ""
    if order.verbose:
        announce(f"{f'this log is kept in {path}' if path else 'the build ran these commands'}\n{log.rstrip()}")


def _glibc_floor(library: bytes) -> tuple[int, ...]:
    """The newest symbol version that the library names in its string tables."""
    versions = re.findall(rb"\0GLIBC_([0-9]+)\.([0-9]+)", library)
    return max(((int(major), int(minor)) for major, minor in versions), default=())


def _describe(plan: Plan, compiled: runner.Compiled) -> Manifest:
    library = compiled.library
    if digest.of_op(plan.definition, plan.inputs) != plan.source_digest:
        raise OpBuildError(f"the sources of {plan.op} changed while it was built", fix="run again")
    return Manifest(
        op=plan.op,
        key=plan.key,
        source_digest=plan.source_digest,
        machine=plan.target.machine,
        cpu_target=plan.target.name,
        cpu_features=plan.target.features,
        cuda_archs=plan.archs,
        cuda_version=plan.cuda_version,
        glibc=_glibc_floor(library.read_bytes()),
        abi=plan.abi,
        library_sha256=digest.of_file(library),
        library_size=library.stat().st_size,
        built_with=plan.key_inputs,
        files_read=compiled.files_read,
    )


def _verify_and_publish(order: Order, plan: Plan, built: Entry) -> Op:
    """A load opens the library before the rename, so that no prune can take it away first."""
    store, handle = order.store, None
    if not order.is_for_use:
        verify.in_a_child(plan, built)
    try:
        with publish.staged(store, built.library, built.manifest) as staged:
            handle = verify.and_open(plan, staged) if order.is_for_use else None
            entry = publish.publish(store, staged, order.unopenable)
            if order.is_for_use and plan.definition.links_torch:
                opening.note_move(handle, staged.library, entry.library)
            return of_entry(entry, handle, built=True)
    except OSError as error:
        problem = diagnose.of_os_error(error, store.root)
    not_kept = problem.error(f"{plan.op} was built, but not kept in {store.root}")
    if not order.is_for_use:
        raise not_kept
    logger.warning("%s\n  this process uses it, and the next will build it again", not_kept)
    return of_entry(built, verify.and_open(plan, built) if handle is None else handle, built=True)
