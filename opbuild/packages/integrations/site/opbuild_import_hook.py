"""Runs an action around the import of a module, before its importer sees it.

sitecustomize imports this by its bare name, in any Python. So it imports little and keeps to the syntax of Python 3.6.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any


class ImportHook:
    """A finder for the front of `sys.meta_path`. Each action gets its module and a function that executes it."""

    def __init__(self, actions: "Mapping[str, Callable[[Any, Callable[[Any], None]], None]]") -> None:
        self._actions, self._is_searching = actions, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in self._actions or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True  # so that the nested search skips this finder
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                if module.__name__ == name:
                    self._actions[name](module, execute)
                else:  # the same loader may also serve other modules
                    execute(module)

            spec.loader.exec_module = exec_module
        return spec
