"""Tests whether the dynamic loader can open libraries once torch is imported. This code runs in a child process.

Each library is opened in its own fork, because it may crash, or register the same operators as another library.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.base.system import children, elf, garbage

_MISSING_LIBRARY = re.compile(r"^(\S+): cannot open shared object file")
_MISSING_SYMBOL = re.compile(r"undefined symbol: ([^\s,]+)")


def _suppliers(complaint: str, neighbours: Sequence[Path]) -> list[Path]:
    """Return the neighbours that would supply the library or symbol that the loader's error says is missing."""
    if library := _MISSING_LIBRARY.search(complaint):
        return [path for path in neighbours if path.name == library[1]]
    symbol = _MISSING_SYMBOL.search(complaint)
    return [path for path in neighbours if symbol and f"{symbol[1]}\0" in elf.dynamic_names(path)]


def _complaint_about(library: Path, untried: list[Path], mode: int = os.RTLD_LOCAL) -> str:
    """Open the library, preloading any `untried` libraries that it needs. Return the loader's error, or ""."""
    with contextlib.suppress(ValueError):
        untried.remove(library)
    while True:
        try:
            ctypes.CDLL(str(library), mode)
            return ""
        except (OSError, RuntimeError) as error:  # a wheel's guard raises RuntimeError
            complaint = str(error)
        suppliers = (path for path in _suppliers(complaint, untried) if path in untried)
        if all(_complaint_about(supplier, untried, os.RTLD_GLOBAL) for supplier in suppliers):
            return complaint


def complaints(libraries: Sequence[Path], neighbours: Sequence[Path]) -> dict[Path, str]:
    """Return the loader's error for each library, or "" if it opens. The `neighbours` may be preloaded to help."""
    garbage.collect_rarely()
    importlib.import_module("torch")
    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns about a fork in a process with threads
    found = {}
    for library in libraries:
        complaint, status = children.in_a_fork(functools.partial(_complaint_about, library, list(neighbours)))
        found[library] = f"the process that opened it {diagnose.ending(status)}" if status else complaint
    return found
