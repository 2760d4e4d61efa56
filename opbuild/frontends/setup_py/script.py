"""Prepares the process of a setup.py, before the script looks for a toolkit, a GPU or a ready wheel."""

from __future__ import annotations

import atexit
import email.message
import functools
import importlib.machinery
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.frontends.setup_py import cuda, gpus
from opbuild.install import channel, fetching, project
from opbuild.system import programs, tools
from opbuild.toolchain import torch_build

_HAS_THE_MODULE = {"pkg_resources": "setuptools<81", "wheel": "wheel"}


@functools.cache
def root() -> Path:
    """Return the project's folder. It is the working directory, until the script changes that."""
    return Path.cwd()


def fetch_module(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module that a script imports without requiring it. The installed setuptools still does the build."""
    try:
        folder = fetching.folder_with([_HAS_THE_MODULE[name]])
    except OpBuildError as error:
        channel.current().suspect(error)
        return None
    channel.current().say(f"{project.label(root())} imports {name}, so it gets {_HAS_THE_MODULE[name]} for the build")
    sys.path.append(folder)
    return importlib.machinery.PathFinder.find_spec(name, [folder])


def _let_downloads_fail_softly(*, allows_downloads: bool) -> None:
    """Answer "not found" for a wheel that is unwanted or out of reach. Only then do scripts build from source."""
    open_url = urllib.request.OpenerDirector.open

    def open_unless_a_wheel(opener: Any, request: Any, *arguments: Any, **named: Any) -> Any:
        url = getattr(request, "full_url", request)
        if not urllib.parse.urlsplit(url).path.endswith(".whl"):
            return open_url(opener, request, *arguments, **named)
        try:
            if allows_downloads:
                return open_url(opener, request, *arguments, **named)
        except urllib.error.HTTPError:
            raise
        except OSError as error:
            channel.current().say(f"{project.label(root())} cannot download its ready wheel ({error}), so it is built")
        raise urllib.error.HTTPError(url, 404, "Not Found", email.message.Message(), None)

    setattr(urllib.request.OpenerDirector, "open", open_unless_a_wheel)  # noqa: B010
    if not allows_downloads and (script := root() / "setup.py").is_file():
        switches = re.findall(r"\b[A-Z0-9_]+_FORCE_BUILD\b", script.read_text(errors="replace"))
        settings.export(**dict.fromkeys(switches, "TRUE"))


def _warn_if_cuda_was_left_out(looks: gpus.Looks) -> None:
    if cuda.is_asked_for():
        return
    label, setup = project.label(root()), cuda.setup_for(root())
    if looks.saw_none:
        fix = "to build them, install it again with `--cuda-arch LIST --force-reinstall --no-deps`"
        channel.current().warn_at_the_end(f"{label} saw no GPU, and left out its CUDA ops; {fix}")
    elif isinstance(setup, OpBuildError) and looks.saw_one:
        channel.current().fail(setup)


@functools.cache
def prepare() -> None:
    """Call this once torch has been imported."""
    folder, order, torch = root(), channel.current().order, torch_build.probe()
    if torch.rocm:
        return
    _let_downloads_fail_softly(allows_downloads=order.allows_downloads)
    settings.export(TORCH_NO_COMPILER_WRAPPER="1")  # behind ccache, no header can be precompiled
    if not programs.locate("ninja"):
        settings.extend("PATH", [Path(tools.ninja()).parent])
    if order.cuda_archs:
        gpus.pretend(order.cuda_archs)
    if torch.cuda and project.has_cuda_sources(folder):
        cuda.setup_for(folder)
        atexit.register(_warn_if_cuda_was_left_out, gpus.watch())
