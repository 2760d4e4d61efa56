"""Opens an op's library in this process."""

from __future__ import annotations

import ctypes
import importlib.util
from pathlib import Path
from typing import Any


class MisnamedModule(ImportError):
    """The library defines a Python module, but under another name than the op's."""


def link(name: str, path: Path, *, links_torch: bool) -> ctypes.CDLL:
    """Open the library and resolve every symbol, without running a module's initialiser."""
    if links_torch:
        import torch  # noqa: F401

    library = ctypes.CDLL(str(path))
    if links_torch and not hasattr(library, f"PyInit_{name}") and b"PyInit_" in path.read_bytes():
        raise MisnamedModule(f"the library does not define module export function PyInit_{name}")
    return library


def open_library(name: str, path: Path, *, links_torch: bool) -> Any:
    """A plain C library; or a pybind11 module; or else the namespace torch.ops.<name> that TORCH_LIBRARY fills."""
    library = link(name, path, links_torch=links_torch)
    if not links_torch:
        return library
    if not hasattr(library, f"PyInit_{name}"):
        import torch

        return getattr(torch.ops, name)
    spec = importlib.util.spec_from_file_location(name, path)
    if not spec or not spec.loader:
        raise ImportError(f"Python has no loader for {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
