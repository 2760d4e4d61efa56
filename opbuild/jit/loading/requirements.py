"""Works out what this process requires of a stored entry, from the probes and the settings. It runs no compiler."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from opbuild.base import settings
from opbuild.base.targets import cpu, gpu
from opbuild.errors import OpBuildError, logger
from opbuild.jit.loading import selection
from opbuild.jit.loading.selection import LoadRequirements
from opbuild.jit.spec import OpSpec
from opbuild.toolchain import cpu as cpu_probe

if TYPE_CHECKING:
    from opbuild.toolchain.torch_build import TorchBuild


def targets_for(spec: OpSpec) -> tuple[tuple[cpu.CpuTarget, ...], tuple[str, ...]]:
    """Return the CPU targets to build for, best first, and the reason why each better target was excluded."""
    here, asked = cpu_probe.probe(), spec.asked_target
    if not spec.tuned:  # the baseline is the fallback if the compiler's default target is beyond this CPU
        return (*([asked] if asked else []), cpu.levels_for(here.machine)[-1]), ()
    pinned = settings.cpu_target(here.machine)
    levels, reasons = selection.runnable_targets(here, pinned)
    if pinned or not asked:
        return levels, reasons
    return (asked, *(levels if asked.is_native else ())), ()


def best_level() -> cpu.CpuTarget:
    here = cpu_probe.probe()
    return selection.runnable_targets(here, settings.cpu_target(here.machine))[0][0]


def portable_targets(spec: OpSpec) -> tuple[cpu.CpuTarget, ...]:
    """Return the targets to prebuild so that the op runs on every CPU that its flags allow."""
    levels, asked = cpu.levels_for(cpu_probe.probe().machine), spec.asked_target
    if not spec.tuned:
        return levels[-1:]
    return (asked,) if asked and not asked.is_native else levels


def _acceptable_targets(spec: OpSpec) -> tuple[cpu.CpuTarget, ...]:
    """Return the targets whose entries may be loaded. The portable levels are fallbacks for an op's own target."""
    targets, reasons = targets_for(spec)
    for reason in reasons:
        logger.info("%s: %s", spec.name, reason)
    if spec.tuned and targets[0].is_as_asked:
        targets += selection.runnable_targets(cpu_probe.probe())[0]
    by_name: dict[str, cpu.CpuTarget] = {}
    for target in targets:
        by_name.setdefault(target.name, target)
    return tuple(by_name.values())


def own_archs(spec: OpSpec) -> tuple[gpu.CudaArch, ...]:
    return gpu.named_in(word for option in spec.inputs.gpu_flags for word in option)


def beside_own_gpus(spec: OpSpec, listed: tuple[gpu.CudaArch, ...]) -> tuple[gpu.CudaArch, ...]:
    """Return the `listed` architectures to build in addition to the architectures in the op's own flags.

    A plain 9.0 is dropped if the op asks for 9.0a, because the driver could run the plain code instead.
    """
    if spec.own_gpus_replace_the_list and spec.inputs.gpu_flags:
        return ()
    special = {arch.capability for arch in own_archs(spec) if arch.suffix}
    return tuple(arch for arch in listed if arch.suffix or arch.capability not in special)


def torch_for(spec: OpSpec) -> TorchBuild | None:
    if not spec.uses_torch:
        return None
    from opbuild.toolchain import torch_build

    return torch_build.probe()


def cuda_compilers_for(spec: OpSpec) -> tuple[str, ...]:
    """Return the CUDA compilers that may build the op. OPBUILD_CUDA_COMPILER applies only if the op supports NVRTC."""
    if not (spec.cuda and spec.inputs.nvrtc):
        return ("nvcc",)
    return (forced,) if (forced := settings.cuda_compiler()) else ("nvcc", "nvrtc")


def archs_required(spec: OpSpec, gpus: gpu.Gpus, listed: tuple[gpu.CudaArch, ...]) -> tuple[gpu.CudaArch, ...]:
    """Return the `listed` architectures that an entry must contain, besides some code that runs on each visible GPU."""
    usable = [arch for arch in listed if spec.runs_on(arch.capability)]
    if not gpus.devices:
        return tuple(usable)
    special = (arch for device in gpus.capabilities for arch in gpu.special_to(usable, device))
    return gpu.merged(special) if spec.may_need_exact_gpu else ()


def visible_gpus(spec: OpSpec) -> gpu.Gpus:
    from opbuild.toolchain.cuda import gpu as gpu_probe

    return gpu.only_usable(gpu_probe.probe(), spec.runs_on)


def listed_archs(gpus: gpu.Gpus) -> tuple[gpu.CudaArch, ...]:
    try:
        return settings.cuda_archs()
    except OpBuildError:
        if gpus.devices:
            return ()  # a load can go by the visible GPUs instead. A build needs the list, and raises this error.
        raise


def for_this_process(spec: OpSpec) -> LoadRequirements:
    settings.refuse_misspelt_names()
    targets = _acceptable_targets(spec)
    sources_of = functools.cache(spec.sources)  # targets often have the same inputs
    gpus = visible_gpus(spec) if spec.cuda else None
    return LoadRequirements(
        op=spec.name,
        cpu=cpu_probe.probe(),
        targets=targets,
        sources={target.name: sources_of(spec.inputs_for(target)) for target in targets},
        torch=torch_for(spec),
        gpus=gpus,
        archs=archs_required(spec, gpus, beside_own_gpus(spec, listed_archs(gpus))) if gpus else (),
        cuda_compilers=cuda_compilers_for(spec),
        own_archs=own_archs(spec) if gpus else (),
    )
