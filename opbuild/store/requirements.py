"""Works out what this process requires of a stored entry, from the probes and the settings. It runs no compiler."""

from __future__ import annotations

import functools

from opbuild import settings
from opbuild.errors import OpBuildError, logger
from opbuild.ops.definition import OpDefinition
from opbuild.ops.sources import Sources
from opbuild.probe import cpu as cpu_probe
from opbuild.store import selection
from opbuild.store.selection import LoadRequirements
from opbuild.targets import cpu, gpu


def targets_for(definition: OpDefinition) -> tuple[tuple[cpu.CpuTarget, ...], tuple[str, ...]]:
    """The CPU targets that would serve, best first, and why no better one would."""
    here = cpu_probe.probe()
    if definition.tuned:
        return selection.runnable_targets(here, settings.cpu_target(here.machine))
    return cpu.of_machine(here.machine)[-1:], ()


def abi_of(definition: OpDefinition) -> str:
    if not definition.is_tied_to_torch:
        return ""
    from opbuild.probe import torch_build

    return torch_build.probe().abi


def cuda_compilers_for(definition: OpDefinition) -> tuple[str, ...]:
    """Those that may build the op. OPBUILD_CUDA_COMPILER concerns only an op that has a choice."""
    baseline = cpu.of_machine(cpu_probe.probe().machine)[-1]
    if not (definition.cuda and definition.inputs_for(baseline).nvrtc):
        return ("nvcc",)
    return (forced,) if (forced := settings.cuda_compiler()) else ("nvcc", "nvrtc")


def archs_required(
    definition: OpDefinition, gpus: gpu.Gpus, listed: tuple[gpu.CudaArch, ...]
) -> tuple[gpu.CudaArch, ...]:
    """The entries of TORCH_CUDA_ARCH_LIST that an entry must have, beyond code that runs on each GPU."""
    usable = [arch for arch in listed if definition.runs_on(arch.capability)]
    if not gpus.devices:
        return tuple(usable)

    def is_special_to_a_gpu_here(arch: gpu.CudaArch) -> bool:
        return bool(arch.suffix) and set(selection.fits((arch,), (0, 0), gpus)) != {gpu.Fit.NONE}

    return tuple(filter(is_special_to_a_gpu_here, usable)) if definition.may_need_exact_gpu else ()


def visible_gpus(definition: OpDefinition) -> gpu.Gpus:
    from opbuild.probe import gpu as gpu_probe

    return gpu.only_those(gpu_probe.probe(), definition.runs_on)


def listed_archs(gpus: gpu.Gpus) -> tuple[gpu.CudaArch, ...]:
    try:
        return settings.cuda_archs()
    except OpBuildError:
        if gpus.devices:
            return ()  # the GPUs say what is needed. A build, which would use the list, still refuses it.
        raise


def of(definition: OpDefinition) -> LoadRequirements:
    settings.refuse_misspelt_names()
    targets, reasons = targets_for(definition)
    for reason in reasons:
        logger.info("%s: %s", definition.name, reason)
    sources_of = functools.cache(functools.partial(Sources, definition))  # targets often have the same inputs
    gpus = visible_gpus(definition) if definition.cuda else None
    return LoadRequirements(
        op=definition.name,
        cpu=cpu_probe.probe(),
        targets=targets,
        sources={target.name: sources_of(definition.inputs_for(target)) for target in targets},
        abi=abi_of(definition),
        gpus=gpus,
        archs=archs_required(definition, gpus, listed_archs(gpus)) if gpus else (),
        cuda_compilers=cuda_compilers_for(definition),
    )
