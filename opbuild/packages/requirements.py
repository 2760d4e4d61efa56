"""Provides the build requirements that pip would install into an isolated build, beside the installed torch."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.base.system import children, digest
from opbuild.packages import project
from opbuild.packages.build import PackageBuild
from opbuild.toolchain import torch_build

_DEFAULT_BUILD_SYSTEM = {"requires": ["setuptools>=40.8.0"], "build-backend": "setuptools.build_meta:__legacy__"}
_MAKES_WHEELS_ITSELF = "setuptools>=70.1"
MAY_REBUILD_ON_IMPORT = ("mesonpy", "scikit_build_core")  # the backends whose editable installs need their tools later
_OUR_IMPORTS = ("build", "packaging", "pyproject_hooks", "tomli")


def _is_met(requirement: str) -> bool:
    from build import check_dependency

    return not any(check_dependency(requirement))


def lasting_place(build: PackageBuild, key: object) -> Path:
    """Return a path for tools in the checkout's `build` folder, where they last as long as the build files do."""
    (parent := build.root / "build/opbuild-tools").mkdir(parents=True, exist_ok=True)
    (parent / ".gitignore").write_text("*\n")
    return parent / digest.for_value([key, sys.executable])[:16]


def lasting_copy(build: PackageBuild, fetched: str) -> str:
    """Return a copy of a folder of fetched packages that outlives the command. Its programs need no PYTHONPATH."""
    if not (folder := lasting_place(build, sorted(os.listdir(fetched)))).is_dir():
        copy = shutil.copytree(fetched, Path(tempfile.mkdtemp(dir=folder.parent), "copy"), symlinks=True)
        for program in copy.glob("bin/*"):
            if (text := program.read_bytes()).startswith(b"#!"):
                finds_its_code = f"\nimport sys\nsys.path.insert(0, {str(folder)!a})\n".encode()
                program.write_bytes(text.replace(b"\nimport sys\n", finds_its_code, 1))
        copy.rename(folder)
        copy.parent.rmdir()
    return str(folder)


def _put_on_path(build: PackageBuild, names: Iterable[str], *, must_last: bool) -> None:
    """Put the programs of these installed packages first on PATH. The environment may not have been activated."""
    files = (
        file for name in names for each in importlib.metadata.distributions(name=name) for file in each.files or ()
    )
    if programs := {
        file.name: str(file.locate()) for file in files if file.parts[0] == ".." and file.parent.name == "bin"
    }:
        folder = lasting_place(build, programs) if must_last else Path(tempfile.mkdtemp(dir=build.channel.folder))
        folder.mkdir(exist_ok=True)
        for name in programs.keys() - os.listdir(folder):
            os.symlink(programs[name], folder / name)
        settings.extend("PATH", [folder], first=True)


def _provide(build: PackageBuild, requirements: Iterable[str], *, must_last: bool) -> None:
    """Fetch the build requirements that the environment lacks, and put them on sys.path. torch is never fetched."""
    from packaging.requirements import Requirement

    from opbuild.packages import fetching

    label, wanted = build.label, {}
    for text in sorted(requirements):
        if (name := project.canonical_name(Requirement(text).name)) != "torch":
            wanted[text] = name
        elif not _is_met(text):
            build.channel.say(
                f"{label} asks for {text} to build; it gets the installed torch {torch_build.probe().version}"
            )
    _put_on_path(build, wanted.values(), must_last=must_last)
    if missing := [text for text in wanted if not _is_met(text)]:
        build.channel.say(f"{label}: fetching {', '.join(missing)} for the build only")
    if not (missing or (wanted and build.request.has_constraints)):  # only pip can apply constraints
        return
    folder, before = fetching.folder_with(build.channel, list(wanted), only_missing=True), list(sys.path)
    folder = lasting_copy(build, folder) if must_last else folder
    site.addsitedir(folder)
    added = [entry for entry in sys.path if entry not in before]
    sys.path[:] = [*added, *before]
    importlib.invalidate_caches()
    settings.extend("PYTHONPATH", added, first=True)
    settings.extend("PATH", [os.path.join(folder, "bin")], first=True)


def _may_require_more(system: Mapping[str, Any]) -> bool:
    """Return whether the backend may add build requirements. Asking the backend itself would import torch again."""
    scripts = "".join(
        path.read_text(errors="replace") for path in map(Path, ("setup.py", "setup.cfg")) if path.exists()
    )
    is_setuptools = system["build-backend"].startswith("setuptools.build_meta") and "backend-path" not in system
    return not is_setuptools or "setup_requires" in scripts or not _is_met(_MAKES_WHEELS_ITSELF)


def _run_hook(cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
    variables = settings.environment() | dict(extra_environ or {})
    if children.run(cmd, variables, cwd=Path(cwd or "."), timeout=float("inf")).problem:
        raise ChildProcessError


def _asked_of_backend(system: Mapping[str, Any], kind: str, config_settings: object) -> list[str]:
    from pyproject_hooks import BackendUnavailable, BuildBackendHookCaller

    caller = BuildBackendHookCaller(os.getcwd(), system["build-backend"], system.get("backend-path"), _run_hook)
    try:
        return list(getattr(caller, f"get_requires_for_build_{kind}")(config_settings))
    except (ChildProcessError, BackendUnavailable):  # pip's own hook will now fail too, and pip shows why
        return []


def provide_all(build: PackageBuild, hook: str, config_settings: object) -> None:
    """Provide what pip would install into an isolated build. pip has already validated pyproject.toml."""
    system = _DEFAULT_BUILD_SYSTEM | project.declared_in(build.root).get("build-system", {})
    must_last = hook.endswith("editable") and str(system["build-backend"]).startswith(MAY_REBUILD_ON_IMPORT)
    _provide(build, system["requires"], must_last=must_last)
    if (kind := hook.partition("build_")[2]) and _may_require_more(system):
        more = build.channel.remembered([os.getcwd(), kind], lambda: _asked_of_backend(system, kind, config_settings))
        _provide(build, more, must_last=must_last)
    _forget_our_imports()


def provide_tool(build: PackageBuild, requirement: str, *, must_last: bool) -> None:
    """Provide one more requirement, which the project has not declared."""
    _provide(build, [requirement], must_last=must_last)
    _forget_our_imports()


def _forget_our_imports() -> None:
    for name in list(sys.modules):  # the project may have its own `build` or `packaging`
        if name.partition(".")[0] in _OUR_IMPORTS:
            del sys.modules[name]
