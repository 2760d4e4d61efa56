"""`opbuild run` puts this first on PYTHONPATH. It hooks DeepSpeed in any process that imports it.

Every Python that the command starts runs this file, so it imports little and keeps to the syntax of Python 3.6.
"""

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


HERE = os.path.dirname(os.path.abspath(__file__))
# With --cpp-extension, this follows HERE on PYTHONPATH. Launchers forward that variable where they would drop another.
CPP_EXTENSION_MARK = os.path.join(HERE, "cpp-extension")


class _Finder:
    """An import finder that lets the usual ones find some modules, and acts around their import."""

    def __init__(self, modules: "Any") -> None:
        self.modules, self.searching = modules, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in self.modules or self.searching:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                if module.__name__ != name:
                    execute(module)
                elif name == "deepspeed":
                    with _of_opbuild("compat.deepspeed_import").without_needing_a_toolkit():
                        execute(module)
                    _of_opbuild("deepspeed")
                else:
                    execute(module)
                    _of_opbuild("cpp_extension").install()

            spec.loader.exec_module = exec_module
        return spec


def _of_opbuild(module: str) -> "Any":
    try:
        importlib.import_module("opbuild")
    except ImportError:
        # Not an ImportError, which many libraries would take for "DeepSpeed is not installed".
        sys.exit("opbuild: `opbuild run` started " + sys.executable + ", in which opbuild is not installed")
    return importlib.import_module("opbuild." + module)


def _run_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) not in (HERE, CPP_EXTENSION_MARK)]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    also = ["torch.utils.cpp_extension"] if CPP_EXTENSION_MARK in sys.path else []
    sys.meta_path.insert(0, _Finder(["deepspeed", *also]))
    _run_the_shadowed_sitecustomize()
