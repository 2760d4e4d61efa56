"""Finds the libraries of the editable installs of meson-python and scikit-build-core, which lie in a build folder.

Each function maps a library to the path that a wheel would give it.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbuild.packages.check.scanning import LIBRARY

LOADER = re.compile(r"(?:_\w+_editable(?:_loader)?|_editable_skbc_\w+)\.py")
_PLAN = "meson-info/intro-install_plan.json"


def _planned_by_meson(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, KeyError):
        targets = json.loads((folder / _PLAN).read_bytes())["targets"]
        places = {path: re.sub(r"^\{\w+\}/", "", each["destination"]) for path, each in targets.items()}
        return {path: place for path, place in places.items() if LIBRARY.search(path)}
    return {}


def _installed_by_cmake(prefix: Path) -> dict[str, str]:
    return {str(path): str(path.relative_to(prefix)) for path in prefix.rglob("*.so*") if LIBRARY.search(path.name)}


def libraries_in(build_folders: Iterable[Path]) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in build_folders:
        found |= _planned_by_meson(folder) or _installed_by_cmake(folder / "install/platlib")
    return found


def libraries_named_by(loader: Path) -> dict[str, str]:
    """Read the call at the end of a loader, which names its folders. Running the loader could start a build."""
    found: dict[str, str] = {}
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for call in (node for node in ast.walk(ast.parse(loader.read_bytes())) if isinstance(node, ast.Call)):
            texts = (each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str))
            folders, name = [Path(text) for text in texts if os.path.isabs(text)], getattr(call.func, "id", "")
            if name == "MesonpyMetaFinder":
                found |= libraries_in(folders)
            elif name == "install" and len(folders) > 1:  # the build folder, and the prefix that CMake installs to
                found |= _installed_by_cmake(folders[-1])
    return found
