"""Lets the worker import torch's real cpp_extension without importing all of torch, or setuptools.

Those imports take longer than compiling a small op, and far longer from a cold network file system. `load` needs only
the few stubs below, and no stub affects the built library. If `load` needs anything else, a fresh worker imports all of
torch, since torch cannot be imported twice in one process.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from types import ModuleType, SimpleNamespace

from opbuild.toolchain import torch_build


def _module(name: str, **contents: object) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents)
    return sys.modules.setdefault(name, module)


def install() -> None:
    """Register stubs for `torch` and `torch.utils`. Their submodules are still imported from torch's real files."""
    if "torch" in sys.modules:
        return  # start-up code such as sitecustomize has already imported torch
    folder = str(torch_build.probe().folder)
    init = os.path.join(folder, "__init__.py")
    utils = _module("torch.utils", __path__=[os.path.join(folder, "utils")])
    absent = SimpleNamespace(_is_compiled=lambda: False, get_arch_list=list)
    _module("torch", __path__=[folder], __file__=init, utils=utils, cuda=absent, xpu=absent, _is_a_stub=True)
    _module("torch._utils_internal", get_file_path=lambda *parts: os.path.join(os.path.dirname(folder), *parts))
    # torch's own lock imports torch._C. No lock is needed, as the build folder is private.
    _module("torch.utils._filelock", FileLock=contextlib.nullcontext)
    importlib.import_module("torch.version")
    if "setuptools" not in sys.modules:  # cpp_extension needs setuptools only for BuildExtension's base classes
        _module("setuptools", Command=object)
        _module("setuptools.command.build_ext", build_ext=object)


def is_installed() -> bool:
    return hasattr(sys.modules.get("torch"), "_is_a_stub")
