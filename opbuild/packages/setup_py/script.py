"""Prepares the process of a setup.py, before the script looks for a toolkit, a GPU or a ready wheel."""

from __future__ import annotations

import atexit
import email.message
import functools
import importlib.machinery
import shutil
import sys
import urllib.error
import urllib.parse
import urllib.request
import urllib.response
import zipfile
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.base.system import programs, scratch, tools
from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError
from opbuild.packages import channel, fetching, project
from opbuild.packages.check import scanning
from opbuild.packages.setup_py import cuda, gpus
from opbuild.toolchain import torch_build

_HAS_THE_MODULE = {"pkg_resources": "setuptools<81", "wheel": "wheel"}


def fetch_module(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module that a script imports without requiring it. The installed setuptools still does the build."""
    try:
        folder = fetching.folder_with([_HAS_THE_MODULE[name]])
    except OpBuildError as error:
        channel.current().suspect(error)
        return None
    channel.current().say(f"{project.current().label} imports {name}, so it gets {_HAS_THE_MODULE[name]} for the build")
    sys.path.append(folder)
    return importlib.machinery.PathFinder.find_spec(name, [folder])


def _why_unfit(wheel: Path) -> str:
    """Return why a build would be better than this ready wheel, or nothing."""
    from opbuild.packages.check import checker, stamp

    request = channel.current().request
    for verdict in checker.of_wheels([wheel], [wheel], request) if request.destination else ():
        if verdict.faults and verdict.faults[0].is_beyond_other_packages:
            return f"{verdict.faults[0].cause.value} ({verdict.faults[0].evidence})"
        gpus, toolkit = stamp.gpus_for(request.cuda_archs), torch_build.probe().cuda or (0, 0)
        if verdict.gpu_code and (reason := gpu.why_not_runnable(verdict.gpu_code, toolkit, gpus)):
            return f"was built for another GPU ({reason})"
    return ""


def _check_downloads() -> None:
    """Answer "not found" for a wheel that is unfit or out of reach. Only then do scripts build from source."""
    open_url, own = urllib.request.OpenerDirector.open, project.current()

    def open_if_it_fits(opener: Any, request: Any, *arguments: Any, **named: Any) -> Any:
        url = getattr(request, "full_url", request)
        name = urllib.parse.unquote(urllib.parse.urlsplit(url).path).rpartition("/")[2]
        if not name.endswith(".whl") or getattr(request, "method", None) == "HEAD":
            return open_url(opener, request, *arguments, **named)
        (wheel := scratch.lasting_name() / name).parent.mkdir()
        try:
            with open_url(opener, request, *arguments, **named) as response, open(wheel, "wb") as file:
                shutil.copyfileobj(response, file)
            if not (why := scanning.may_have_ops(wheel) and _why_unfit(wheel)):
                own.downloaded_wheels.append(wheel)
                return urllib.response.addinfourl(open(wheel, "rb"), response.headers, url, 200)
        except urllib.error.HTTPError:
            raise
        except (OSError, zipfile.BadZipFile) as error:
            why = f"cannot be downloaded ({error})"
        channel.current().say(f"the ready wheel of {own.label} {why}, so its source is built")
        raise urllib.error.HTTPError(url, 404, "Not Found", email.message.Message(), None)

    setattr(urllib.request.OpenerDirector, "open", open_if_it_fits)  # noqa: B010


def _warn_if_cuda_was_left_out(looks: gpus.Looks) -> None:
    if project.current().has_asked_for_cuda:
        return
    label, setup = project.current().label, cuda.setup()
    if looks.saw_none:
        fix = "to build them, install it again with `--cuda-arch LIST --force-reinstall --no-deps`"
        channel.current().warn_at_the_end(f"{label} saw no GPU, and left out its CUDA ops; {fix}")
    elif isinstance(setup, OpBuildError) and looks.saw_one:
        channel.current().fail(setup)


@functools.cache
def prepare() -> None:
    """Call this once torch has been imported."""
    own, request, torch = project.current(), channel.current().request, torch_build.probe()
    if torch.rocm:
        return
    _check_downloads()
    settings.export(TORCH_NO_COMPILER_WRAPPER="1")  # behind ccache, no header can be precompiled
    if not programs.locate("ninja"):
        settings.extend("PATH", [Path(tools.ninja()).parent])
    if request.cuda_archs:
        gpus.pretend(request.cuda_archs)
    if torch.cuda and own.has_cuda_sources:
        cuda.setup()
        atexit.register(_warn_if_cuda_was_left_out, gpus.watch())


def is_prepared() -> bool:
    return bool(prepare.cache_info().currsize)
