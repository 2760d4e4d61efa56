"""Tells from a project's files whether CMake or Meson builds it against torch. Every build runs this module."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from opbuild.packages import project

_BUILD_FILES = ("CMakeLists.txt", "meson.build")


class Project(NamedTuple):
    """What the build files say about a project that uses torch."""

    finds_torch_by_cmake: bool  # torch's CMake files need a toolkit, even for a project with no CUDA source
    mentions_cuda: bool


def _text_of(*paths: Path) -> str:
    return "\n".join(path.read_text(errors="replace") for path in paths if path.is_file()).lower()


def inspect(root: Path) -> Project | None:
    """Return None for any other project, such as one whose CMakeLists.txt serves only its C++ users."""
    scripts = _text_of(root / "pyproject.toml", root / "setup.py")
    if not re.search(r"cmake|meson|skbuild|scikit.build", scripts):
        return None
    files = [path for path in project.files_in_checkout(root) if path.name in _BUILD_FILES or path.suffix == ".cmake"]
    lists = re.sub("#.*", "", _text_of(*files))
    if not (files and "torch" in scripts + lists):
        return None
    return Project(bool(re.search(r"(?:find_package|dependency)\s*\(\s*'?torch", lists)), "cuda" in lists)
