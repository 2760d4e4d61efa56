"""Pure planning for CUDA: which toolkits suit the GPUs and the driver, and which architectures to build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opbuild.errors import OpBuildError
from opbuild.plan import CudaChoice
from opbuild.probe.toolkit import Toolkit
from opbuild.selection import fits
from opbuild.targets import gpu
from opbuild.targets.gpu import CudaArch, Fit, Gpus, Version, dotted

FIX_TOOLKIT = "set CUDA_HOME to such a toolkit, install opbuild's [cuda] extra (nvcc 13), or load a prebuilt wheel"

# With no GPU and no list: one cubin for each generation that the toolkit knows, and PTX for later ones.
_DEFAULT = ((7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0))
_SUFFIX_SINCE = {"": (11, 0), "a": (12, 0), "f": (12, 9)}
# Only for the advice in a message. What a toolkit builds is asked of the toolkit.
_KNOWN_SINCE = {(8, 6): (11, 1), (8, 7): (11, 4), (8, 8): (13, 0), (8, 9): (11, 8), (9, 0): (11, 8), (10, 0): (12, 8)}
_KNOWN_SINCE |= {(10, 1): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 8), (12, 1): (12, 9)}


def _span(toolkit: Toolkit) -> str:
    return f"builds sm_{CudaArch(toolkit.capabilities[0]).number} to sm_{CudaArch(toolkit.capabilities[-1]).number}"


def _for_device(toolkit: Toolkit, device: Version) -> CudaArch | None:
    options = [CudaArch(capability, ptx=ptx) for ptx in (False, True) for capability in toolkit.capabilities[::-1]]
    return next((arch for arch in options if gpu.fit([arch], toolkit.version, device, None) is not Fit.NONE), None)


def consider(
    toolkit: Toolkit, asked: tuple[CudaArch, ...], gpus: Gpus, oldest: Version, torch_cuda: Version | None
) -> CudaChoice | str:
    """What this toolkit would build, or why it does not suit. `torch_cuda` is set if the op must match torch."""
    if toolkit.problem:
        return toolkit.problem
    if toolkit.version < _SUFFIX_SINCE[""]:
        return "is older than 11.0, the first with C++17"
    if torch_cuda and toolkit.version[0] != torch_cuda[0]:
        return f"does not match torch's CUDA {dotted(torch_cuda)}, as an op with torch's headers must"
    for arch in asked:
        if arch.capability not in toolkit.capabilities or toolkit.version < _SUFFIX_SINCE[arch.suffix]:
            return f"cannot build {arch}; it {_span(toolkit)}"
    archs, reasons = list(asked), []
    for device in gpus.capabilities:
        if gpu.fit(archs, toolkit.version, device, gpus.driver) is Fit.NONE or not asked:
            if not (needed := _for_device(toolkit, device)):
                return _span(toolkit)
            archs.append(needed)
            if asked or needed.capability != device:
                why = "the list does not cover it" if asked else f"nvcc {dotted(toolkit.version)} does not know it"
                reasons.append(f"{gpu.label([needed])} serves sm_{CudaArch(device).number}, as {why}")
    if not archs:
        archs = [
            CudaArch(capability)
            for capability in _DEFAULT
            if oldest <= capability and capability in toolkit.capabilities
        ]
        if not archs:
            return _span(toolkit)
        archs[-1] = replace(archs[-1], ptx=True)
        reasons.append(f"no architecture was named, so the default is built: {' '.join(map(str, archs))}")
    chosen = gpu.merged(archs)
    return gpu.why_not_runnable(chosen, toolkit.version, gpus) or CudaChoice(toolkit, chosen, tuple(reasons))


def _needed(asked: tuple[CudaArch, ...], gpus: Gpus, torch_cuda: Version | None) -> str:
    wanted = [*gpus.capabilities, *(arch.capability for arch in asked)]
    floors = [_SUFFIX_SINCE[""], *(_SUFFIX_SINCE[arch.suffix] for arch in asked)]
    first = max(floors + [_KNOWN_SINCE[capability] for capability in wanted if capability in _KNOWN_SINCE])
    ceilings = [(12, "the last for these GPUs")] if wanted and min(wanted) < (7, 5) else []
    ceilings += [(gpus.driver[0], "for this driver")] if gpus.devices and gpus.driver else []
    ceilings += [(torch_cuda[0], "like torch's")] if torch_cuda else []
    if torch_cuda:
        first = max(first, (torch_cuda[0], 0))
    text = f"a CUDA toolkit of {dotted(first)} or later"
    return text + (", up to {}.x ({})".format(*min(ceilings)) if ceilings else "")


def choose(
    op: str,
    toolkits: Sequence[Toolkit],
    asked: tuple[CudaArch, ...],
    gpus: Gpus,
    oldest: Version = (0, 0),
    torch_cuda: Version | None = None,
) -> list[CudaChoice]:
    """The toolkits that suit, best first. Each choice carries the reasons against those that do not."""
    summary = f"cannot build {op} for {gpus if gpus.devices else gpu.label(asked) or 'the default architectures'}"
    allowed = tuple(arch for arch in asked if arch.capability >= oldest)
    if (asked and not allowed and not gpus.devices) or any(device < oldest for device in gpus.capabilities):
        raise OpBuildError(summary, f"compute capability {dotted(oldest)} or later", fix="build it for a newer GPU")
    verdicts = [(toolkit, consider(toolkit, allowed, gpus, oldest, torch_cuda)) for toolkit in toolkits]
    rejected = [f"{toolkit}: {verdict}" for toolkit, verdict in verdicts if isinstance(verdict, str)]
    choices = [verdict for _, verdict in verdicts if not isinstance(verdict, str)]
    fix = FIX_TOOLKIT
    if any(isinstance(verdict, str) and verdict.startswith("cannot build") for _, verdict in verdicts):
        fix = "take that entry out of TORCH_CUDA_ARCH_LIST or --cuda-arch, or set CUDA_HOME to such a toolkit"
    if explicit := next((toolkit for toolkit in toolkits if toolkit.chosen_by_user), None):
        if choices:
            fix = f"unset {explicit.origin}, which wins over {choices[0].toolkit}"
        choices = [choice for choice in choices if choice.toolkit is explicit]
    if not choices:
        raise OpBuildError(summary, _needed(allowed, gpus, torch_cuda), rejected or "no nvcc", fix)
    choices.sort(key=lambda choice: sorted(fits(choice.archs, choice.toolkit.version, gpus), reverse=True))
    notes = [f"not {arch}: {op} needs {dotted(oldest)} or later" for arch in asked if arch not in allowed]
    return [replace(c, reasons=(*notes, *(f"not {text}" for text in rejected), *c.reasons)) for c in choices]
