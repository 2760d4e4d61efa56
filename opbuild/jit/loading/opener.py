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
from opbuild.jit.spec import LoadResult, OpSpec
from opbuild.toolchain.cuda.libraries import open_library

_times_imported: collections.Counter[str] = collections.Counter()  # by module name


class NothingToLoad(ImportError):
    """A library that does not define the module, the operators or the functions that the caller asked for."""


class OnlyOperators(NothingToLoad):
    """A library that only registers operators, though the caller asked for a Python module."""


def _facts(entry: Entry) -> elf.LibraryFacts:
    return entry.manifest.library_facts or elf.facts_of(entry.library)  # earlier releases stored no facts


def link(entry: Entry, spec: OpSpec, facts: elf.LibraryFacts | None = None) -> ctypes.CDLL:
    """Open the library and resolve every symbol, without running a module's initialiser."""
    name, facts = entry.manifest.op, facts or _facts(entry)
    lacks_module = name not in facts.modules and spec.result is not LoadResult.LIBRARY
    # Raise before opening the library. Once its operators are registered, a corrected build could not register them.
    if lacks_module and facts.registers and not facts.modules and spec.result is LoadResult.MODULE:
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
        if spec.result is LoadResult.MODULE:
            raise NothingToLoad("the library defines no Python module")
        if not facts.has_c_functions:
            raise NothingToLoad("the library defines no Python module and registers no operator, and has no C function")
    return library


def _import(name: str, path: Path) -> ModuleType:
    import importlib.util

    # pybind11 caches modules by full name, so each later version gets a prefix. Python finds PyInit_ by the last part.
    version = _times_imported[name]
    _times_imported[name] += 1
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
        sys.modules.pop(spec.name, None)  # importing a single-phase extension module overwrites this key
        if known:
            sys.modules[spec.name] = known
    if version:
        module.__name__ = f"{name}_v{version}"  # the name that torch's `load` gives to a later version
    return module


def open_entry(entry: Entry, spec: OpSpec) -> Any:
    """Return the ctypes library, the module or the namespace of operators, as `spec.result` asks."""
    name, facts = entry.manifest.op, _facts(entry)
    library = link(entry, spec, facts)
    if spec.result is LoadResult.LIBRARY:
        return library
    if name in facts.modules:
        return _import(name, entry.library)
    if not facts.registers:
        return library
    import torch

    return getattr(torch.ops, name)


def note_move(handle: Any, library: Path) -> None:
    """Update a module's path to the published library. A new library is opened before it is moved into the store."""
    if isinstance(handle, ModuleType) and (spec := vars(handle).get("__spec__")):
        handle.__file__ = spec.origin = spec.loader.path = str(library)
