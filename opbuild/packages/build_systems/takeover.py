"""Gives CMake and Meson the installed torch, the chosen toolkit and the object cache."""

from __future__ import annotations

import contextlib

from opbuild.packages.build import PackageBuild
from opbuild.packages.build_systems import detection


def around(build: PackageBuild, hook: str) -> contextlib.AbstractContextManager[None]:
    """Serve any CMake or Meson that the backend's `hook` starts within the block.

    A metadata hook counts too: for a backend that has none, such as meson-python, pip builds the wheel in its place.
    """
    if not (project := detection.inspect(build.root)):
        return contextlib.nullcontext()
    from opbuild.packages.build_systems import serving  # imported late, as most builds do not need it

    return serving.around(build, hook, project)
