"""Records in a new wheel the torch, CPU and GPUs that it was built for, and decides whether it may be reused."""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.base import settings
from opbuild.base.system import scratch
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Gpus
from opbuild.packages.build import PackageBuild
from opbuild.packages.check import additions, machine_code
from opbuild.packages.check.scanning import LIBRARY, STAMP
from opbuild.toolchain import cpu, torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe

_FORMAT = 1
UNSTAMPED = "does not say which torch it was built for"


class Stamp(NamedTuple):
    """Records what a wheel was built for. The field names are stored in wheels, so they must not change."""

    torch: str
    torch_commit: str
    torch_headers: str  # a digest, which changes if someone edits torch's headers
    cuda: str  # torch's version of CUDA
    architectures: Sequence[str]  # the GPU architectures that the libraries hold code for
    wanted_architectures: Sequence[str]  # from --cuda-arch, the visible GPUs or TORCH_CUDA_ARCH_LIST
    cpu_features: Sequence[str]
    cuda_left_out: bool  # the project has CUDA sources, and its libraries have no GPU code
    failed_in_part: bool  # the setup script caught a failed build, and went on
    checkout: str  # the source folder, for an editable install
    libraries_in_place: Mapping[str, str]  # each library built in the checkout, and the path a wheel would give it
    # Where the source came from: pip's `url`; or uv's `options`, with its `project` or else its `cwd` and `variables`.
    origin: Mapping[str, Any] = {}

    @classmethod
    def parse(cls, text: str | bytes) -> Stamp | None:
        """Return the stamp, or None if it is damaged or has a later format. Unknown fields are ignored."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (fields := json.loads(text))["format"] == _FORMAT:
                return cls(**{name: fields[name] for name in cls._fields if name in fields})
        return None

    def __str__(self) -> str:
        return f"torch {self.torch}" + (f" and GPUs {' '.join(self.architectures)}" if self.architectures else "")

    @property
    def gpu_code(self) -> tuple[CudaArch, ...]:
        return gpu.from_manifest(" ".join(self.architectures))

    @property
    def is_for_this_torch(self) -> bool:
        torch = torch_build.probe()
        return (self.torch, self.torch_commit, self.cuda) == (torch.version, torch.commit, gpu.dotted(torch.cuda or ()))

    def why_outdated(self, named: Sequence[CudaArch]) -> str:
        """Return why an installed package no longer suits this torch, or the named or visible GPUs; or ""."""
        if not self.is_for_this_torch:
            return f"was built for {self}"
        if not (self.architectures or self.cuda_left_out) or not (gpus := gpus_for(named)).devices:
            return ""
        if self.cuda_left_out:  # a package may leave its CUDA sources out even though it sees a GPU
            return "" if self.wanted_architectures == _wanted_architectures(named, "") else "left out its CUDA ops"
        is_unfit = gpu.why_not_runnable(self.gpu_code, torch_build.probe().cuda or (0, 0), gpus)
        is_named_anew = named and self.wanted_architectures != _wanted_architectures(named, "")
        return f"was built for GPUs {' '.join(self.architectures)}" if is_unfit or is_named_anew else ""

    def why_not_reusable(self, named: Sequence[CudaArch]) -> str:
        """Return why a wheel from an earlier build cannot replace a new build, or an empty string if it can."""
        if not self.is_for_this_torch:
            return f"was built for {self}"
        if self.cuda_left_out or self.failed_in_part:
            return "left out some ops"
        listed = settings.text("TORCH_CUDA_ARCH_LIST")
        if self.architectures and self.wanted_architectures != _wanted_architectures(named, listed):
            return f"was built for GPUs {' '.join(self.architectures)}"
        if lacking := sorted(set(self.cpu_features) - cpu.probe().features):
            return f"was built for a CPU with {lacking[0]}"
        has_same_headers = self.torch_headers == torch_build.probe().headers_digest()
        return "" if has_same_headers else "was built on other headers of torch's"

    def gpus_to_keep(self, named: Sequence[CudaArch]) -> str:
        """Return the --cuda-arch that keeps this package's GPU code, if a new build would know of no GPU; or ""."""
        knows_of_gpus = settings.text("TORCH_CUDA_ARCH_LIST") or gpus_for(named).devices
        return "" if knows_of_gpus or not torch_build.probe().cuda else as_option(self.gpu_code)


def as_option(gpu_code: Iterable[CudaArch]) -> str:
    """Return the value of --cuda-arch that builds at least this code."""
    return " ".join(str(arch._replace(cubin=True)) for arch in gpu.merged(gpu_code))


def gpus_for(named: Sequence[CudaArch]) -> Gpus:
    """Return the GPUs that --cuda-arch names, or else the visible GPUs."""
    return gpu.named(named) if named else gpu_probe.probe() if torch_build.probe().cuda else Gpus()


def _wanted_architectures(named: Sequence[CudaArch], listed: str) -> list[str]:
    visible = () if named else map(CudaArch, gpus_for(named).capabilities)
    return [*map(str, gpu.merged((*named, *visible))), *([listed] if listed and not named else [])]


def why_not_reusable(wheel: Path, named: Sequence[CudaArch]) -> str:
    """Return why a wheel from an earlier build cannot replace a new build, or an empty string if it can."""
    with zipfile.ZipFile(wheel) as archive:
        stamp = next(
            (Stamp.parse(archive.read(name)) for name in archive.namelist() if name.endswith(f"-info/{STAMP}")), None
        )
    return stamp.why_not_reusable(named) if stamp else UNSTAMPED


def _gpu_code(archive: zipfile.ZipFile, build: PackageBuild) -> tuple[CudaArch, ...]:
    with scratch.private_folder() as folder:
        packed = (Path(archive.extract(name, folder)) for name in archive.namelist() if LIBRARY.search(name))
        libraries = [*packed, *map(Path, build.libraries_in_place)]
        return gpu.merged(arch for library in libraries for arch in machine_code.gpu_code_in(library))


def add_to(wheel: Path, build: PackageBuild, *, is_editable: bool) -> None:
    """Stamp a new wheel if it has libraries, if it is editable, or if its setup script caught a failed build."""
    has_failed_in_part = build.channel.has_sent_a_failure
    with zipfile.ZipFile(wheel, "a") as archive:
        if not (has_failed_in_part or is_editable or any(map(LIBRARY.search, archive.namelist()))):
            return
        torch = torch_build.probe()
        archs = _gpu_code(archive, build) if torch.cuda else ()
        stamp = Stamp(
            torch=torch.version,
            torch_commit=torch.commit,
            torch_headers=torch.headers_digest(),
            cuda=gpu.dotted(torch.cuda or ()),
            architectures=list(map(str, archs)),
            wanted_architectures=_wanted_architectures(
                build.request.cuda_archs, build.users_arch_list if archs else ""
            ),
            cpu_features=sorted(build.cpu_features),
            cuda_left_out=bool(torch.cuda and build.has_cuda_sources and not archs),
            failed_in_part=has_failed_in_part,
            checkout=str(build.root) if is_editable else "",
            libraries_in_place=build.libraries_in_place,
            origin=build.find_origin(),
        )
        path = additions.record_of(archive).filename.removesuffix("RECORD") + STAMP
        additions.add_files(archive, {path: json.dumps({"format": _FORMAT, **stamp._asdict()}, indent=1).encode()})
