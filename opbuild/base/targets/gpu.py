"""Parses GPU architectures, turns them into flags for nvcc and NVRTC, and decides which GPUs can run them."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opbuild.errors import OpBuildError, shorten

Version = tuple[int, int]

LONGEST_LIST = 1024
_ONLY_PTX = "ptx:"
# Jetson (Tegra) GPUs run only cubins that were built for exactly their capability.
_TEGRA = frozenset({(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)})
# From CUDA 13.2 on, the Jetson GPUs in _UNIFIED also run cubins built for other GPUs of their major version.
_JETSON_UNIFIED, _UNIFIED = (13, 2), frozenset({(7, 2), (8, 7)})
# The oldest GPU that each major version of CUDA builds for.
_OLDEST = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
_DRIVERS = {11: 450, 12: 525, 13: 580}
_NAMED = {
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
_ENTRY = r"(?:([1-9][0-9]?)\.|(?:sm_?|compute_)?([1-9][0-9]?))([0-9])([af]?)(\+ptx)?"


class CudaArch(NamedTuple):
    """The code for one architecture: a cubin, its PTX, or both."""

    capability: Version
    suffix: str = ""
    ptx: bool = False
    cubin: bool = True  # False for PTX alone, which only an op's own flags can ask for

    def __str__(self) -> str:
        if not self.cubin:
            return f"{_ONLY_PTX}{dotted(self.capability)}{self.suffix}"
        return f"{dotted(self.capability)}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def number(self) -> str:
        return f"{self.capability[0]}{self.capability[1]}{self.suffix}"


class Gpus(NamedTuple):
    """The visible devices as (name, capability), and the newest CUDA version that the driver supports."""

    devices: tuple[tuple[str, Version], ...] = ()
    driver: Version | None = None
    problem: str = ""  # why no device is visible

    def __str__(self) -> str:
        kinds = dict.fromkeys(f"{name} (sm_{CudaArch(capability).number})" for name, capability in self.devices)
        return ", ".join(kinds) or f"no GPU ({self.problem})"

    @property
    def capabilities(self) -> tuple[Version, ...]:
        return tuple(sorted({capability for _, capability in self.devices}))


class Fit(enum.IntEnum):
    """The way in which a binary runs on a device, best first."""

    EXACT = 0
    COMPATIBLE = 1
    PTX = 2
    NONE = 3


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def label(archs: Iterable[CudaArch]) -> str:
    return ",".join(
        f"sm_{arch.number}{'+PTX' if arch.ptx else ''}" if arch.cubin else f"compute_{arch.number}" for arch in archs
    )


def merged(archs: Iterable[CudaArch]) -> tuple[CudaArch, ...]:
    """Return the architectures sorted, with duplicates combined into one that has both their cubin and their PTX."""
    found: dict[str, CudaArch] = {}
    for arch in archs:
        known = found.get(arch.number, arch)
        found[arch.number] = arch._replace(ptx=arch.ptx or known.ptx, cubin=arch.cubin or known.cubin)
    return tuple(sorted(found.values()))


def named_in(flags: Iterable[str]) -> tuple[CudaArch, ...]:
    """Return every architecture, real or virtual, that these nvcc flags mention."""
    found = re.findall(r"(?:sm|compute|lto)_([0-9]{1,2})([0-9])([af]?)", " ".join(flags))
    return merged(CudaArch((int(major), int(minor)), suffix) for major, minor, suffix in found)


def from_manifest(text: str) -> tuple[CudaArch, ...]:
    """Parse a manifest's `cuda_archs`, which is the `str` of each architecture, separated by spaces."""
    archs: list[CudaArch] = []
    for word in text.split():
        found = parse_list(word.removeprefix(_ONLY_PTX), "cuda_archs")
        archs += [arch._replace(ptx=True, cubin=False) for arch in found] if word.startswith(_ONLY_PTX) else found
    return merged(archs)


def parse_list(text: str, source: str) -> tuple[CudaArch, ...]:
    def refuse(entry: str, needed: str) -> OpBuildError:
        return OpBuildError(f"{source} has a bad entry", needed, shorten(repr(entry), 80), f"correct {source}")

    if len(text) > LONGEST_LIST:
        raise refuse(text, f"at most {LONGEST_LIST} characters")
    archs = []
    for word in re.findall(r"[^\s;,]+", re.sub(r"\s*\+\s*", "+", text)):
        for entry in _NAMED.get(word.lower(), word).lower().split():
            match = re.fullmatch(_ENTRY, entry)
            if not match or int(match[1] or match[2]) < 3:
                raise refuse(word, "entries such as 8.0, 9.0a, 10.0f, 12.0+PTX, sm_90 or Ampere")
            major, suffix = int(match[1] or match[2]), match[4]
            if major < {"": 0, "a": 9, "f": 10}[suffix]:
                raise refuse(word, "9.0 or later before the suffix a, and 10.0 or later before f")
            ptx = bool(match[5]) or entry.startswith("compute_")
            archs.append(CudaArch((major, int(match[3])), suffix, ptx))
    return merged(archs)


def gencode(archs: Iterable[CudaArch]) -> tuple[str, ...]:
    return tuple(
        f"-gencode=arch=compute_{arch.number},code={kind}_{arch.number}"
        for arch in merged(archs)
        for kind in (("sm", "compute") if arch.ptx else ("sm",))
    )


def nvrtc_option(arch: CudaArch) -> str:
    """Return NVRTC's option for one architecture. One NVRTC compile gives both the cubin and the PTX."""
    return f"--gpu-architecture=sm_{arch.number}"


def fit(archs: Iterable[CudaArch], toolkit: Version, device: Version, driver: Version | None) -> Fit:
    """Return how code for `archs`, built by CUDA version `toolkit`, runs on `device` with this driver."""
    if driver and driver[0] < toolkit[0]:
        return Fit.NONE
    best = Fit.NONE
    for arch in archs:
        built = arch.capability
        if built > device or (arch.suffix == "a" and built != device):
            continue
        apart = {built} if toolkit >= _JETSON_UNIFIED and device in _UNIFIED else {built, device}
        is_of_the_family = built == device or (built[0] == device[0] and not apart & _TEGRA)
        if arch.cubin and is_of_the_family:
            best = min(best, Fit.EXACT if built == device else Fit.COMPATIBLE)
        elif arch.ptx and (is_of_the_family or not arch.suffix) and not (driver and driver < toolkit):
            best = min(best, Fit.PTX)
    return best


def special_to(archs: Iterable[CudaArch], device: Version) -> tuple[CudaArch, ...]:
    """Return the architectures with the suffix a or f, which allows extra instructions, that run on `device`."""
    return tuple(arch for arch in archs if arch.suffix and fit([arch], (0, 0), device, None) is not Fit.NONE)


def best_image(archs: Iterable[CudaArch], toolkit: Version, device: Version, driver: Version | None) -> str | None:
    """Name the code that `device` should run, such as sm_90 (a cubin) or compute_90 (PTX), or return None."""
    newest_first = sorted(archs, reverse=True)
    best = min(newest_first, key=lambda arch: fit([arch], toolkit, device, driver))
    how = fit([best], toolkit, device, driver)
    return None if how is Fit.NONE else f"{'compute' if how is Fit.PTX else 'sm'}_{best.number}"


def named(archs: Iterable[CudaArch]) -> Gpus:
    """Return an imaginary GPU for each capability in `archs`, oldest first, with no driver."""
    capabilities = sorted({arch.capability for arch in archs})
    return Gpus(tuple((f"a GPU of capability {dotted(capability)}", capability) for capability in capabilities))


def only_usable(gpus: Gpus, is_usable: Callable[[Version], bool]) -> Gpus:
    """Drop unusable GPUs, such as an old display card, so they cannot block the others. Keep all if none is usable."""
    usable = tuple(device for device in gpus.devices if is_usable(device[1]))
    return gpus._replace(devices=usable) if usable else gpus


def within_reach(gpus: Gpus, toolkit: Version) -> Gpus:
    """Return the GPUs that are new enough for this CUDA version, or all the GPUs if none is new enough."""
    oldest = _OLDEST.get(min(toolkit[0], max(_OLDEST)), (0, 0))
    return only_usable(gpus, lambda device: device >= oldest)


def why_not_runnable(archs: tuple[CudaArch, ...], toolkit: Version, gpus: Gpus) -> str:
    """Return why some visible GPU cannot run `archs` as built by `toolkit`, or "". Only GPUs `within_reach` count."""
    for device in within_reach(gpus, toolkit).capabilities:
        if fit(archs, toolkit, device, gpus.driver) is not Fit.NONE:
            continue
        if gpus.driver and fit(archs, toolkit, device, None) is not Fit.NONE:
            what = "code" if gpus.driver[0] < toolkit[0] else "PTX"
            return f"{what} from CUDA {dotted(toolkit)} needs a newer driver; this one is for {dotted(gpus.driver)}"
        return f"{label(archs)} does not run on sm_{CudaArch(device).number}"
    return ""


def driver_needed(archs: Iterable[CudaArch], toolkit: Version) -> str:
    release = f"{_DRIVERS[toolkit[0]]} or later, " if toolkit[0] in _DRIVERS else ""
    for_ptx = f"; its PTX needs one for CUDA {dotted(toolkit)}" if toolkit[1] and any(a.ptx for a in archs) else ""
    return f"it needs an NVIDIA driver {release}for CUDA {toolkit[0]}{for_ptx}"


def fits(archs: tuple[CudaArch, ...], toolkit: Version, gpus: Gpus | None) -> list[Fit]:
    return [fit(archs, toolkit, device, gpus.driver) for device in gpus.capabilities] if gpus else []
