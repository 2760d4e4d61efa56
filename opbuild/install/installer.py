"""Knows the two installers, pip and uv, as far as their command lines differ."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.errors import OpBuildError
from opbuild.system import children, programs


class Installer(NamedTuple):
    """pip, or uv in an environment that has no pip."""

    python: str
    uv: str = ""

    def command(self, words: Sequence[str]) -> list[str]:
        """Return the command line for pip's words, which start with `install` or `wheel`."""
        if not self.uv:
            return [self.python, "-m", "pip", *words]
        if words[0] == "wheel":  # uv has no such command, but can run a pip for this Python
            return [self.uv, "tool", "run", "--quiet", "pip", "--python", self.python, *words]
        return [self.uv, "pip", *words, "--python", self.python]


def find() -> Installer:
    python = children.python_program()
    # Before Python 3.12, setuptools has a finder that drops its distutils once it is asked for pip.
    if importlib.machinery.PathFinder.find_spec("pip"):
        return Installer(python)
    if uv := programs.locate(os.path.join(sys.prefix, "bin", "uv")) or programs.locate("uv"):
        return Installer(python, uv)
    raise OpBuildError("cannot install packages", "pip or uv", f"neither in {sys.prefix}", "python -m ensurepip")


def torch_constraint(folder: Path, *, any_variant: bool) -> list[str]:
    """Return the arguments that keep the installed torch. Another would break all that was built for this one."""
    path = folder / "installed-torch.txt"
    versions = [each.version for each in importlib.metadata.distributions(name="torch")]
    version = "".join(versions[:1])
    path.write_text(version and f"torch=={version.partition('+')[0] if any_variant else version}\n")
    return ["--constraint", str(path)]
