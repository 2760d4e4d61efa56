"""Builds one op ahead of time, for this machine or for others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.targets import cpu, gpu
from opbuild.cache.store import layout, places, publish
from opbuild.cache.store.layout import Origin, Store
from opbuild.cache.store.manifest import FILE_NAME, Manifest, Unreadable
from opbuild.jit.building import build, planning
from opbuild.jit.building.plan import Plan
from opbuild.jit.loading import loader, policy, requirements
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.selection import LoadRequirements
from opbuild.jit.spec import OpRequest
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain import torch_build


@dataclass(frozen=True)
class Machines:
    """The machines to build for. The default is this one."""

    cpu_targets: tuple[cpu.CpuTarget, ...] = ()
    cuda_archs: tuple[gpu.CudaArch, ...] = ()
    portable: bool = False


@dataclass(frozen=True)
class PlannedEntry:
    """One entry to build."""

    request: OpRequest
    plan: Plan
    reasons: tuple[str, ...]
    required: LoadRequirements | None = None  # set if the build is meant for this machine


def plan_for(request: OpRequest, machines: Machines) -> list[PlannedEntry]:
    spec = request.spec
    archs = (machines.cuda_archs or settings.cuda_archs()) if spec.cuda else ()
    gpus = None
    # Named architectures are built exactly, whatever GPU the build machine has.
    if spec.cuda and not (archs or machines.portable or settings.wants_every_cuda_arch()):
        visible = requirements.visible_gpus(spec)
        gpus = visible if visible.devices else None
    if (spec.tuned and machines.cpu_targets) or (machines.portable and (spec.tuned or spec.asked_target)):
        targets = (machines.cpu_targets if spec.tuned else ()) or requirements.portable_targets(spec)
        plans = [planning.make(request, [target], gpus=gpus, archs=archs) for target in targets]
        return [PlannedEntry(request, plan, (f"{plan.target.name} was asked for", *plan.reasons)) for plan in plans]
    targets, reasons = requirements.targets_for(spec)
    # What the op's flags ask for by name is built whether or not it runs here.
    has_a_fallback = targets[0].is_as_asked and len(targets) > 1
    plan = planning.make(request, targets, cpu=cpu_probe.probe() if has_a_fallback else None, gpus=gpus, archs=archs)
    if spec.tuned and not plan.target.is_as_asked:
        reasons += (f"{plan.target.name} is the best that the CPU, the OS, the compiler and the settings allow",)
    required = requirements.for_this_process(spec) if gpus or not spec.cuda else None
    return [PlannedEntry(request, plan, (*plan.reasons, *reasons), required)]


def _may_have_other_headers(manifest: Manifest) -> bool:
    """Return whether torch's headers may have been patched since this entry was built. A load does not ask that."""
    recorded = manifest.built_with.get("torch_headers")
    return recorded != "" and recorded != torch_build.probe().headers_digest()


def _already_built(plan: Plan, store: Store) -> LoadedOp | None:
    sources, bucket = plan.spec.sources(plan.inputs), store.bucket(plan.op, plan.target.name, plan.source_digest)
    for folder in layout.newest_first(bucket, FILE_NAME, layout.MOST_TRIED):
        try:
            entry = layout.read_entry(folder, store.origin)
            if entry.manifest.key != plan.key or policy.objection(entry.manifest, sources, Situation.CAN_BUILD):
                continue
            if plan.spec.uses_torch and _may_have_other_headers(entry.manifest):
                continue
            entry.verify()
        except Unreadable:
            continue
        try:
            publish.make_newest(entry)  # what was asked for last is what loads should take
        except OSError as error:
            summary = f"{plan.op} is built already, but loads would take a newer entry beside {entry.folder}"
            raise diagnose.from_os_error(error, entry.folder).error(summary) from None
        return LoadedOp(entry)
    return None


def run(planned: PlannedEntry, store: Store) -> LoadedOp:
    """Return the entry's op, not opened."""
    spec, required = planned.plan.spec, planned.required

    def attempt() -> LoadedOp:
        plan = replace(planned.plan, source_digest=spec.sources(planned.plan.inputs).digest)
        with build.locked(spec, store, required.identity if required else plan.key[: layout.SHORT]) as held:
            if op := _already_built(plan, store):
                return op
            with held.working() as worker:
                return build.build(plan, planned.request, held, worker)

    op = loader.retry_if_sources_change(spec, attempt)
    if required:
        build.record_any_limit(planned.plan, required, store)
    return op


@contextlib.contextmanager
def store_at(output: Path | None) -> Iterator[Store]:
    """Give a store for OPBUILD_PATH or a wheel, or else the cache."""
    store = Store(output, Origin.PREBUILT) if output else places.writable()
    try:
        (store.home / "staging").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise diagnose.from_os_error(error, store.root).error(f"cannot write to {store.root}") from None
    try:
        yield store
    finally:
        if output:
            with contextlib.suppress(OSError):
                (store.home / "staging").rmdir()
