"""Decides whether this process may run a stored entry, and ranks how well the entry fits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import digest
from opbuild.base.targets import cpu as cpu_targets
from opbuild.base.targets import gpu
from opbuild.base.targets.cpu import CpuTarget
from opbuild.cache.store.manifest import Manifest
from opbuild.cache.store.sources import Sources
from opbuild.errors import OpBuildError
from opbuild.jit.loading import policy
from opbuild.jit.loading.policy import Situation
from opbuild.toolchain.cpu import Cpu

if TYPE_CHECKING:
    from opbuild.toolchain.torch_build import TorchBuild


class Rank(NamedTuple):
    """The distance of an entry from the best entry that this machine could run. Lower is better."""

    cpu_targets_above: int = 0
    is_native_to_another_cpu: bool = False
    gpus_left_out: int = 0
    gpus_on_ptx: int = 0


IDEAL = Rank()


class LoadRequirements(NamedTuple):
    """The conditions that an entry of one op must meet in this process."""

    op: str
    cpu: Cpu
    targets: tuple[CpuTarget, ...]  # the acceptable targets, best first
    sources: Mapping[str, Sources]  # by target name
    torch: TorchBuild | None = None  # None if the op is built without torch's and Python's headers
    gpus: gpu.Gpus | None = None
    archs: tuple[gpu.CudaArch, ...] = ()  # architectures that the entry must contain, beyond what the GPUs need
    cuda_compilers: tuple[str, ...] = ("nvcc",)  # the entry must have been built by one of these compilers
    own_archs: tuple[gpu.CudaArch, ...] = ()  # the architectures that the op's own flags name

    @property
    def identity(self) -> str:
        """Return a digest that is equal in all processes that would build the same entry."""
        gpus = (self.gpus.capabilities, self.gpus.driver, self.cuda_compilers) if self.gpus else None
        digests = {target: sources.digest for target, sources in self.sources.items()}
        cpu = self.cpu.model if self.targets[0].is_native else ""
        abi = self.torch.abi if self.torch else ""
        return digest.for_value([self.op, digests, abi, cpu, gpus, gpu.label(self.archs)])[:16]


def runnable_targets(cpu: Cpu, pinned: CpuTarget | None = None) -> tuple[tuple[CpuTarget, ...], tuple[str, ...]]:
    """Return the targets that this CPU runs, best first, and the reason why each better target was excluded."""

    def why_not(target: CpuTarget) -> str:
        return cpu_targets.why_not_runnable(target.machine, target.features, cpu.machine, cpu.features)

    rows = cpu_targets.levels_for(cpu.machine)
    runnable = tuple(target for target in rows if not why_not(target))
    if not pinned:
        return runnable, tuple(f"not {target.name}: {why_not(target)}" for target in rows if why_not(target))
    if why_not(pinned):
        fix = f"unset OPBUILD_CPU_TARGET, or set it to one of {', '.join(target.name for target in runnable)}"
        raise OpBuildError(f"cannot run OPBUILD_CPU_TARGET={pinned.name}", found=why_not(pinned), fix=fix)
    return (pinned,), (f"OPBUILD_CPU_TARGET asks for {pinned.name}",)


def why_not_here(manifest: Manifest, cpu: Cpu, gpus: gpu.Gpus | None) -> str:
    """Return why this machine's CPU, glibc or GPUs cannot run the entry, or "". The sources are not checked."""
    if reason := cpu.why_not_runnable(manifest.machine, manifest.cpu_features, manifest.built_with.get("cpu")):
        return reason
    if manifest.glibc > cpu.glibc:
        return f"it needs glibc {gpu.dotted(manifest.glibc)}, and this system has {gpu.dotted(cpu.glibc) or 'none'}"
    if gpus and manifest.cuda_archs:
        return gpu.why_not_runnable(manifest.cuda_archs, manifest.cuda_version, gpus)
    return ""


def _why_special_code_is_missing(manifest: Manifest, required: LoadRequirements) -> str:
    """Return a reason if the op's flags ask for code such as sm_90a, and the entry has only plain code for that GPU."""
    for device in required.gpus.capabilities if required.gpus else ():
        wanted = gpu.special_to(required.own_archs, device)
        if wanted and not gpu.special_to(manifest.cuda_archs, device):
            return f"the op's own flags ask for {gpu.label(wanted)}"
    return ""


def rejection(manifest: Manifest, required: LoadRequirements, situation: Situation) -> Problem | None:
    """Return why the entry may not be opened, or None."""
    if manifest.op != required.op:
        return Problem(Kind.DAMAGED, f"it is {manifest.op}")
    if reason := why_not_here(manifest, required.cpu, required.gpus):
        return Problem(Kind.OTHER_MACHINE, reason)
    if manifest.cpu_target not in required.sources:
        return Problem(Kind.OTHER_TARGET, f"{' or '.join(required.sources)} is asked for")
    if required.torch and (reason := manifest.runs_on.why_not(required.torch)):
        return Problem(Kind.OTHER_ABI, reason)
    if gpu.merged((*manifest.cuda_archs, *required.archs)) != manifest.cuda_archs:
        return Problem(Kind.OTHER_TARGET, f"TORCH_CUDA_ARCH_LIST asks for {gpu.label(required.archs)}")
    if reason := _why_special_code_is_missing(manifest, required):
        return Problem(Kind.OTHER_MACHINE, reason)
    if manifest.cuda_archs and manifest.cuda_compiler not in required.cuda_compilers:
        text = f"{manifest.cuda_compiler} built it, and OPBUILD_CUDA_COMPILER asks for {required.cuda_compilers[0]}"
        return Problem(Kind.OTHER_TARGET, text)
    return policy.objection(manifest, required.sources[manifest.cpu_target], situation)


def rank(
    cpu_target: str,
    cpu_model: object,
    archs: tuple[gpu.CudaArch, ...],
    toolkit: gpu.Version,
    required: LoadRequirements,
) -> Rank:
    on_each_gpu = gpu.fits(archs, toolkit, required.gpus)
    place = [target.name for target in required.targets].index(cpu_target)
    is_native_to_another_cpu = required.targets[place].is_native and (cpu_model or "") != required.cpu.model
    on_ptx = 0 if required.own_archs else on_each_gpu.count(gpu.Fit.PTX)  # an op's own flags may ask for PTX on purpose
    return Rank(place, is_native_to_another_cpu, on_each_gpu.count(gpu.Fit.NONE), on_ptx)


def rank_of(manifest: Manifest, required: LoadRequirements) -> Rank:
    cpu_model = manifest.built_with.get("cpu")
    return rank(manifest.cpu_target, cpu_model, manifest.cuda_archs, manifest.cuda_version, required)


def preference(manifest: Manifest, required: LoadRequirements) -> tuple[Rank, int]:
    """Return a sort key in which lower is better. An exact cubin breaks a tie, but never causes a new build."""
    inexact = gpu.fits(manifest.cuda_archs, manifest.cuda_version, required.gpus).count(gpu.Fit.COMPATIBLE)
    return rank_of(manifest, required), inexact


def is_best_for_its_target(manifest: Manifest, required: LoadRequirements) -> bool:
    its_rank, inexact = preference(manifest, required)
    return not inexact and its_rank._replace(cpu_targets_above=0) == IDEAL
