"""Makes the environment variables that cause each Python process of a command to run opbuild's sitecustomize."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import programs
from opbuild.errors import OpBuildError
from opbuild.packages.integrations.site import opbuild_lending, sitecustomize
from opbuild.packages.integrations.site.sitecustomize import CHANNEL, LEAVES_TORCH_ALONE, RUN_OPTIONS

_SITE = sitecustomize.HERE
_STAND_INS = str(Path(_SITE).with_name("bin"))
_PYTHON, _UV = "OPBUILD_RUN_PYTHON", "OPBUILD_RUN_UV"  # bin/uv and sitecustomize.py repeat these strings


class Options(NamedTuple):
    """Holds the options that `opbuild run`, `opbuild pip` and `opbuild uv` have in common."""

    cuda_arch: Sequence[str] = ()  # each value of --cuda-arch, as it was typed
    no_check: bool = False

    def within_run(self) -> Options:
        """Return these options, completed by those of any `opbuild run` that has started this process."""
        outer = Options(*json.loads(settings.text(RUN_OPTIONS) or "[]"))
        return Options(self.cuda_arch or outer.cuda_arch, self.no_check or outer.no_check)


def _without(folders: Sequence[str], search_path: str) -> list[str]:
    return [entry for entry in search_path.split(os.pathsep) if entry not in folders] if search_path else []


def environment(*, cpp_extension: bool = True) -> dict[str, str]:
    """Return this process's variables, with those that hook imports and builds."""
    if os.pathsep in _SITE:
        needed, fix = "a path without a colon", "install it elsewhere"
        raise OpBuildError("PYTHONPATH cannot hold opbuild's folder", needed, _SITE, fix)
    variables = settings.environment()
    others = _without((_SITE, LEAVES_TORCH_ALONE), variables.get("PYTHONPATH", ""))
    variables["PYTHONPATH"] = os.pathsep.join([_SITE, *([] if cpp_extension else [LEAVES_TORCH_ALONE]), *others])
    if not opbuild_lending.is_borrowed():  # a borrower passes on its own lender
        variables[opbuild_lending.VARIABLE] = "\n".join([sys.prefix, *filter(os.path.isabs, sys.path)])
    if recording := settings.recording():
        variables["OPBUILD_RECORD"] = str(recording)  # the job may change its working directory
    for name in ("OPBUILD_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        if folder := settings.path(name):
            variables[name] = str(folder)  # made absolute, because pip runs each build in another directory
    return variables


def for_run(options: Options, *, cpp_extension: bool = True) -> dict[str, str]:
    """Return `environment`, with the variables that also put opbuild in front of each pip and uv."""
    variables = environment(cpp_extension=cpp_extension)
    if not cpp_extension:
        return variables
    variables |= {RUN_OPTIONS: json.dumps(options.within_run()), _PYTHON: sys.executable}
    if programs.locate("uv"):  # otherwise a script that installs uv when it finds none would find our stand-in
        variables["PATH"] = os.pathsep.join([_STAND_INS, *_without([_STAND_INS], variables.get("PATH", ""))])
    return variables


def for_an_installer(channel_folder: Path) -> dict[str, str]:
    """Return `environment` for an installer whose builds report to this channel. Their own pips run as they are."""
    return without_run(environment()) | {CHANNEL: str(channel_folder)}


def without_run(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without those that put opbuild in front of an installer or a build backend."""
    kept = {name: value for name, value in variables.items() if name not in (RUN_OPTIONS, CHANNEL, _UV)}
    return kept | ({"PATH": os.pathsep.join(_without([_STAND_INS], kept["PATH"]))} if "PATH" in kept else {})


def real_uv() -> str:
    """Return the uv that the user's command would have run, or else the uv beside opbuild."""
    import shutil

    folders = [without_run(settings.environment()).get("PATH", os.defpath), os.path.dirname(sys.executable)]
    if program := settings.text(_UV) or shutil.which("uv", path=os.pathsep.join(folders)):
        return os.path.abspath(program)
    raise OpBuildError("cannot run uv", "the program uv", "none on PATH", "install it, as with `pip install uv`")


def users_python() -> str:
    """Return the Python of the activated environment, or else that of ./.venv, or ""."""
    active = settings.text("VIRTUAL_ENV") or settings.text("CONDA_PREFIX") or (os.path.isdir(".venv") and ".venv")
    return os.path.abspath(os.path.join(active, "bin", "python")) if active else ""


def is_in_a_tools_environment() -> bool:
    """Return whether opbuild runs from an environment of `uv tool`, uvx or pipx that the user has not activated."""
    marks = (os.path.join(sys.prefix, name) for name in ("uv-receipt.toml", "pipx_metadata.json"))
    is_a_tool = any(map(os.path.exists, marks)) or Path(sys.prefix).parent.name.startswith("archive-v")  # from uvx
    return is_a_tool and Path(users_python() or "/").parent.parent.resolve() != Path(sys.prefix).resolve()


def call_in(python: str, module: str, function: str, *arguments: str) -> list[str]:
    """Return a command that calls a function of opbuild's in any Python, given the variables of `environment`."""
    return [python, "-c", sitecustomize.CALL, module, function, *arguments]
