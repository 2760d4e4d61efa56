"""Opens an op's library in this process."""

from __future__ import annotations

import collections
import ctypes
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from opbuild.ops.definition import OpDefinition, Result
from opbuild.problems import Kind, Problem

_LINK_MAP = 2  # dlinfo's RTLD_DI_LINKMAP

_versions: collections.Counter[str] = collections.Counter()  # how many modules of each name have been opened


class NothingToLoad(ImportError):
    """The library does not define what was asked for."""


class Wanted(NamedTuple):
    """The part of a definition that says how to open its library."""

    name: str
    links_torch: bool
    result: Result

    @classmethod
    def of(cls, definition: OpDefinition) -> Wanted:
        return cls(definition.name, definition.links_torch, definition.result)


def _if_open(path: Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path), os.RTLD_NOLOAD)
    except OSError:
        return None


def link(path: Path, wanted: Wanted) -> ctypes.CDLL:
    """Open the library and resolve every symbol, without running a module's initialiser."""
    if not wanted.links_torch:
        return ctypes.CDLL(str(path))
    import torch  # noqa: F401

    from opbuild.ops import registration

    name, contents = wanted.name, path.read_bytes()
    has_module, registers = f"PyInit_{name}\0".encode() in contents, registration.registers_operators(contents)
    lacks_module = not has_module and wanted.result is not Result.LIBRARY
    # Before it is opened, since its operators could not be registered again once the sources are mended.
    if lacks_module and (b"PyInit_" in contents or (registers and wanted.result is Result.MODULE)):
        raise NothingToLoad(f"the library does not define module export function PyInit_{name}")
    if not (library := _if_open(path)):
        if registers:
            registration.refuse_a_second_time(name, path, contents)
        library = ctypes.CDLL(str(path))
        registration.note_opened(name, contents)
    if lacks_module and not registers:
        raise NothingToLoad("the library defines no Python module and registers no operator")
    return library


def _import(name: str, path: Path) -> ModuleType:
    import importlib.util

    # pybind11 remembers a module by its full name, so each later version gets a prefix. Python looks only at the rest.
    version = _versions[name]
    _versions[name] += 1
    spec = importlib.util.spec_from_file_location(f"version{version}.{name}" if version else name, path)
    if not spec or not spec.loader:
        raise ImportError(f"Python has no loader for {path}")
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        if "already registered" not in str(error):
            raise
        problem = Problem(Kind.REGISTERED, str(error), name)
        raise problem.error(f"this version of {name} cannot be loaded into this process") from None
    if version:
        sys.modules.pop(spec.name, None)
        module.__name__ = f"{name}_v{version}"  # as torch names it
    return module


def open_library(path: Path, wanted: Wanted) -> Any:
    library = link(path, wanted)
    if wanted.result is Result.LIBRARY:
        return library
    if hasattr(library, f"PyInit_{wanted.name}"):
        return _import(wanted.name, path)
    import torch

    return getattr(torch.ops, wanted.name)


def note_move(handle: Any, old: Path, new: Path) -> None:
    """A new library is opened before it is published. Tell Python and debuggers where it has gone."""
    if isinstance(handle, ModuleType) and vars(handle).get("__spec__"):
        handle.__file__ = str(new)
    libc, entry = ctypes.CDLL(None), ctypes.c_void_p()
    library = _if_open(old)
    # gdb reads the name from the loader's list, where it follows the address in each entry.
    if library and libc.dlinfo(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(entry)) == 0 and entry.value:
        libc.strdup.restype = ctypes.c_void_p
        ctypes.c_void_p.from_address(entry.value + ctypes.sizeof(entry)).value = libc.strdup(os.fsencode(new))
