"""Plans and builds ops ahead of time, for this machine or for other machines."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.targets import cpu, gpu
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.store import layout, places, publish
from opbuild.cache.store.layout import Origin, Store
from opbuild.cache.store.manifest import FILE_NAME, Unreadable
from opbuild.errors import OpBuildError, announce
from opbuild.jit.building import build, planning
from opbuild.jit.building.plan import Plan
from opbuild.jit.loading import loader, policy, requirements
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.selection import LoadRequirements
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.prebuild.wanted import WantedOp
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe


@dataclass(frozen=True)
class Machines:
    """The machines to build for. With no field set, ops are built for this machine."""

    cpu_targets: tuple[cpu.CpuTarget, ...] = ()
    cuda_archs: tuple[gpu.CudaArch, ...] = ()
    portable: bool = False


@dataclass(frozen=True)
class PlannedEntry:
    """A store entry that has been planned and is ready to build."""

    request: OpRequest
    plan: Plan
    reasons: tuple[str, ...]  # why this target was chosen
    required: LoadRequirements | None = None  # what a load here requires; None if built for other machines


def plan_for(request: OpRequest, machines: Machines) -> list[PlannedEntry]:
    """Plan one entry for each CPU target that `machines` asks for, or else a single entry for this CPU."""
    spec = request.spec
    archs = (machines.cuda_archs or settings.cuda_archs()) if spec.cuda else ()
    gpus = None
    # The build machine's own GPUs count only if the user has named no architectures.
    if spec.cuda and not (archs or machines.portable or settings.wants_every_cuda_arch()):
        visible = requirements.visible_gpus(spec)
        gpus = visible if visible.devices else None
    if (spec.tuned and machines.cpu_targets) or (machines.portable and (spec.tuned or spec.asked_target)):
        targets = (machines.cpu_targets if spec.tuned else ()) or requirements.portable_targets(spec)
        plans = [planning.make(request, [target], gpus=gpus, archs=archs) for target in targets]
        return [PlannedEntry(request, plan, (f"{plan.target.name} was asked for", *plan.reasons)) for plan in plans]
    targets, reasons = requirements.targets_for(spec)
    # Check the plan against this CPU only if there is a fallback target. Otherwise build what the op's flags name.
    has_a_fallback = targets[0].is_as_asked and len(targets) > 1
    plan = planning.make(request, targets, cpu=cpu_probe.probe() if has_a_fallback else None, gpus=gpus, archs=archs)
    if spec.tuned and not plan.target.is_as_asked:
        reasons += (f"{plan.target.name} is the best that the CPU, the OS, the compiler and the settings allow",)
    required = requirements.for_this_process(spec) if gpus or not spec.cuda else None
    return [PlannedEntry(request, plan, (*plan.reasons, *reasons), required)]


def _already_built(plan: Plan, store: Store) -> LoadedOp | None:
    sources, bucket = plan.spec.sources(plan.inputs), store.bucket(plan.op, plan.target.name, plan.source_digest)
    for folder in layout.newest_first(bucket, FILE_NAME, layout.MOST_TRIED):
        try:
            entry = layout.read_entry(folder, store.origin)
            if entry.manifest.key != plan.key or policy.objection(entry.manifest, sources, Situation.CAN_BUILD):
                continue
            # Unlike a load, a prebuild also notices that torch's headers have been patched since the entry was built.
            headers = entry.manifest.built_with.get("torch_headers")
            if plan.spec.uses_torch and headers != "" and headers != torch_build.probe().headers_digest():
                continue
            entry.verify()
        except Unreadable:
            continue
        try:
            publish.make_newest(entry)  # loads prefer the newest entry, and this entry was requested last
        except OSError as error:
            summary = f"{plan.op} is built already, but loads would take a newer entry beside {entry.folder}"
            raise diagnose.from_os_error(error, entry.folder).error(summary) from None
        return LoadedOp(entry)
    return None


def build_entry(planned: PlannedEntry, store: Store) -> LoadedOp:
    """Build the entry unless the store has it already, and return its op without opening the library."""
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
    """Yield the store to build into: a prebuilt store in the folder `output`, or the cache if `output` is None."""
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


def _refuse_unused_options(specs: Sequence[OpSpec], machines: Machines) -> None:
    names = ", ".join(spec.name for spec in specs)
    if machines.cuda_archs and not any(spec.cuda for spec in specs):
        raise OpBuildError(f"--cuda-arch does not apply to {names}", fix="leave it out, or name a CUDA op")
    if machines.cpu_targets and not any(spec.tuned for spec in specs):
        raise OpBuildError(f"--cpu-target does not apply to {names}", fix="leave it out: one entry serves every CPU")


def _require_gpu_or_arch_list(op: str) -> None:
    if not (settings.cuda_archs() or settings.wants_every_cuda_arch() or (found := gpu_probe.probe()).devices):
        fix = f"to build for other machines: prebuild {op} --cuda-arch LIST"
        raise OpBuildError(f"{op} has no use here", found=str(found), fix=fix)


class Batch:
    """Several ops, planned when the batch is created and built by `run`.

    An optional op that cannot be planned goes to `left_out`. Any other error is raised, or with `keeps_going` is
    collected in `failed`.
    """

    def __init__(self, ops: Sequence[WantedOp], machines: Machines, *, keeps_going: bool = False) -> None:
        self._keeps_going = keeps_going
        self.entries: list[tuple[str, PlannedEntry]] = []  # each with the label of its op
        self.left_out: dict[str, OpBuildError] = {}  # why each optional op could not be planned, by label
        self.failed: dict[str, OpBuildError] = {}
        settings.refuse_misspelt_names()
        requests = []
        for op in ops:
            with self._collecting_errors(op.label, is_optional=op.is_optional):
                requests.append((op, op.make_request()))
        if not self.failed:
            _refuse_unused_options([request.spec for _, request in requests], machines)
        if any(request.spec.cuda for _, request in requests):
            settings.cuda_compiler()  # raise for a bad value now; below, it would only leave optional ops out
        for op, request in requests:
            with self._collecting_errors(op.label, is_optional=op.is_optional):
                if op.is_optional and request.spec.cuda and not (machines.portable or machines.cuda_archs):
                    _require_gpu_or_arch_list(op.label)
                self.entries += [(op.label, planned) for planned in plan_for(request, machines)]

    @contextlib.contextmanager
    def _collecting_errors(self, label: str, *, is_optional: bool = False) -> Iterator[None]:
        try:
            yield
        except (OpBuildError, OSError) as error:
            if not isinstance(error, OpBuildError):
                error = diagnose.from_os_error(error, error.filename or label).error(f"cannot build {label}")
            if not (is_optional or self._keeps_going):
                raise error from None
            (self.left_out if is_optional else self.failed)[label] = error

    def _build_one(self, number: int, store: Store) -> LoadedOp | None:
        label, planned = self.entries[number]
        if label not in self.failed:  # once an op has failed for one target, skip its other targets
            if self._keeps_going:
                announce(f"[{number + 1}/{len(self.entries)}] {label} for {planned.plan.label}")
            with self._collecting_errors(label):
                return build_entry(planned, store)
        return None

    def run(self, output: Path | None) -> list[LoadedOp | None]:
        """Build each entry into `output`, or into the cache. Return the unopened ops, with None for a failed build."""
        # A source that includes torch's headers takes gigabytes to compile, so such ops are built one at a time.
        uses_torch = any(planned.plan.spec.uses_torch for _, planned in self.entries)
        with store_at(output) as store:
            at_once = 1 if uses_torch else min(len(self.entries), job_count())
            build_one = functools.partial(self._build_one, store=store)
            pool = ThreadPoolExecutor(max(1, at_once))
            try:
                return list((pool.map if at_once > 1 else map)(build_one, range(len(self.entries))))
            finally:
                pool.shutdown(cancel_futures=True)
