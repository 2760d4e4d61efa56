"""Gives a build backend what its project requires, as pip would in an isolated build. torch is the installed one."""

from __future__ import annotations

import importlib
import os
import site
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import build
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.install import channel, fetching, project
from opbuild.system import children
from opbuild.toolchain import torch_build

_MAKES_WHEELS_ITSELF = "setuptools>=70.1"


def _is_met(requirement: str) -> bool:
    return not any(build.check_dependency(requirement))


def _provide(requirements: Iterable[str], label: str) -> None:
    wanted, torch = [], torch_build.probe().version
    for text in sorted(requirements):
        if canonicalize_name(Requirement(text).name) != "torch":
            wanted.append(text)
        elif not _is_met(text):
            channel.current().say(f"{label} asks for {text} to build; it gets the installed torch {torch}")
    if missing := [text for text in wanted if not _is_met(text)]:
        channel.current().say(f"{label}: fetching {', '.join(missing)} for the build only")
        try:
            folder = fetching.folder_with(missing, may_need_torch=True)
        except OpBuildError as error:  # many a project builds without all that it lists
            channel.current().say(f"{label}: {', '.join(missing)} cannot be fetched, so the build is tried without")
            channel.current().suspect(error)
            return
        before = list(sys.path)
        site.addsitedir(folder)
        added = [entry for entry in sys.path if entry not in before]
        sys.path[:] = [*added, *before]
        importlib.invalidate_caches()
        settings.extend("PYTHONPATH", added, first=True)
        settings.extend("PATH", [os.path.join(folder, "bin")], first=True)


def _may_require_more(folder: Path) -> bool:
    """Return False if that is sure without asking the backend, which would import torch once more."""
    files = (folder / name for name in ("pyproject.toml", "setup.py", "setup.cfg"))
    text = "".join(path.read_text(errors="replace") for path in files if path.is_file())
    has_other_backend = "build-backend" in text and ("setuptools.build_meta" not in text or "backend-path" in text)
    return has_other_backend or "setup_requires" in text or not _is_met(_MAKES_WHEELS_ITSELF)


def _run_hook(cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
    variables = settings.environment() | dict(extra_environ or {})
    answer = children.run(cmd, variables, cwd=Path(cwd or "."), timeout=float("inf"))
    if answer.problem:
        raise ChildProcessError(answer.output)


def _asked_of_backend(builder: build.ProjectBuilder, kind: str) -> set[str]:
    try:
        return builder.get_requires_for_build(kind)  # type: ignore[arg-type]
    except build.BuildBackendException:  # the hook that pip has called is about to fail alike, in pip's sight
        return set()


def provide(kind: str) -> None:
    """Put the requirements of the project in the working directory on this process's path.

    `kind` is "wheel" or "editable", or empty if the backend will only be imported.
    """
    label = project.label(folder := Path.cwd())
    try:
        builder = build.ProjectBuilder(folder, runner=_run_hook)
        _provide(builder.build_system_requires, label)
        if kind and _may_require_more(folder):
            _provide(channel.current().remembered([str(folder), kind], lambda: _asked_of_backend(builder, kind)), label)
    except (build.BuildException, ValueError) as error:
        raise OpBuildError(f"cannot read the build requirements of {label}", found=str(error)) from None
