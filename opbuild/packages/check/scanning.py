"""Tells quickly which wheels and installed packages may have ops. Every install runs it, so it imports little."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from opbuild.packages.project import canonical_name, files_in_checkout
from opbuild.toolchain import torch_libraries

STAMP = "opbuild.json"  # in the dist-info of a wheel that we have built
TORCH = ("torch", "pytorch")
LIBRARY = re.compile(r"\.so(?:\.[0-9]+)*$")
USES_TORCH = torch_libraries.SIGN_OF_USE
_REQUIRES_TORCH = re.compile(rb"(?im)^Requires-Dist: *torch\b(?![-_.]|.*extra)")
_SIGNS = (b"torch", b"c10", b"N2at", b"K2at")  # a quick filter: each match of USES_TORCH contains one of these
_IN_THE_TABLE_OF_NAMES = b"\0__gmon_start__\0"  # the C library's start files put this name into every library
_BLOCK, _OVERLAP = 1 << 16, 64


def name_in(file_name: str) -> str:
    """Return the package's name, given the file name of its wheel, dist-info or egg-info."""
    return canonical_name(re.split(r"-[0-9]|\.egg-info$", file_name)[0])


def _uses_torch(library: IO[bytes]) -> bool:
    """Return whether a library refers to torch. Reading stops at the two zero bytes that end its symbol names."""
    window, is_in_table = b"", False
    while block := library.read(_BLOCK):
        window = window[-_OVERLAP:] + block
        if any(sign in window for sign in _SIGNS) and re.search(USES_TORCH.encode(), window):
            return True
        start = window.find(_IN_THE_TABLE_OF_NAMES)
        is_in_table |= start >= 0
        if is_in_table and b"\0\0" in window[max(start, 0) :]:
            break
    return False


def _own_libraries(names: Sequence[str]) -> list[str]:
    """Return the libraries among a package's files, except the third-party libraries that auditwheel bundled."""
    return [name for name in names if ".so" in name and LIBRARY.search(name) and ".libs/" not in name]


def may_have_ops(wheel: Path) -> bool:
    if name_in(wheel.name) in TORCH:
        return False
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        if any(name.endswith(f".dist-info/{STAMP}") for name in names):
            return True
        if not (libraries := _own_libraries(names)):
            return False
        if any(_REQUIRES_TORCH.search(archive.read(name)) for name in names if name.endswith(".dist-info/METADATA")):
            return True
        largest_first = sorted(libraries, key=lambda name: -archive.getinfo(name).file_size)
        with ThreadPoolExecutor() as pool:  # most of the time goes on decompressing
            return any(pool.map(_uses_torch, map(archive.open, largest_first)))


def _any_uses_torch(libraries: Iterable[Path]) -> bool:
    for path in filter(os.path.isfile, libraries):
        with open(path, "rb") as library:
            if _uses_torch(library):
                return True
    return False


def checkout_has_ops(folder: Path) -> bool:
    return _any_uses_torch(path for path in files_in_checkout(folder) if LIBRARY.search(path.name))


def _has_ops(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        names = [line.partition(",")[0] for line in os.fsdecode((folder / "RECORD").read_bytes()).splitlines()]
        is_ours_or_editable = any("_editable" in name.partition("/")[0] or name.endswith(STAMP) for name in names)
        return is_ours_or_editable or _any_uses_torch(folder.parent / name for name in _own_libraries(names))
    return True  # unreadable, so leave it to the full check


def installed_with_ops(names: Collection[str]) -> set[str]:
    """Return the installed packages, among the given ones, that may have ops."""
    folders = (Path(entry) for entry in sys.path if names and os.path.isdir(entry))
    eggs = {name_in(os.path.basename(entry)) for entry in sys.path if entry.endswith(".egg")}.intersection(names)
    found = ((name_in(path.name), path) for folder in folders for path in folder.glob("*.*-info"))
    return eggs | {name for name, path in found if name in names and name not in TORCH and _has_ops(path)}


def not_only_adding(wheels: Mapping[str, Path]) -> set[str]:
    """Return the packages that replace an installed package, or share a top-level name with a file or another wheel."""
    present = {name for entry in sys.path if os.path.isdir(entry) for name in os.listdir(entry)}
    installed, tops = {name_in(name) for name in present if name.endswith("-info")}, {}
    for name, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            tops[name] = {path.partition("/")[0] for path in archive.namelist()}
    counts = collections.Counter([*present, *(top for each in tops.values() for top in each)])
    return {name for name in wheels if name in installed or any(counts[top] > 1 for top in tops[name])}
