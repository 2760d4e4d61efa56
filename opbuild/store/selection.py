"""Pure selection: may this process run a stored entry, and how good a fit is it?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opbuild.errors import OpBuildError
from opbuild.ops import digest
from opbuild.ops.sources import Sources
from opbuild.probe.cpu import Cpu
from opbuild.problems import Kind, Problem
from opbuild.store.manifest import Manifest
from opbuild.targets import cpu as cpu_targets
from opbuild.targets import gpu
from opbuild.targets.cpu import CpuTarget


class Rank(NamedTuple):
    """How far an entry is from the best that this machine could run. Lower is better."""

    cpu_targets_above: int = 0
    gpus_left_out: int = 0
    gpus_on_ptx: int = 0


IDEAL = Rank()


class LoadRequirements(NamedTuple):
    """What one process requires of an entry for one op."""

    op: str
    cpu: Cpu
    targets: tuple[CpuTarget, ...]  # acceptable, best first
    sources: Mapping[str, Sources]  # by target name
    abi: str = ""
    gpus: gpu.Gpus | None = None
    archs: tuple[gpu.CudaArch, ...] = ()  # must be present, beyond what the GPUs need
    cuda_compilers: tuple[str, ...] = ("nvcc",)  # those that may have built it

    @property
    def identity(self) -> str:
        """The same in all processes that would build the same thing."""
        gpus = (self.gpus.capabilities, self.gpus.driver, self.cuda_compilers) if self.gpus else None
        digests = {target: sources.digest for target, sources in self.sources.items()}
        return digest.of_value([self.op, digests, self.abi, gpus, gpu.label(self.archs)])[:16]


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
    """Empty if this machine can run the entry, whatever its sources."""
    if reason := cpu_targets.why_not_runnable(manifest.machine, manifest.cpu_features, cpu.machine, cpu.features):
        return reason
    if manifest.glibc > cpu.glibc:
        return f"it needs glibc {gpu.dotted(manifest.glibc)}, and this system has {gpu.dotted(cpu.glibc) or 'none'}"
    if gpus and manifest.cuda_archs:
        return gpu.why_not_runnable(manifest.cuda_archs, manifest.cuda_version, gpus)
    return ""


def why_stale(manifest: Manifest, sources: Sources, *, is_shipped: bool) -> str:
    """Empty if the entry was built from these sources. A shipped one may lack the files that only its build needed."""
    expected = sources.earlier_digest if manifest.files_read is None else sources.digest
    if manifest.source_digest != expected:
        return "it was built from other sources or flags"
    if change := sources.folders.first_change(manifest.files_read or (), may_be_absent=is_shipped):
        return f"it was built from other sources: {change}"
    return ""


def rejection(manifest: Manifest, required: LoadRequirements, *, is_shipped: bool = False) -> Problem | None:
    """None if the entry may be opened."""
    op = required.op
    if manifest.op != op:
        return Problem(Kind.DAMAGED, f"it is {manifest.op}", op)
    if reason := why_not_here(manifest, required.cpu, required.gpus):
        return Problem(Kind.OTHER_MACHINE, reason, op)
    if manifest.cpu_target not in required.sources:
        return Problem(Kind.OTHER_TARGET, f"{' or '.join(required.sources)} is asked for", op)
    if manifest.abi != required.abi:
        return Problem(Kind.OTHER_ABI, f"it is for {manifest.abi}, and this is {required.abi}", op)
    if gpu.merged((*manifest.cuda_archs, *required.archs)) != manifest.cuda_archs:
        return Problem(Kind.OTHER_TARGET, f"TORCH_CUDA_ARCH_LIST asks for {gpu.label(required.archs)}", op)
    if manifest.cuda_archs and manifest.cuda_compiler not in required.cuda_compilers:
        text = f"{manifest.cuda_compiler} built it, and OPBUILD_CUDA_COMPILER asks for {required.cuda_compilers[0]}"
        return Problem(Kind.OTHER_TARGET, text, op)
    if reason := why_stale(manifest, required.sources[manifest.cpu_target], is_shipped=is_shipped):
        return Problem(Kind.OTHER_SOURCES, reason, op)
    return None


def fits(archs: tuple[gpu.CudaArch, ...], toolkit: gpu.Version, gpus: gpu.Gpus | None) -> list[gpu.Fit]:
    return [gpu.fit(archs, toolkit, device, gpus.driver) for device in gpus.capabilities] if gpus else []


def rank(cpu_target: str, archs: tuple[gpu.CudaArch, ...], toolkit: gpu.Version, required: LoadRequirements) -> Rank:
    on_each_gpu = fits(archs, toolkit, required.gpus)
    place = [target.name for target in required.targets].index(cpu_target)
    return Rank(place, on_each_gpu.count(gpu.Fit.NONE), on_each_gpu.count(gpu.Fit.PTX))


def rank_of(manifest: Manifest, required: LoadRequirements) -> Rank:
    return rank(manifest.cpu_target, manifest.cuda_archs, manifest.cuda_version, required)


def preference(manifest: Manifest, required: LoadRequirements) -> tuple[Rank, int]:
    """Lower is better. An exact cubin breaks a tie, but is not worth a build."""
    inexact = fits(manifest.cuda_archs, manifest.cuda_version, required.gpus).count(gpu.Fit.COMPATIBLE)
    return rank_of(manifest, required), inexact
