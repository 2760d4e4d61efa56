"""Works out what this process requires of a stored entry, from the probes and the settings. It runs no compiler."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from opbuild import settings
from opbuild.errors import OpBuildError, logger
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.ops.sources import Sources
from opbuild.probe import cpu as cpu_probe
from opbuild.store import selection
from opbuild.store.selection import LoadRequirements
from opbuild.targets import cpu, gpu

if TYPE_CHECKING:
    from opbuild.probe.torch_build import TorchBuild


def targets_for(definition: OpDefinition) -> tuple[tuple[cpu.CpuTarget, ...], tuple[str, ...]]:
    """The CPU targets that may be built for this machine, best first, and why no better one may."""
    here, asked = cpu_probe.probe(), definition.asked_target
    if not definition.tuned:  # the baseline comes in where a compiler's default is beyond this CPU
        return (*([asked] if asked else []), cpu.of_machine(here.machine)[-1]), ()
    pinned = settings.cpu_target(here.machine)
    levels, reasons = selection.runnable_targets(here, pinned)
    if pinned or not asked:
        return levels, reasons
    return (asked, *(levels if asked.is_native else ())), ()


def portable_targets(definition: OpDefinition) -> tuple[cpu.CpuTarget, ...]:
    """Those that together serve every CPU that the op's flags allow."""
    levels, asked = cpu.of_machine(cpu_probe.probe().machine), definition.asked_target
    if not definition.tuned:
        return levels[-1:]
    return (asked,) if asked and not asked.is_native else levels


def _acceptable_targets(definition: OpDefinition) -> tuple[cpu.CpuTarget, ...]:
    """A level that was built in place of the op's own flags serves too, where nothing better can be built."""
    targets, reasons = targets_for(definition)
    for reason in reasons:
        logger.info("%s: %s", definition.name, reason)
    if definition.tuned and targets[0].is_as_asked:
        targets += selection.runnable_targets(cpu_probe.probe())[0]
    by_name: dict[str, cpu.CpuTarget] = {}
    for target in targets:
        by_name.setdefault(target.name, target)
    return tuple(by_name.values())


def _any_inputs(definition: OpDefinition) -> BuildInputs:
    """For the parts that concern the GPU, which are the same for every CPU target."""
    return definition.inputs_for(definition.asked_target or cpu.of_machine(cpu_probe.probe().machine)[-1])


def own_archs(definition: OpDefinition) -> tuple[gpu.CudaArch, ...]:
    return gpu.named_in(word for option in _any_inputs(definition).gpu_options for word in option)


def beside_own_gpus(definition: OpDefinition, listed: tuple[gpu.CudaArch, ...]) -> tuple[gpu.CudaArch, ...]:
    """The entries of a list that are built beside the op's own. A plain 9.0 beside 9.0a could be run in its place."""
    if definition.own_gpus_replace_the_list and _any_inputs(definition).gpu_options:
        return ()
    special = {arch.capability for arch in own_archs(definition) if arch.suffix}
    return tuple(arch for arch in listed if arch.suffix or arch.capability not in special)


def torch_for(definition: OpDefinition) -> TorchBuild | None:
    if not definition.is_built_with_torch:
        return None
    from opbuild.probe import torch_build

    return torch_build.probe()


def cuda_compilers_for(definition: OpDefinition) -> tuple[str, ...]:
    """Those that may build the op. OPBUILD_CUDA_COMPILER concerns only an op that has a choice."""
    if not (definition.cuda and _any_inputs(definition).nvrtc):
        return ("nvcc",)
    return (forced,) if (forced := settings.cuda_compiler()) else ("nvcc", "nvrtc")


def archs_required(
    definition: OpDefinition, gpus: gpu.Gpus, listed: tuple[gpu.CudaArch, ...]
) -> tuple[gpu.CudaArch, ...]:
    """The entries of TORCH_CUDA_ARCH_LIST that an entry must have, beyond code that runs on each GPU."""
    usable = [arch for arch in listed if definition.runs_on(arch.capability)]
    if not gpus.devices:
        return tuple(usable)
    special = (arch for device in gpus.capabilities for arch in gpu.special_to(usable, device))
    return gpu.merged(special) if definition.may_need_exact_gpu else ()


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
    targets = _acceptable_targets(definition)
    sources_of = functools.cache(functools.partial(Sources, definition))  # targets often have the same inputs
    gpus = visible_gpus(definition) if definition.cuda else None
    return LoadRequirements(
        op=definition.name,
        cpu=cpu_probe.probe(),
        targets=targets,
        sources={target.name: sources_of(definition.inputs_for(target)) for target in targets},
        torch=torch_for(definition),
        gpus=gpus,
        archs=archs_required(definition, gpus, beside_own_gpus(definition, listed_archs(gpus))) if gpus else (),
        cuda_compilers=cuda_compilers_for(definition),
        own_archs=own_archs(definition) if gpus else (),
    )
