"""Gives CMake and Meson the installed torch, the chosen toolkit and the object cache."""

from __future__ import annotations

import contextlib
from importlib.util import find_spec

from opbuild.packages.build import PackageBuild
from opbuild.packages.build_systems import detection


def around(build: PackageBuild, hook: str) -> contextlib.AbstractContextManager[None]:
    """Serve any CMake or Meson that the backend's `hook` starts within the block.

    A metadata hook counts too: for a backend that has none, such as meson-python, pip builds the wheel in its place.
    """
    if "get_requires" in hook or not (project := detection.inspect(build.root)) or not find_spec("torch"):
        return contextlib.nullcontext()
    from opbuild.packages.build_systems import serving  # imported late, as most builds do not need it

    return serving.around(build, hook, project)
