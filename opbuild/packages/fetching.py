"""Has pip install what a build needs into a private folder, which lasts as long as the command."""

from __future__ import annotations

import importlib.machinery
import sys
import tempfile
from collections.abc import Sequence

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.errors import OpBuildError
from opbuild.packages import hooking, pip_seams, project
from opbuild.packages.build import of_this_process
from opbuild.packages.channel import Channel

_HAS_THE_MODULE = {"pkg_resources": "setuptools<81", "wheel": "wheel"}


def _fetch(ours: Channel, requirements: Sequence[str], *, only_missing: bool) -> str | OpBuildError:
    folder, variables = tempfile.mkdtemp(prefix=project.FETCHED, dir=ours.folder), settings.environment()
    with children.Python(hooking.without_run(variables)) as child:  # a requirement is itself built by plain pip
        try:
            if not child.call(pip_seams.fetch, requirements, folder, ours.request, only_missing=only_missing):
                return folder
        except children.ChildFailed:
            pass
        found = [line.strip() for line in child.output.splitlines() if line.strip()][-4:]
    fix = "check that the index has it, or install it yourself; --no-build-isolation builds without it"
    return OpBuildError("cannot fetch what the build requires", ", ".join(requirements), found, fix)


def folder_with(ours: Channel, requirements: Sequence[str], *, only_missing: bool = False) -> str:
    """Return a folder for sys.path with these packages. `only_missing` leaves out packages that are installed."""
    if fetch := of_this_process().fetch:
        return ours.remembered(sorted(requirements), lambda: fetch(requirements))
    key = [sorted(requirements), only_missing and [entry for entry in sys.path if project.FETCHED in entry]]
    folder = ours.remembered(key, lambda: _fetch(ours, requirements, only_missing=only_missing))
    if isinstance(folder, OpBuildError):
        raise folder
    return folder


def module_for_a_script(name: str) -> importlib.machinery.ModuleSpec | None:
    """Fetch a module that a setup.py imports but does not declare. It goes last on sys.path, to shadow nothing."""
    build, requirement = of_this_process(), _HAS_THE_MODULE[name]
    try:
        folder = folder_with(build.channel, [requirement])
    except OpBuildError as error:
        build.channel.suspect(error)
        return None
    build.channel.say(f"{build.label} imports {name}, so it gets {requirement} for the build")
    sys.path.append(folder)
    return importlib.machinery.PathFinder.find_spec(name, [folder])
