"""Builds one op ahead of time, for this machine or for others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opbuild import diagnose, settings
from opbuild.compile import planning
from opbuild.compile.plan import Plan
from opbuild.jit import again, build
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops.definition import OpDefinition
from opbuild.ops.freshness import Leniency
from opbuild.ops.sources import Sources
from opbuild.probe import cpu as cpu_probe
from opbuild.store import layout, places, publish, requirements, selection, shelves
from opbuild.store.layout import Origin, Store
from opbuild.store.manifest import Unreadable
from opbuild.store.selection import LoadRequirements
from opbuild.targets import cpu, gpu


@dataclass(frozen=True)
class Request:
    """The machines to build for. The default is this one."""

    cpu_targets: tuple[cpu.CpuTarget, ...] = ()
    cuda_archs: tuple[gpu.CudaArch, ...] = ()
    portable: bool = False


@dataclass(frozen=True)
class Job:
    """One entry to build."""

    plan: Plan
    reasons: tuple[str, ...]
    required: LoadRequirements | None = None  # set if the build is meant for this machine


def jobs_for(definition: OpDefinition, request: Request) -> list[Job]:
    archs = (request.cuda_archs or settings.cuda_archs()) if definition.cuda else ()
    gpus = None
    # Named architectures are built exactly, whatever GPU the build machine has.
    if definition.cuda and not (archs or request.portable or settings.wants_every_cuda_arch()):
        visible = requirements.visible_gpus(definition)
        gpus = visible if visible.devices else None
    if (definition.tuned and request.cpu_targets) or (
        request.portable and (definition.tuned or definition.asked_target)
    ):
        targets = (request.cpu_targets if definition.tuned else ()) or requirements.portable_targets(definition)
        plans = [planning.make(definition, [target], gpus=gpus, archs=archs) for target in targets]
        return [Job(plan, (f"{plan.target.name} was asked for", *plan.reasons)) for plan in plans]
    targets, reasons = requirements.targets_for(definition)
    # What the op's flags ask for by name is built whether or not it runs here.
    has_a_fallback = targets[0].is_as_asked and len(targets) > 1
    plan = planning.make(definition, targets, cpu=cpu_probe.probe() if has_a_fallback else None, gpus=gpus, archs=archs)
    if definition.tuned and not plan.target.is_as_asked:
        reasons += (f"{plan.target.name} is the best that the CPU, the OS, the compiler and the settings allow",)
    required = requirements.of(definition) if gpus or not definition.cuda else None
    return [Job(plan, (*plan.reasons, *reasons), required)]


class _ExactRequest:
    """A request for exactly one plan's entry, which this process will not use."""

    is_for_use = False
    options = BuildOptions()
    unopenable = ()

    def __init__(self, job: Job, store: Store) -> None:
        self._plan, self.store, self.definition = job.plan, store, job.plan.definition
        self.inputs = job.plan.inputs
        self.lock_name = job.required.identity if job.required else job.plan.key[: layout.SHORT]

    def look_again(self) -> LoadedOp | None:
        plan = self._plan
        shelf = self.store.shelf(plan.op, plan.target.name, plan.source_digest)
        sources = Sources(plan.definition, plan.inputs)
        for folder in shelves.candidates(shelf, sources.digest_of_file):
            try:
                entry = layout.read_entry(folder, self.store.origin)
                if entry.manifest.key != plan.key or selection.why_stale(entry.manifest, sources, Leniency.NONE):
                    continue
                entry.verify()
            except Unreadable:
                continue
            try:
                publish.make_newest(entry)  # what was asked for last is what loads should take
            except OSError as error:
                summary = f"{plan.op} is built already, but loads would take a newer entry beside {entry.folder}"
                raise diagnose.of_os_error(error, entry.folder).error(summary) from None
            return LoadedOp(entry)
        return None

    def plan(self) -> Plan:
        return self._plan


def run(job: Job, store: Store) -> LoadedOp:
    """The job's op, not opened."""

    def attempt() -> LoadedOp:
        plan = replace(job.plan, source_digest=Sources(job.plan.definition, job.plan.inputs).digest)
        return build.build_entry(_ExactRequest(replace(job, plan=plan), store))

    op = again.if_sources_change(attempt)
    if not store.origin.is_shipped:
        with contextlib.suppress(OSError):  # where that cannot be written, nothing can be trimmed either
            layout.pin_of(op.info.path.parent).touch()
    if job.required:
        build.record_any_limit(job.plan, job.required, store)
    return op


@contextlib.contextmanager
def store_at(output: Path | None) -> Iterator[Store]:
    """A store for OPBUILD_PATH or a wheel, or else the cache."""
    store = Store(output, Origin.PREBUILT) if output else places.writable()
    try:
        (store.home / "staging").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise diagnose.of_os_error(error, store.root).error(f"cannot write to {store.root}") from None
    try:
        yield store
    finally:
        if output:
            with contextlib.suppress(OSError):
                (store.home / "staging").rmdir()
