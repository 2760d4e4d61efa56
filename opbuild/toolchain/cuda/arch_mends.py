"""Mends the GPU architectures of an nvcc command, with pure functions that run-time builds and packages share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Fit, Gpus, Version
from opbuild.toolchain.compiler import Words
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.cuda.toolkit import Toolkit

CudaCompiler = Toolkit | Nvrtc
SUFFIX_SINCE = {"": (11, 0), "a": (12, 0), "f": (12, 9)}  # the first CUDA version with each suffix, as in sm_90a
_FIRST_WITH_BF16 = CudaArch((8, 0))  # and with cp.async. Many kernels compile for nothing older.


def builds(compiler: CudaCompiler, arch: CudaArch) -> bool:
    return arch.capability in compiler.capabilities and compiler.version >= SUFFIX_SINCE[arch.suffix]


def buildable(compiler: CudaCompiler, arch_options: Iterable[Words]) -> list[Words]:
    """Return the options, such as -gencode, whose architectures this compiler can all build."""
    return [option for option in arch_options if all(builds(compiler, arch) for arch in gpu.named_in(option))]


def _ptx_of(option: Words) -> tuple[CudaArch, ...]:
    """Return the PTX that an option asks for. nvcc cannot be asked, as it refuses an architecture that it lacks."""
    code = re.search(r"(?<!gen)(?<!generate-)code[= ](\S+?)(?:,arch=|\s|$)", " ".join(option))
    # Without -code, -arch=sm_50 stands for both the cubin and the PTX.
    return gpu.named_in(re.findall(r"compute_\w+", code[1]) if code else option)


def heirs_of_ptx(dropped: Iterable[Words], built: Sequence[CudaArch]) -> tuple[CudaArch, ...]:
    """Return the PTX to add to `built` for that of the dropped options, so that later GPUs are still served.

    The heir is the newest architecture that is no newer than the lost PTX, or else the oldest architecture.
    """
    plain = [arch for arch in built if not arch.suffix]
    lost = (arch for option in dropped for arch in _ptx_of(option) if plain and not arch.suffix)
    heirs = (max((each for each in plain if each.capability <= arch.capability), default=min(plain)) for arch in lost)
    return gpu.merged(heir._replace(ptx=True, cubin=False) for heir in heirs if not heir.ptx)


def too_old(failing: Sequence[CudaArch], compiles: Callable[[Sequence[CudaArch]], bool]) -> list[CudaArch]:
    """Return the oldest architectures without which a source compiles, or [] if its failure has another cause.

    The source has failed for `failing`, which is sorted. `compiles` tries the source for other architectures.
    """
    newest = max(failing[-1], _FIRST_WITH_BF16)
    # An error in the source itself is far more common. Trying the newest architecture alone finds that at once.
    if [newest] == list(failing) or not compiles([newest]):
        return []
    older = [arch for arch in failing if arch != newest]
    count = next((count for count in range(1, len(older)) if compiles(failing[count:])), len(older))
    return list(failing[:count])


def for_uncovered(compiler: CudaCompiler, images: Sequence[CudaArch], gpus: Gpus) -> dict[Version, CudaArch | None]:
    """Map each GPU that cannot run `images` to the code to add: the closest cubin, or else PTX, or else None."""
    version = compiler.version
    candidates = [CudaArch(each, ptx=ptx) for ptx in (False, True) for each in reversed(compiler.capabilities)]
    return {
        device: next((arch for arch in candidates if gpu.fit([arch], version, device, None) is not Fit.NONE), None)
        for device in gpu.within_reach(gpus, version).capabilities
        if gpu.fit(images, version, device, gpus.driver) is Fit.NONE
    }


def for_named_gpus(
    compiler: CudaCompiler, own: Mapping[Words, Sequence[CudaArch]], named: Sequence[CudaArch]
) -> tuple[list[Words], list[CudaArch]]:
    """Return the options in `own` that best match the `named` architectures, and the architectures still uncovered.

    `own` maps each option to the code that the option builds. An option for several architectures, such as -arch=all,
    is dropped.
    """

    def has_a_cubin(images: Iterable[CudaArch], arch: CudaArch) -> bool:
        return gpu.fit(images, compiler.version, arch.capability, None) < Fit.PTX

    narrow = {option: images for option, images in own.items() if len({each.capability for each in images}) == 1}
    closest = []
    for arch in named:
        runs = {option: images[0].capability for option, images in narrow.items() if has_a_cubin(images, arch)}
        closest += [option for option, capability in runs.items() if capability == max(runs.values())]
    with_ptx = {arch.number for arch in named if arch.ptx}
    kept = [option for option, images in narrow.items() if option in closest or images[0].number in with_ptx]
    built = gpu.merged(image for option in kept for image in own[option])

    def is_served(arch: CudaArch) -> bool:
        return gpu.merged((*built, arch)) == built if arch.suffix or arch.ptx else has_a_cubin(built, arch)

    return kept, [arch for arch in named if not is_served(arch)]
