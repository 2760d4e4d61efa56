"""Runs an action on a module as soon as it has been imported, before its importer sees it."""

from __future__ import annotations

import importlib.machinery
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder for the front of `sys.meta_path`."""

    def __init__(self, names: Collection[str], action: Callable[[ModuleType], None]) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self._names else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = exec_module
        return spec
