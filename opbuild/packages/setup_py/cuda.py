"""Chooses the CUDA toolchain for a setup.py, fetches a toolkit if need be, and lets the script's own tools find it."""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import programs, scratch, tools
from opbuild.base.targets import gpu
from opbuild.errors import NoToolkit, OpBuildError
from opbuild.packages import fetching, requirements
from opbuild.packages.build import PackageBuild
from opbuild.toolchain import choosing, torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda import arch_mends, toolkit
from opbuild.toolchain.cuda import gpu as gpu_probe
from opbuild.toolchain.cuda.cuda_choice import CudaRequest

_FIRST_WHOLE_TOOLKIT_IN_WHEELS = 13


def _torchs_toolkit() -> str:
    """Return the requirement for a whole toolkit, of the version that torch's own CUDA libraries have."""
    torches = importlib.metadata.distributions(name="torch")
    requirements = "\n".join(line for each in torches for line in each.requires or ())
    pin = re.search(r"(?m)^cuda-toolkit\b[^=;]*==\s*([\w.*]+)", requirements)
    version = pin[1] if pin else f"{gpu.dotted(torch_build.probe().cuda or ())}.*"
    return f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={version}"


def _fetch_if_none_suits(build: PackageBuild, request: choosing.Request, *, must_last: bool) -> Toolchain:
    try:
        return choosing.choose(request)
    except NoToolkit as refusal:
        is_named_by_user = any(each.chosen_by_user for each in toolkit.candidates())
        if is_named_by_user or (torch_build.probe().cuda or (0, 0))[0] < _FIRST_WHOLE_TOOLKIT_IN_WHEELS:
            raise
        build.channel.say(f"no nvcc suits ({refusal.found[0]}), so {_torchs_toolkit()} is fetched for the build")
    folder = fetching.folder_with(build.channel, [_torchs_toolkit()])
    sys.path.append(requirements.lasting_copy(build, folder) if must_last else folder)
    return choosing.choose(request)


def _toolchain_for(build: PackageBuild, *, must_last: bool) -> Toolchain | OpBuildError:
    """Return the CUDA toolchain, or why there is none. Its `archs` apply to a command with no usable architecture."""
    try:
        choosing.require_cuda_torch(build.label)
        named = build.request.cuda_archs
        gpus, listed = gpu.Gpus() if named else gpu_probe.probe(), named or settings.cuda_archs()
        # Of TORCH_CUDA_ARCH_LIST, only the newest entry must be built. The toolkit may have dropped older entries.
        needed = named or listed[-1:]
        special = gpu.merged(arch for device in gpus.capabilities for arch in gpu.special_to(needed, device))
        wanted = CudaRequest(build.label, gpus if gpus.devices else gpu.Gpus(), listed=needed, required=special)
        chosen = _fetch_if_none_suits(build, choosing.Request(build.label, cuda=wanted), must_last=must_last)
    except OpBuildError as error:
        return error
    assert chosen.cuda
    rest = (arch for arch in listed if arch_mends.builds(chosen.cuda.compiler, arch))
    return replace(chosen, cuda=replace(chosen.cuda, added=gpu.merged((*chosen.archs, *rest))))


def _expose(toolchain: Toolchain) -> None:
    """Set the variables by which scripts, torch and the linker find the toolkit."""
    kit = toolchain.toolkit
    assert kit
    (folder := scratch.lasting_name()).mkdir()
    for name, library in toolchain.cuda_libraries().items():
        (folder / f"lib{name}.so").symlink_to(library)
    settings.extend("LIBRARY_PATH", [*kit.library_dirs, folder])
    if os.path.realpath(programs.locate("nvcc") or "") != os.path.realpath(kit.nvcc):
        tools.write_program(folder / "nvcc", tools.script_for([kit.nvcc]))
        settings.extend("PATH", [folder], first=True)
    settings.export(CUDA_HOME=str(named[1]) if (named := settings.cuda_home()) else kit.home)


def choose(build: PackageBuild, *, must_last: bool = False) -> Toolchain | None:
    """Choose the CUDA toolchain once, and set its variables. Return None if none suits, as CUDA may be optional.

    With `must_last`, a fetched toolkit stays after the command, for an editable install that rebuilds by itself.
    """
    if not build.cuda:
        variables = map(settings.text, ("CUDA_HOME", "CC", "CXX", "TORCH_CUDA_ARCH_LIST"))
        key = ["toolkit", build.label, *variables]
        build.cuda = build.channel.remembered(key, lambda: _toolchain_for(build, must_last=must_last))
        if isinstance(build.cuda, OpBuildError):
            build.channel.suspect(build.cuda)
        else:
            _expose(build.cuda)
    return build.cuda if isinstance(build.cuda, Toolchain) else None


def require(build: PackageBuild) -> Toolchain:
    """Return the toolchain for a package that has asked for CUDA. A failure is shown even if the script catches it."""
    build.has_asked_for_cuda = True
    if not (chosen := choose(build)):
        assert isinstance(build.cuda, OpBuildError)
        build.channel.fail(build.cuda)
        raise NoToolkit(build.cuda.summary)
    build.channel.say(f"{build.label}: CUDA sources get {chosen.toolkit}")
    return chosen


def warn_if_left_out(build: PackageBuild, saw_a_gpu: Collection[bool], *, had_no_toolkit: bool) -> None:
    """Say why a project's CUDA sources were not built. `saw_a_gpu` has the results of the setup.py's GPU queries.

    `had_no_toolkit` means that torch's CUDA_HOME was None before this build began; the setup.py may have read it then.
    """
    if build.has_asked_for_cuda:
        return
    if False in saw_a_gpu:
        fix = "to build them, install it again with `--cuda-arch LIST --force-reinstall --no-deps`"
        build.channel.warn_at_the_end(f"{build.label} saw no GPU, and left out its CUDA ops; {fix}")
    elif isinstance(build.cuda, OpBuildError):
        if True in saw_a_gpu:
            build.channel.fail(build.cuda)
    elif had_no_toolkit:
        fix = "if its setup.py asks for CUDA_HOME, call opbuild.cpp_extension.install() before that"
        build.channel.warn_at_the_end(f"{build.label} left out its CUDA sources; {fix}")


def nvcc_for_device_link(nvcc: str) -> str:
    """Return this nvcc, or a link to it within a toolkit that has libnvvm where torch's -dlto needs it.

    NVIDIA's wheels have libnvvm in another folder. nvcc finds its files relative to the path by which it is called.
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
