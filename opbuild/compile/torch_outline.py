"""Lets the worker import torch's real cpp_extension without the rest of torch.

Importing torch takes longer than compiling one of our kernels, and far longer from a cold network file system.
cpp_extension needs almost nothing of it: the few answers below, none of which affects the result. If it asks for
anything else, the worker imports all of torch.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace


def install() -> None:
    """From here on, `torch` and `torch.utils` are empty packages over torch's real files."""
    if "torch" in sys.modules:
        return  # a site's start-up code has paid for it already
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        raise ImportError("torch is not installed")
    folder = os.path.dirname(spec.origin)
    torch, utils, internal = map(ModuleType, ("torch", "torch.utils", "torch._utils_internal"))
    sys.modules.update({module.__name__: module for module in (torch, utils, internal)})
    utils.__path__ = [os.path.join(folder, "utils")]
    vars(internal).update(get_file_path=lambda *parts: os.path.join(os.path.dirname(folder), *parts))
    absent = SimpleNamespace(_is_compiled=lambda: False)
    vars(torch).update(
        __path__=[folder],
        __file__=spec.origin,
        utils=utils,
        cuda=absent,
        xpu=absent,
        _is_opbuilds_outline=True,
    )
    importlib.import_module("torch.version")


def is_installed() -> bool:
    return hasattr(sys.modules.get("torch"), "_is_opbuilds_outline")


def answer_for_plain_c() -> None:
    """An older cpp_extension asks how torch was compiled, which matters only to code that uses torch's headers."""
    if is_installed():
        no_pybind = dict.fromkeys(f"_PYBIND11_{fact}" for fact in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"))
        vars(sys.modules["torch"])["_C"] = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True, **no_pybind)


def remove() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch"] if is_installed() else []:
        del sys.modules[name]
