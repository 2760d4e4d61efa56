"""Asks the system's loader whether libraries open beside torch. It runs in a child process.

Each library is opened in a fork of its own, as it may crash, or register the operators of another once more.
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
from opbuild.base.system import children, elf

_MISSING_LIBRARY = re.compile(r"^(\S+): cannot open shared object file")
_MISSING_SYMBOL = re.compile(r"undefined symbol: ([^\s,]+)")


def _suppliers(complaint: str, neighbours: Sequence[Path]) -> list[Path]:
    """Return the libraries that the package's Python code could open first, to supply what the loader misses."""
    if library := _MISSING_LIBRARY.search(complaint):
        return [path for path in neighbours if path.name == library[1]]
    symbol = _MISSING_SYMBOL.search(complaint)
    return [path for path in neighbours if symbol and f"{symbol[1]}\0" in elf.dynamic_names(path)]


def _complaint_about(library: Path, untried: list[Path], mode: int = os.RTLD_LOCAL) -> str:
    """Open the library, after any of the `untried` ones that it needs. Return the loader's complaint, or nothing."""
    with contextlib.suppress(ValueError):
        untried.remove(library)
    while True:
        try:
            ctypes.CDLL(str(library), mode)
            return ""
        except OSError as error:
            complaint = str(error)
        suppliers = (path for path in _suppliers(complaint, untried) if path in untried)
        if all(_complaint_about(supplier, untried, os.RTLD_GLOBAL) for supplier in suppliers):
            return complaint


def complaints(libraries: Sequence[Path], neighbours: Sequence[Path]) -> dict[Path, str]:
    """Return why each library does not open, or nothing for it. The neighbours may be opened before it."""
    importlib.import_module("torch")
    warnings.simplefilter("ignore", DeprecationWarning)  # of forks beside a thread
    found = {}
    for library in libraries:
        complaint, status = children.in_a_fork(functools.partial(_complaint_about, library, list(neighbours)))
        found[library] = f"the process that opened it {diagnose.ending(status)}" if status else complaint
    return found
