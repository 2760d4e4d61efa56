"""Loads an op from the best stored variant. Only a miss imports the code that locks, builds and writes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opbuild import digest, selection, settings, spec
from opbuild.errors import OpBuildError, logger
from opbuild.probe import cpu as cpu_probe
from opbuild.selection import Need
from opbuild.spec import Recipe
from opbuild.store import lookup, places
from opbuild.store.layout import Entry
from opbuild.targets import cpu as cpu_targets
from opbuild.targets import gpu


@dataclass(frozen=True)
class OpInfo:
    target: str  # "x86-64-v4", or for a CUDA op "sm_80,sm_90+PTX"
    origin: str  # "wheel", "prebuilt", "cache" or "built"
    path: Path


@dataclass(frozen=True)
class Op:
    info: OpInfo
    _handle: Any = field(repr=False)


_loaded: dict[object, Op] = {}


def load(name: str) -> Op:
    """Load "cpu_adam" or "fused_adam", building it first if no stored variant serves."""
    key = (name, settings.snapshot())
    if key not in _loaded:
        _loaded.setdefault(key, load_recipe(spec.built_in(name)))
    return _loaded[key]


def targets_of(recipe: Recipe) -> tuple[tuple[cpu_targets.CpuTarget, ...], tuple[str, ...]]:
    cpu = cpu_probe.probe()
    if recipe.tuned:
        return selection.runnable_targets(cpu, settings.cpu_target(cpu.machine))
    return cpu_targets.of_machine(cpu.machine)[-1:], ()


def abi_of(recipe: Recipe) -> str:
    if not recipe.uses_torch:
        return ""
    from opbuild.probe import torch_build

    return torch_build.probe().abi


def need_of(recipe: Recipe) -> Need:
    settings.refuse_misspelt_names()
    targets, reasons = targets_of(recipe)
    for reason in reasons:
        logger.info("%s: %s", recipe.name, reason)
    digest_of = functools.cache(functools.partial(digest.of_spec, recipe.name))
    digests = {target.name: digest_of(recipe.spec_for(target)) for target in targets}
    gpus = None
    archs: tuple[gpu.CudaArch, ...] = ()
    if recipe.cuda:
        from opbuild.probe import gpu as gpu_probe

        gpus, archs = gpu_probe.probe(), settings.cuda_archs()
        # Containers set a long list for torch's sake. Our kernel is the same on all; others' may need their 9.0a.
        if gpus.devices and not recipe.uses_torch:
            archs = ()
        archs = tuple(arch for arch in archs if arch.capability >= recipe.oldest_gpu)
    return Need(recipe.name, cpu_probe.probe(), targets, digests, abi_of(recipe), gpus, archs)


class Search:
    """One load's view of the stores, which remembers the entries that would not open."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.need = recipe, need_of(recipe)
        self.unopenable: dict[Path, str] = {}

    def rank(self, entry: Entry) -> selection.Rank:
        return selection.preference(entry.manifest, self.need)[0]

    def best(self) -> Entry | None:
        return next((e for e in lookup.usable(places.readable(), self.need) if e.folder not in self.unopenable), None)

    def open_best(self, settle: bool) -> Op | None:
        """With `settle`, take a lesser variant even though a better one might be built."""
        while (entry := self.best()) and (settle or self._is_good_enough(entry)):
            try:
                return Op(OpInfo(entry.manifest.target, entry.origin, entry.library), self.recipe.open(entry.library))
            except (OSError, ImportError) as error:  # it was pruned just now, or needs a library that is missing
                self.unopenable[entry.folder] = f"{entry.manifest.target} in {entry.folder}: {error}"
        return None

    def _is_good_enough(self, entry: Entry) -> bool:
        if self.rank(entry) == selection.IDEAL:
            return True
        from opbuild.store import limits

        if reason := limits.why_no_better(places.readable(), self.need, self.rank(entry)):
            logger.info("%s: using %s, because %s", self.need.op, entry.manifest.target, reason)
        return bool(reason)

    def reasons(self) -> list[str]:
        return [*places.problems(), *self.unopenable.values(), *lookup.rejections(places.readable(), self.need)]


def load_recipe(recipe: Recipe) -> Op:
    search, no_compile = Search(recipe), settings.no_compile()
    if op := search.open_best(settle=no_compile):
        return op
    if no_compile:
        wanted = search.need.gpus or search.need.targets[0].name
        raise OpBuildError(
            f"no stored {recipe.name} fits, and OPBUILD_NO_COMPILE is set",
            needed=f"{recipe.name} from these sources, to run on {wanted}",
            found=search.reasons() or f"no variant in {', '.join(str(store.root) for store in places.readable())}",
            fix=f"run `python -m opbuild prebuild {recipe.name}` where there is a compiler, or unset the variable",
        )
    from opbuild import cold

    return cold.obtain(search)
