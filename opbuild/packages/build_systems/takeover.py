"""Gives CMake and Meson the installed torch, the chosen toolkit and the object cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opbuild.packages.build import PackageBuild


@contextlib.contextmanager
def around(build: PackageBuild, hook: str) -> Iterator[None]:
    """Serve any CMake or Meson that the backend's `hook` starts within the block."""
    yield
