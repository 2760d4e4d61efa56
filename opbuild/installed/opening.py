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
import signal
import site
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from opbuild.diagnostics import diagnose
from opbuild.system import children, elf

_MISSING_LIBRARY = re.compile(r"^(\S+): cannot open shared object file")
_MISSING_SYMBOL = re.compile(r"undefined symbol: ([^\s,]+)")
_LONGEST_IMPORT = 30  # seconds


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


def import_torch() -> None:
    importlib.import_module("torch")


def complaints(neighbours_of: Mapping[Path, Sequence[Path]]) -> dict[Path, str]:
    """Return why each library does not open, or nothing for it. Its neighbours may be opened before it."""
    warnings.simplefilter("ignore", DeprecationWarning)  # of forks beside a thread
    found = {}
    for library, neighbours in neighbours_of.items():
        complaint, status = children.in_a_fork(functools.partial(_complaint_about, library, list(neighbours)))
        found[library] = f"the process that opened it {diagnose.ending(status)}" if status else complaint
    return found


def _try_import(folder: Path) -> str:
    site.addsitedir(str(folder.parent))  # its .pth files may be newer than this process
    sys.path.insert(0, str(folder.parent))
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # unlike a kill, this lets it release its locks
    signal.alarm(_LONGEST_IMPORT)
    try:
        importlib.import_module(folder.name)
    except KeyboardInterrupt:
        return f"did not end within {_LONGEST_IMPORT} s"
    except (Exception, SystemExit) as error:
        return f"fails with {type(error).__name__}: {error}"
    return ""


def why_not_importable(folder: Path) -> str:
    """Return what happens to an import of the Python package in this folder, or nothing if all goes well."""
    reason, status = children.in_a_fork(functools.partial(_try_import, folder))
    return diagnose.ending(status) if status else reason
