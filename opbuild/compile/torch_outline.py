"""Lets the worker import torch's real cpp_extension without the rest of torch.

Importing torch takes longer than compiling one of our kernels, and far longer from a cold network file system. For a
plain C library, cpp_extension needs almost nothing of it: the few answers below, none of which affects the result.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace


def install() -> None:
    """From here on, `torch` and `torch.utils` are empty packages over torch's real files."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        raise ImportError("torch is not installed")
    folder = os.path.dirname(spec.origin)
    torch, utils, internal = map(ModuleType, ("torch", "torch.utils", "torch._utils_internal"))
    sys.modules.update({module.__name__: module for module in (torch, utils, internal)})
    utils.__path__ = [os.path.join(folder, "utils")]
    vars(internal).update(get_file_path=lambda *parts: os.path.join(os.path.dirname(folder), *parts))
    absent = SimpleNamespace(_is_compiled=lambda: False)
    no_pybind = dict.fromkeys(f"_PYBIND11_{fact}" for fact in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"))
    vars(torch).update(
        __path__=[folder],
        __file__=spec.origin,
        utils=utils,
        cuda=absent,
        xpu=absent,
        _C=SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True, **no_pybind),
    )
    importlib.import_module("torch.version")


def remove() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch"]:
        del sys.modules[name]
