"""Pure selection: may this process run a stored variant, and how good a fit is it?"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opbuild import digest
from opbuild.errors import OpBuildError
from opbuild.manifest import Manifest
from opbuild.probe.cpu import Cpu
from opbuild.targets import cpu as cpu_targets
from opbuild.targets import gpu
from opbuild.targets.cpu import CpuTarget

# How far a variant is from ideal: places down the CPU table, then GPU kinds that are served only by PTX.
Rank = tuple[int, int]
IDEAL: Rank = (0, 0)


@dataclass(frozen=True)
class Need:
    """What one process needs of one op."""

    op: str
    cpu: Cpu
    targets: tuple[CpuTarget, ...]  # acceptable, best first
    digests: Mapping[str, str]  # of the op's sources, by target name
    abi: str = ""
    gpus: gpu.Gpus | None = None
    archs: tuple[gpu.CudaArch, ...] = ()  # must be present, beyond what the GPUs need

    @property
    def identity(self) -> str:
        """The same in all processes that would build the same thing."""
        gpus = (self.gpus.capabilities, self.gpus.driver) if self.gpus else None
        return digest.of_value([self.op, dict(self.digests), self.abi, gpus, gpu.label(self.archs)])[:16]


def runnable_targets(cpu: Cpu, pinned: CpuTarget | None = None) -> tuple[tuple[CpuTarget, ...], tuple[str, ...]]:
    """The targets to consider, best first, and the reason for leaving out each better one."""

    def why_not(target: CpuTarget) -> str:
        return cpu_targets.why_not_runnable(target.machine, target.features, cpu.machine, cpu.features)

    rows = cpu_targets.of_machine(cpu.machine)
    runnable = tuple(target for target in rows if not why_not(target))
    if not pinned:
        return runnable, tuple(f"not {target.name}: {why_not(target)}" for target in rows if why_not(target))
    if why_not(pinned):
        fix = f"unset OPBUILD_CPU_TARGET, or set it to one of {', '.join(target.name for target in runnable)}"
        raise OpBuildError(f"cannot run OPBUILD_CPU_TARGET={pinned.name}", found=why_not(pinned), fix=fix)
    return (pinned,), (f"OPBUILD_CPU_TARGET asks for {pinned.name}",)


def why_not_here(manifest: Manifest, cpu: Cpu, gpus: gpu.Gpus | None) -> str:
    """Empty if this machine can run the variant, whatever its sources."""
    if reason := cpu_targets.why_not_runnable(manifest.machine, manifest.cpu_features, cpu.machine, cpu.features):
        return reason
    if manifest.glibc > cpu.glibc:
        return f"it needs glibc {gpu.dotted(manifest.glibc)}, and this system has {gpu.dotted(cpu.glibc) or 'none'}"
    if gpus and manifest.cuda_archs:
        return gpu.why_not_runnable(manifest.cuda_archs, manifest.cuda_version, gpus)
    return ""


def rejection(manifest: Manifest, need: Need) -> str:
    """Empty if the variant may be opened."""
    if manifest.op != need.op:
        return f"it is {manifest.op}"
    if reason := why_not_here(manifest, need.cpu, need.gpus):
        return reason
    if manifest.cpu_target not in need.digests:
        return f"{' or '.join(need.digests)} is asked for"
    if manifest.source_digest != need.digests[manifest.cpu_target]:
        return "it was built from other sources or flags"
    if manifest.abi != need.abi:
        return f"it is for {manifest.abi}, and this is {need.abi}"
    if gpu.merged((*manifest.cuda_archs, *need.archs)) != manifest.cuda_archs:
        return f"TORCH_CUDA_ARCH_LIST asks for {gpu.label(need.archs)}"
    return ""


def fits(archs: tuple[gpu.CudaArch, ...], toolkit: gpu.Version, gpus: gpu.Gpus | None) -> list[gpu.Fit]:
    return [gpu.fit(archs, toolkit, device, gpus.driver) for device in gpus.capabilities] if gpus else []


def rank(cpu_target: str, archs: tuple[gpu.CudaArch, ...], toolkit: gpu.Version, need: Need) -> Rank:
    place = [target.name for target in need.targets].index(cpu_target)
    return place, fits(archs, toolkit, need.gpus).count(gpu.Fit.PTX)


def preference(manifest: Manifest, need: Need) -> tuple[Rank, int]:
    """Lower is better. An exact cubin breaks a tie, but is not worth a build."""
    cuda = (manifest.cuda_archs, manifest.cuda_version)
    return rank(manifest.cpu_target, *cuda, need), fits(*cuda, need.gpus).count(gpu.Fit.COMPATIBLE)
