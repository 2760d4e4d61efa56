"""Describes a loaded op: what users see of it, and what opbuild keeps."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbuild.cache.store.layout import Entry, Origin


@dataclass(frozen=True)
class OpInfo:
    """Which library an op runs on."""

    target: str  # "x86-64-v4", or for a CUDA op "sm_80,sm_90+PTX"
    origin: str  # "wheel", "prebuilt", "cache" or "built"
    path: Path


@dataclass(frozen=True)
class Op:
    """An open library, as `opbuild.load` returns it. `info` says what it was built for and where it lies."""

    info: OpInfo


class LoadedOp:
    """An entry that this process has found or built, with the ctypes library or the module that opening it gave."""

    def __init__(self, entry: Entry, handle: Any = None, *, built: bool = False) -> None:
        self.manifest = entry.manifest
        self.handle = handle  # None if it was only built
        self.origin = Origin.BUILT if built else entry.origin
        self.info = OpInfo(entry.manifest.target, self.origin.value, entry.library)
        self.public = Op(self.info)
