"""Hooks DeepSpeed in any process that imports it. `opbuild run` puts this folder first on PYTHONPATH.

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


def _around_deepspeed(module: "Any", execute: "Any") -> None:
    with _import_ours("frontends.deepspeed_import").without_needing_a_toolkit():
        execute(module)
    _import_ours("deepspeed")


def _after_cpp_extension(module: "Any", execute: "Any") -> None:
    execute(module)
    _import_ours("cpp_extension").install()


def _import_ours(module: str) -> "Any":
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
    actions = {"deepspeed": _around_deepspeed}
    if CPP_EXTENSION_MARK in sys.path:
        actions["torch.utils.cpp_extension"] = _after_cpp_extension
    sys.meta_path.insert(0, importlib.import_module("opbuild_import_hook").ImportHook(actions))
    _run_the_shadowed_sitecustomize()
