"""Lets the worker import torch's real cpp_extension without the rest of torch, and without setuptools.

Importing those takes longer than compiling a small op, and far longer from a cold network file system. `load` needs
almost nothing of them: the few answers below, none of which affects the result. If it asks for anything else, a fresh
worker imports the whole, since torch cannot be imported twice in one process.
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
    """Make `torch` and `torch.utils` empty packages over torch's real files."""
    if "torch" in sys.modules:
        return  # a site's start-up code has paid for it already
    folder = str(torch_build.probe().folder)
    init = os.path.join(folder, "__init__.py")
    utils = _module("torch.utils", __path__=[os.path.join(folder, "utils")])
    absent = SimpleNamespace(_is_compiled=lambda: False, get_arch_list=list)
    _module("torch", __path__=[folder], __file__=init, utils=utils, cuda=absent, xpu=absent, _is_a_stub=True)
    _module("torch._utils_internal", get_file_path=lambda *parts: os.path.join(os.path.dirname(folder), *parts))
    # torch's own lock imports torch._C, and no other process knows the build folder.
    _module("torch.utils._filelock", FileLock=contextlib.nullcontext)
    importlib.import_module("torch.version")
    if "setuptools" not in sys.modules:  # only BuildExtension uses it, and derives from these
        _module("setuptools", Command=object)
        _module("setuptools.command.build_ext", build_ext=object)


def is_installed() -> bool:
    return hasattr(sys.modules.get("torch"), "_is_a_stub")
