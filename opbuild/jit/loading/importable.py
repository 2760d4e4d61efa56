"""Lets `import name` find a loaded op's module, as some callers expect, without shadowing any other module."""

from __future__ import annotations

import glob
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any

_offered: dict[str, ModuleType] = {}


class _LastFinder:
    """A finder and loader for the ops' modules. It stands last in `sys.meta_path`, so any other module wins."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if name in _offered else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = _offered[placeholder.__name__]


_finder = _LastFinder()


def _shadows_no_other_module(name: str, module: ModuleType) -> bool:
    """Return whether `import name` would find only a link to this op, or a folder with no Python files in it."""
    spec = importlib.machinery.PathFinder.find_spec(name)
    if not spec:
        return False
    if spec.origin:
        return os.path.realpath(spec.origin) == os.path.realpath(module.__file__ or "")
    patterns = (f"{glob.escape(folder)}/**/*.py" for folder in spec.submodule_search_locations or ())
    return not any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns)


def offer(name: str, module: ModuleType) -> None:
    earlier, _offered[name] = _offered.get(name), module
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)
    is_ours = sys.modules[name] is earlier if name in sys.modules else _shadows_no_other_module(name, module)
    if is_ours:
        sys.modules[name] = module
