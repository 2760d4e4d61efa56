"""Describes a loaded op, both as users see it and as opbuild keeps it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbuild.cache.store.layout import Entry, Origin


@dataclass(frozen=True)
class OpInfo:
    """The target, the origin and the path of an op's library."""

    target: str  # "x86-64-v4", or for a CUDA op "sm_80,sm_90+PTX"
    origin: str  # "wheel", "prebuilt", "cache" or "built"
    path: Path


@dataclass(frozen=True)
class Op:
    """An open library, as `opbuild.load` returns it. `info` gives its target, origin and path."""

    info: OpInfo


class LoadedOp:
    """An entry that this process has found or built, and the handle (module, ctypes library or namespace) to it."""

    def __init__(self, entry: Entry, handle: Any = None, *, built: bool = False) -> None:
        self.manifest = entry.manifest
        self.handle = handle  # None if the entry was built but not opened
        self.origin = Origin.BUILT if built else entry.origin
        self.info = OpInfo(entry.manifest.target, self.origin.value, entry.library)
        self.public = Op(self.info)
