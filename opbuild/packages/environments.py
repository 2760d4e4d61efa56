"""Looks into a Python environment other than this process's, and lets a temporary build venv see its packages."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.errors import OpBuildError
from opbuild.packages import project

if TYPE_CHECKING:
    from opbuild.packages.build import PackageBuild

_PRINTS_ITS_FOLDERS = "import json, site, sys; print(); print(json.dumps([site.getsitepackages(), sys.path]))"
# A shell runs the second line, and Python takes the same text for a string.
_RUNS_THE_PYTHON_BESIDE_IT = b"""#!/bin/sh\n'''exec' "$(dirname -- "$0")/python" "$0" "$@"\n' '''\n"""
_SET_ASIDE = "set-aside-by-opbuild"


def folders_of(python: Path) -> list[str]:
    """Return the folders in which this Python finds installed packages, in its order."""
    variables = {name: value for name, value in settings.environment().items() if name != "PYTHONPATH"}
    answer = children.run([str(python), "-c", _PRINTS_ITS_FOLDERS], variables, cwd=Path("/"))
    if answer.problem:  # a broken environment, which the installer makes anew or reports
        return []
    own, search_path = json.loads(answer.output.splitlines()[-1])
    return [entry for entry in search_path if entry in own or (entry and any(Path(entry).glob("*.dist-info")))]


class Installed(NamedTuple):
    """Identifies an installed torch by its metadata."""

    version: str  # unlike `torch.__version__`, it may lack a suffix such as +cu126
    url: str  # empty if it came from an index

    def __str__(self) -> str:
        return self.version

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]

    def pin(self, *, is_elsewhere: bool) -> str:
        """Return the constraint that keeps this torch. For another folder it lacks a suffix, as most indexes do."""
        return f"torch=={self.release}" if is_elsewhere else f"torch==={self.version}"

    def would_be_replaced(self, found: str | Sequence[str]) -> OpBuildError:
        fix = "to change torch, name the one that you want in this command; to keep it, give --no-deps"
        return OpBuildError("the installed torch is never replaced unasked", f"torch {self}", found, fix)

    @classmethod
    def torch_in(cls, folders: Sequence[str]) -> Installed | None:
        for each in importlib.metadata.distributions(name="torch", path=list(folders)):
            return cls(each.version, json.loads(each.read_text("direct_url.json") or "{}").get("url", ""))
        return None


def has_a_torch_of_its_own() -> bool:
    """Return whether the installer has put a torch into this build venv, as a build requirement."""
    return any(Path(sysconfig.get_path("platlib"), name).exists() for name in ("torch", _SET_ASIDE))


def attach(build: PackageBuild, folders: Sequence[str]) -> None:
    """Show these packages to this Python and its children, after the build venv's own but in place of its torch.

    Call this only in a venv that the installer has made for this one build.
    """
    packages = Path(sysconfig.get_path("platlib"))
    for torch in list(importlib.metadata.distributions(name="torch", path=[str(packages)])):
        if torch.version != str(ours := Installed.torch_in(folders)):
            build.channel.say(f"{build.label} has fetched torch {torch.version} to build; it gets torch {ours} instead")
        (packages / _SET_ASIDE).mkdir(exist_ok=True)
        names = {"nvidia", *(file.parts[0] for file in torch.files or ())} - {".."}
        for name in filter(lambda name: (packages / name).exists(), names):
            (packages / name).rename(packages / _SET_ASIDE / f"{name}-{os.urandom(4).hex()}")
    startup_file = packages / "~opbuild.pth"  # its name makes it the last
    startup_file.write_text(f"import site; list(map(site.addsitedir, {list(folders)!a}))\n")
    build.stack.callback(startup_file.unlink)
    before = list(sys.path)
    for folder in folders:
        site.addsitedir(folder)
    build.attached += [entry for entry in sys.path if entry not in before]
    importlib.invalidate_caches()
    sys.path_importer_cache.clear()


def copy_this_venv(copy: Path) -> Path:
    """Copy the build venv, with the packages that are attached to it, and return the copy's Python."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(sys.prefix, copy, symlinks=True, ignore=shutil.ignore_patterns(_SET_ASIDE, f"{project.FETCHED}*"))
    for program in (copy / "bin").iterdir():
        if (
            not program.is_symlink()
            and (text := program.read_bytes()).startswith(b"#!")
            and os.fsencode(sys.prefix) in text
        ):
            program.write_bytes(_RUNS_THE_PYTHON_BESIDE_IT + text)
    return copy / "bin/python"
