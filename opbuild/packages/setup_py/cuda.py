"""Chooses the CUDA toolkit for a setup.py as for any op, fetches one if need be, and makes torch find it."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import programs, scratch, tools
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Gpus
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.errors import NoToolkit, OpBuildError
from opbuild.jit.building import planning
from opbuild.jit.spec import OpSpec
from opbuild.packages import channel, fetching, project
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import cuda_choice, toolkit
from opbuild.toolchain.cuda import gpu as gpu_probe
from opbuild.toolchain.cuda.toolkit import Toolkit

_FIRST_WHOLE_TOOLKIT_IN_WHEELS = 13


class CudaSetup(NamedTuple):
    """The toolkit of a build, and what it builds for."""

    toolkit: Toolkit
    host: str  # the compiler that nvcc is to call
    host_is_clang: bool
    wheels: tuple[str, ...]  # the folders of NVIDIA's wheels
    gpus: Gpus  # the visible ones, unless --cuda-arch names others
    named: tuple[CudaArch, ...]
    archs: tuple[CudaArch, ...]  # for a source that is left with none of its own
    is_default: bool  # nothing has said what those are

    @property
    def home(self) -> str:
        return str(Path(self.toolkit.nvcc).parent.parent)

    @property
    def header_folders(self) -> list[str]:
        """Return the toolkit's, and those of torch's wheels, which have the headers of cuBLAS and its like."""
        folders = dict.fromkeys((*self.toolkit.include_dirs, *(f"{wheel}/include" for wheel in self.wheels)))
        return [folder for folder in folders if folder != "/usr/include" and os.path.isdir(folder)]


def _torchs_toolkit() -> str:
    """Return the requirement for a whole toolkit, of the version that torch's own CUDA libraries have."""
    requirements = "\n".join(
        line for each in importlib.metadata.distributions(name="torch") for line in each.requires or ()
    )
    pin = re.search(r"(?m)^cuda-toolkit\b[^=;]*==\s*([\w.*]+)", requirements)
    version = pin[1] if pin else f"{gpu.dotted(torch_build.probe().cuda or ())}.*"
    return f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={version}"


def _choose(label: str, named: tuple[CudaArch, ...]) -> CudaSetup:
    gpus, listed = Gpus() if named else gpu_probe.probe(), named or settings.cuda_archs()
    spec = OpSpec(label, "setup.py", BuildInputs(), cuda=True)
    # Of a list, only the newest entry must be built. Those that the toolkit has dropped are left out later.
    choose = functools.partial(planning.cuda_for, spec, gpus if gpus.devices else None, named or listed[-1:])
    try:
        choice = choose()
    except NoToolkit as refusal:
        is_named_by_user = any(each.chosen_by_user for each in toolkit.candidates())
        if is_named_by_user or (torch_build.probe().cuda or (0, 0))[0] < _FIRST_WHOLE_TOOLKIT_IN_WHEELS:
            raise
        channel.current().say(f"no nvcc suits ({refusal.found[0]}), so {_torchs_toolkit()} is fetched for the build")
        sys.path.append(fetching.folder_with([_torchs_toolkit()]))
        choice = choose()
    kit = choice.compiler
    assert isinstance(kit, Toolkit)
    host = [word for word in choice.host if not word.startswith("-")][-1]  # less a launcher such as ccache
    archs = gpu.merged((*choice.archs, *(arch for arch in listed if cuda_choice.builds(kit, arch))))
    wheels, is_default = tuple(toolkit.wheel_folders()), not (listed or gpus.devices)
    return CudaSetup(kit, host, choice.has_clang_as_host, wheels, gpus, named, archs, is_default)


def _expose(setup: CudaSetup) -> None:
    """Set the variables by which scripts, torch and the linker find the toolkit."""
    (folder := scratch.lasting_name()).mkdir()
    for wheel in setup.wheels:  # they have libcudart.so.13, but no libcudart.so
        for library in sorted(Path(wheel).glob("lib/lib*.so*")):
            if not (link := folder / f"{library.name.partition('.so')[0]}.so").exists():
                link.symlink_to(library)
    settings.extend("LIBRARY_PATH", [*setup.toolkit.library_dirs, folder])
    if os.path.realpath(programs.locate("nvcc") or "") != os.path.realpath(setup.toolkit.nvcc):
        tools.write_program(folder / "nvcc", tools.script_for([setup.toolkit.nvcc]))
        settings.extend("PATH", [folder], first=True)
    home = str(named[1]) if (named := settings.cuda_home()) else setup.home
    settings.export(CUDA_HOME=home)
    if torchs_module := sys.modules.get(torch_build.CPP_EXTENSION):
        vars(torchs_module)["CUDA_HOME"] = home


def nvcc_for_device_link(nvcc: str) -> str:
    """Return this nvcc, or a link to it within a toolkit that has libnvvm where torch's -dlto needs it.

    NVIDIA's wheels have that library in another folder, and nvcc looks for its parts beside the name it is called by.
    """
    home = Path(nvcc).parent.parent
    misplaced = next(home.glob("lib/libnvvm.so*"), None)
    if not misplaced or (home / "nvvm/lib64/libnvvm.so").exists():
        return nvcc
    view = scratch.lasting_name()
    links = {path.relative_to(home): path for part in ("bin/*", "nvvm/*", "include", "lib") for path in home.glob(part)}
    for name, target in (links | {Path("nvvm/lib64/libnvvm.so"): misplaced}).items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).symlink_to(target)
    return str(view / "bin/nvcc")


@functools.cache
def setup() -> CudaSetup | OpBuildError:
    """Choose the toolkit and expose it, or return why there is none. A package may well build without one."""
    ours, label = channel.current(), project.current().label

    def choose() -> CudaSetup | OpBuildError:
        try:
            return _choose(label, ours.request.cuda_archs)
        except OpBuildError as error:
            return error

    variables = map(settings.text, ("CUDA_HOME", "CC", "CXX", "TORCH_CUDA_ARCH_LIST"))
    chosen = ours.remembered(["toolkit", label, *variables], choose)
    if isinstance(chosen, OpBuildError):
        ours.suspect(chosen)
    else:
        _expose(chosen)
    return chosen


def require() -> CudaSetup:
    """Return the toolkit for a package that has asked for CUDA. A failure is reported even if the script catches it."""
    project.current().has_asked_for_cuda = True
    if isinstance(chosen := setup(), OpBuildError):
        channel.current().fail(chosen)
        raise NoToolkit(chosen.summary)
    channel.current().say(f"{project.current().label}: CUDA sources get {chosen.toolkit}")
    return chosen
