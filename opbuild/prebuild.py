"""Builds ahead of time, for this machine or for others. The command and the wheel build both come here."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from opbuild import building, loader, planning, selection, settings, spec
from opbuild.builders.recipe import blamed_on
from opbuild.errors import OpBuildError
from opbuild.plan import Plan
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import gpu as gpu_probe
from opbuild.spec import Recipe
from opbuild.store import layout, limits, lock, places
from opbuild.store.layout import Entry, Store
from opbuild.targets import cpu, gpu


@dataclass(frozen=True)
class Request:
    ops: tuple[str, ...] = ()  # none means those of our own that make sense here
    cpu_targets: tuple[cpu.CpuTarget, ...] = ()
    cuda_archs: tuple[gpu.CudaArch, ...] = ()
    portable: bool = False


@dataclass(frozen=True)
class Job:
    plan: Plan
    reasons: tuple[str, ...]
    need: selection.Need | None = None  # set if the build is meant for this machine


def recipe_named(name: str) -> Recipe:
    """One of ours, `module:Class` for a user's builder, or one of DeepSpeed's."""
    if name in spec.BUILT_IN:
        return spec.BUILT_IN[name]
    if ":" in name:
        from opbuild.builders.base import OpBuilder

        module, _, attribute = name.partition(":")
        try:
            builder = getattr(importlib.import_module(module), attribute)()
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise OpBuildError(f"cannot make the builder {name}", found=str(error), fix="check PYTHONPATH") from None
        if not isinstance(builder, OpBuilder):
            raise OpBuildError(f"{name} is not a subclass of opbuild.OpBuilder")
        with blamed_on(builder):
            return builder._recipe()
    try:
        from opbuild.deepspeed import hook
    except OpBuildError as error:
        needed = f"{', '.join(spec.BUILT_IN)}, module:Class, or an op of DeepSpeed's"
        raise OpBuildError(f"there is no op named {name!r}", needed, error.found, error.fix) from None
    known = hook.builders()
    if name not in known:
        raise OpBuildError(f"there is no op named {name!r}", f"one of {', '.join([*spec.BUILT_IN, *sorted(known)])}")
    return hook.recipe_of(known[name]())


def jobs_for(recipe: Recipe, request: Request) -> list[Job]:
    archs = (request.cuda_archs or settings.cuda_archs()) if recipe.cuda else ()
    # Named architectures are built exactly, whatever GPU the build machine has.
    gpus = gpu_probe.probe() if recipe.cuda and not archs and not request.portable else None
    gpus = gpus if gpus and gpus.devices else None
    if recipe.tuned and (request.cpu_targets or request.portable):
        targets = request.cpu_targets or cpu.of_machine(cpu_probe.probe().machine)
        plans = [planning.make(recipe, [target], gpus, archs) for target in targets]
        return [Job(plan, (f"{plan.target.name} was asked for", *plan.reasons)) for plan in plans]
    targets, reasons = loader.targets_of(recipe)
    plan = planning.make(recipe, targets, gpus, archs)
    if recipe.tuned:
        reasons = (
            *reasons,
            f"{plan.target.name} is the best that the CPU, the OS, the compiler and the settings allow",
        )
    need = loader.need_of(recipe) if gpus or not recipe.cuda else None
    return [Job(plan, (*plan.reasons, *reasons), need)]


def make_jobs(request: Request) -> tuple[list[Job], dict[str, OpBuildError]]:
    """The builds, and for each op that a bare request leaves out, the reason."""
    settings.refuse_misspelt_names()
    recipes = [recipe_named(name) for name in dict.fromkeys(request.ops or spec.BUILT_IN)]
    names = ", ".join(recipe.name for recipe in recipes)
    if request.cuda_archs and not any(recipe.cuda for recipe in recipes):
        raise OpBuildError(f"--cuda-arch does not apply to {names}", fix="leave it out, or name a CUDA op")
    if request.cpu_targets and not any(recipe.tuned for recipe in recipes):
        raise OpBuildError(f"--cpu-target does not apply to {names}", fix="leave it out: one variant serves every CPU")
    jobs, left_out = [], {}
    for recipe in recipes:
        optional = recipe.cuda and not request.ops and not request.cuda_archs
        try:
            if (
                optional
                and not request.portable
                and not settings.cuda_archs()
                and not (found := gpu_probe.probe()).devices
            ):
                fix = f"to build for other machines: prebuild {recipe.name} --cuda-arch LIST"
                raise OpBuildError(f"{recipe.name} has no use here", found=str(found), fix=fix)
            jobs += jobs_for(recipe, request)
        except OpBuildError as error:
            if not optional or (request.portable and settings.text("TORCH_CUDA_ARCH_LIST")):
                raise
            left_out[recipe.name] = error
    return jobs, left_out


def _ensure(job: Job, store: Store) -> tuple[Entry, bool]:
    plan = job.plan
    shelf = store.shelf(plan.op, plan.target.name, plan.source_digest)
    identity = job.need.identity if job.need else plan.key[: layout.SHORT]
    # A folder that is to be shipped gets no lock files.
    with lock.take_turn(store, plan.op, identity) if store.origin == "cache" else contextlib.nullcontext():
        found = next(layout.whole_entries(shelf, store.origin, plan.key), None)
        entry = found or building.build(plan, store)
    if job.need and (rank := selection.preference(entry.manifest, job.need)[0]) != selection.IDEAL:
        limits.record(store, job.need, rank, plan.reasons)
    return entry, not found


def run(jobs: Sequence[Job], output: Path | None) -> list[tuple[Entry, bool]]:
    """Each job's entry, and whether it had to be built."""
    store = Store(output, "prebuilt") if output else places.writable()
    try:
        store.home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OpBuildError(f"cannot write to {store.root}", "a folder", str(error.strerror), "name another") from None
    # Our own ops have two small sources each, so several build at once. Others' keep every core busy alone.
    small = not any(job.plan.abi for job in jobs)
    pool = ThreadPoolExecutor((settings.max_jobs() or len(os.sched_getaffinity(0))) if small else 1)
    try:
        return list(pool.map(lambda job: _ensure(job, store), jobs)) if small else [_ensure(j, store) for j in jobs]
    finally:
        pool.shutdown(cancel_futures=True)
        if output:
            with contextlib.suppress(OSError):
                (store.home / "staging").rmdir()
