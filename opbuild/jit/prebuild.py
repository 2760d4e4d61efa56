"""Builds ahead of time, for this machine or for others. The command and the wheel build both come here."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from opbuild import diagnose, settings
from opbuild.compile import commands, planning
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError
from opbuild.jit import again, build
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops.definition import OpDefinition
from opbuild.ops.freshness import Leniency
from opbuild.ops.sources import Sources
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import gpu as gpu_probe
from opbuild.store import layout, places, publish, requirements, selection
from opbuild.store.layout import Origin, Store
from opbuild.store.selection import LoadRequirements
from opbuild.targets import cpu, gpu


@dataclass(frozen=True)
class Request:
    """What to build ahead of time, and for which machines."""

    ops: tuple[OpDefinition, ...]
    cpu_targets: tuple[cpu.CpuTarget, ...] = ()
    cuda_archs: tuple[gpu.CudaArch, ...] = ()
    portable: bool = False
    are_named: bool = True  # or else a CUDA op is left out where it cannot be built or has no use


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


def _refuse_idle_options(definitions: Sequence[OpDefinition], request: Request) -> None:
    names = ", ".join(definition.name for definition in definitions)
    if request.cuda_archs and not any(definition.cuda for definition in definitions):
        raise OpBuildError(f"--cuda-arch does not apply to {names}", fix="leave it out, or name a CUDA op")
    if request.cpu_targets and not any(definition.tuned for definition in definitions):
        raise OpBuildError(f"--cpu-target does not apply to {names}", fix="leave it out: one entry serves every CPU")


def _require_a_use_here(op: str) -> None:
    if not (settings.cuda_archs() or settings.wants_every_cuda_arch() or (found := gpu_probe.probe()).devices):
        fix = f"to build for other machines: prebuild {op} --cuda-arch LIST"
        raise OpBuildError(f"{op} has no use here", found=str(found), fix=fix)


def make_jobs(request: Request) -> tuple[list[Job], dict[str, OpBuildError]]:
    """The builds, and for each op that a request without names leaves out, the reason."""
    settings.refuse_misspelt_names()
    definitions = request.ops
    _refuse_idle_options(definitions, request)
    if any(definition.cuda for definition in definitions):
        settings.cuda_compiler()  # a bad value is an error, and no reason to leave an op out
    names_gpus = request.cuda_archs or (request.portable and settings.text("TORCH_CUDA_ARCH_LIST"))
    jobs, left_out = [], {}
    for definition in definitions:
        is_optional = definition.cuda and not request.are_named and not names_gpus
        try:
            if is_optional and not request.portable:
                _require_a_use_here(definition.name)
            jobs += jobs_for(definition, request)
        except OpBuildError as error:
            if not is_optional:
                raise
            left_out[definition.name] = error
    return jobs, left_out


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
        for entry in layout.whole_entries(shelf, self.store.origin, plan.key):
            if selection.why_stale(entry.manifest, Sources(plan.definition, plan.inputs), Leniency.NONE):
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


def _run_job(job: Job, store: Store) -> LoadedOp:
    def attempt() -> LoadedOp:
        plan = replace(job.plan, source_digest=Sources(job.plan.definition, job.plan.inputs).digest)
        return build.build_entry(_ExactRequest(replace(job, plan=plan), store))

    op = again.if_sources_change(attempt)
    if job.required:
        build.record_any_limit(job.plan, job.required, store)
    return op


def run(jobs: Sequence[Job], output: Path | None) -> list[LoadedOp]:
    """Each job's op, not opened. Its origin is "built" unless it was there already."""
    store = Store(output, Origin.PREBUILT) if output else places.writable()
    try:
        (store.home / "staging").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise diagnose.of_os_error(error, store.root).error(f"cannot write to {store.root}") from None
    # A source with torch's headers takes gigabytes to compile, so only ops without them are built several at once.
    is_heavy = any(job.plan.definition.torch_headers for job in jobs)
    at_once = 1 if is_heavy else min(len(jobs), commands.job_count())
    pool = ThreadPoolExecutor(max(1, at_once))
    try:
        each = pool.map if at_once > 1 else map
        return list(each(lambda job: _run_job(job, store), jobs))
    finally:
        pool.shutdown(cancel_futures=True)
        if output:
            with contextlib.suppress(OSError):
                (store.home / "staging").rmdir()
