"""Opens an entry's library in this process."""

from __future__ import annotations

import collections
import ctypes
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import elf
from opbuild.cache.store.layout import Entry
from opbuild.jit.spec import OpSpec, Result
from opbuild.toolchain.cuda.libraries import open_library

_versions: collections.Counter[str] = collections.Counter()  # how many modules of each name have been opened


class NothingToLoad(ImportError):
    """The library does not define what was asked for."""


class OnlyOperators(NothingToLoad):
    """A module was asked for, and the library only registers operators."""


def _facts(entry: Entry) -> elf.LibraryFacts:
    return entry.manifest.library_facts or elf.facts_of(entry.library)  # an earlier release did not keep them


def link(entry: Entry, spec: OpSpec, facts: elf.LibraryFacts | None = None) -> ctypes.CDLL:
    """Open the library and resolve every symbol, without running a module's initialiser."""
    name, facts = entry.manifest.op, facts or _facts(entry)
    lacks_module = name not in facts.modules and spec.result is not Result.LIBRARY
    # Before it is opened, since its operators could not be registered again once the sources are mended.
    if lacks_module and facts.registers and not facts.modules and spec.result is Result.MODULE:
        raise OnlyOperators("the library registers operators, and defines no Python module")
    if lacks_module and facts.modules:
        raise NothingToLoad(f"the library does not define module export function PyInit_{name}")
    if spec.uses_torch and not facts.stands_alone:
        import torch  # noqa: F401

    if facts.registers:
        from opbuild.jit.loading import registration

        return registration.open_unless_it_clashes(entry, facts)
    library = open_library(entry.library)
    if lacks_module:
        if spec.result is Result.MODULE:
            raise NothingToLoad("the library defines no Python module")
        if not facts.has_c_functions:
            raise NothingToLoad("the library defines no Python module and registers no operator, and has no C function")
    return library


def _import(name: str, path: Path) -> ModuleType:
    import importlib.util

    # pybind11 remembers a module by its full name, so each later version gets a prefix. Python looks only at the rest.
    version = _versions[name]
    _versions[name] += 1
    spec = importlib.util.spec_from_file_location(f"version{version}.{name}" if version else name, path)
    if not spec or not spec.loader:
        raise ImportError(f"Python has no loader for {path}")
    known = sys.modules.get(spec.name)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        if "already registered" not in str(error):
            raise
        problem = Problem(Kind.REGISTERED, str(error), name)
        raise problem.error(f"this version of {name} cannot be loaded into this process") from None
    finally:
        sys.modules.pop(spec.name, None)  # Python puts an old-style module there, in the place of any other
        if known:
            sys.modules[spec.name] = known
    if version:
        module.__name__ = f"{name}_v{version}"  # as torch names it
    return module


def open_entry(entry: Entry, spec: OpSpec) -> Any:
    """Return the ctypes library, the module or the namespace of operators, as `spec.result` asks."""
    name, facts = entry.manifest.op, _facts(entry)
    library = link(entry, spec, facts)
    if spec.result is Result.LIBRARY:
        return library
    if name in facts.modules:
        return _import(name, entry.library)
    if not facts.registers:
        return library
    import torch

    return getattr(torch.ops, name)


def note_move(handle: Any, library: Path) -> None:
    """Tell a module where its library lies, as a new one is opened before it is published."""
    if isinstance(handle, ModuleType) and (spec := vars(handle).get("__spec__")):
        handle.__file__ = spec.origin = spec.loader.path = str(library)
