"""Gives the user's torch to a build that uv or poetry has isolated. A build that wants no torch stays as it is."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.errors import OpBuildError
from opbuild.packages import environments, hooking, project, requirements
from opbuild.packages.build import PackageBuild
from opbuild.packages.channel import Destination, OwnChannel
from opbuild.packages.environments import Installed
from opbuild.packages.integrations.installers import Parent
from opbuild.packages.uv.command import UvCommand
from opbuild.packages.uv.torch_source import TorchSource


class _TorchOnDemand:
    """A finder for the end of `sys.meta_path`, which attaches the user's packages when torch is first looked for."""

    def __init__(self, build: PackageBuild, find_folders: Callable[[], Sequence[str]]) -> None:
        self._build, self._find_folders, self._has_tried = build, find_folders, False

    def provide(self) -> None:
        build, self._has_tried = self._build, True
        if folders := self._find_folders():
            environments.attach(build, folders)
        if importlib.machinery.PathFinder.find_spec("torch"):
            build.settle_gpus()

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._has_tried:
            return None
        try:
            self.provide()
        except OpBuildError as error:  # the script may catch it
            self._build.channel.fail(error)
            raise
        return importlib.machinery.PathFinder.find_spec(name)


def _prepare(build: PackageBuild, parent: Parent, subcommand: str, find_folders: Callable[[], Sequence[str]]) -> None:
    if isinstance(build.channel, OwnChannel):
        build.channel.shown_in = parent.standard_error
    if not build.request.no_check:  # the wheel is tried in the build's own venv
        build.request = build.request._replace(destination=Destination.of_this_python())
        build.wants_a_guard = subcommand != "build"  # that command's wheel is the user's to publish
    finder, script = _TorchOnDemand(build, find_folders), Path("setup.py")
    # A script may import numpy and its like before torch, without declaring them.
    imports_torch = script.exists() and re.search(rb"(?m)^[ \t]*(?:import|from) torch\b", script.read_bytes())
    if imports_torch or environments.has_a_torch_of_its_own() or importlib.machinery.PathFinder.find_spec("torch"):
        finder.provide()
    sys.meta_path.append(finder)


def prepare_for_uv(build: PackageBuild, parent: Parent, venv: Path | None, *, makes_a_wheel: bool) -> None:
    """Prepare a hook that uv has started. `venv` is None if the user has turned the isolation off."""
    command = UvCommand(parent.program, parent.words[1:], parent.variables, parent.cwd)
    command.note_that_uv_has_moved()
    source = TorchSource(build, command, venv)
    build.fetch, build.find_origin = source.fetch, lambda: source.origin
    _prepare(build, parent, command.name, lambda: source.folders(makes_a_wheel=makes_a_wheel) if venv else [])


def run_in_a_lasting_venv(build: PackageBuild, script: str) -> None:
    """Run uv's script for an editable install that may rebuild on import, and exit. uv will delete its own venv.

    Return instead if torch lies in a temporary folder too. The package is then built again once torch is installed.
    """
    if not (torch := importlib.util.find_spec("torch")):
        return
    if project.is_gone_after_the_command(Path(torch.origin or "")):
        build.is_provisional = True
        return
    python = environments.copy_this_venv(
        requirements.lasting_place(build, "uv").with_name(f"venv-{sys.implementation.cache_tag}")
    )
    settings.extend("PATH", [python.parent], first=True)
    command = hooking.call_in(str(python), "packages.backend", "for_uv", script)
    status = children.run_in_foreground(command, settings.environment())
    build.channel.has_sent_a_failure = bool(status)  # the other process has sent it
    sys.exit(status)


def prepare_for_poetry(build: PackageBuild, parent: Parent) -> None:
    def find_folders() -> list[str]:
        variables, question = hooking.without_run(parent.variables), [*parent.poetry, "env", "info", "--executable"]
        answer = children.run(question, variables, cwd=Path(parent.cwd))
        python = Path((answer.output.splitlines() or [""])[-1])
        folders = [] if answer.problem or python.parent.parent == Path(sys.prefix) else environments.folders_of(python)
        return folders if Installed.torch_in(folders) else []

    _prepare(build, parent, "build" if "build" in parent.words else "", find_folders)
