"""Finds the store that a user's package ships: the folder `prebuilt` in its top-level package."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import ModuleType

from opbuild.cache.store.layout import HOME

_STORE = "prebuilt"


def _folders_of(package: object) -> list[Path]:
    """Return a package's folders. A namespace package has several, and a plain module none."""
    if not issubclass(type(package), ModuleType):
        return []
    paths = object.__getattribute__(package, "__dict__").get("__path__")  # any other look would run a lazy module
    return [Path(os.path.abspath(path)) for path in paths or () if isinstance(path, str)]


def store_for(op: str, source: Path, module_name: str = "") -> Path | None:
    """Return the store of the module's package, or of the package that holds the source, or else of any package that
    ships the op.

    Only imported packages count, as their code is trusted already. A folder above the source may be anybody's.
    """
    top_level = [module for name, module in sys.modules.copy().items() if "." not in name]
    folders = [folder for module in top_level for folder in _folders_of(module)]
    holders = [folder for folder in folders if str(source).startswith(f"{folder}/")]
    for folder in (*_folders_of(sys.modules.get(module_name.partition(".")[0])), *holders, *folders):
        if os.path.isdir(f"{folder}/{_STORE}/{HOME}/ops/{op}"):
            return folder / _STORE
    return None
