"""A loaded op, as `opbuild.load` returns it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opbuild.store.layout import Entry
from opbuild.store.manifest import Manifest


@dataclass(frozen=True)
class OpInfo:
    """Which library an op runs on."""

    target: str  # "x86-64-v4", or for a CUDA op "sm_80,sm_90+PTX"
    origin: str  # "wheel", "prebuilt", "cache" or "built"
    path: Path


@dataclass(frozen=True)
class Op:
    """An open library. `info` says what it was built for, where it came from and where it lies."""

    info: OpInfo
    _handle: Any = field(repr=False)  # None if it was only built
    _manifest: Manifest = field(repr=False, compare=False)
    # For our kernels: each device on which the library has given the known values, with its session there.
    _sessions: dict[int, int | None] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class Wishes:
    """What the caller of a load wants to see of a build, if there is one."""

    verbose: bool = False
    compile_commands: Path | None = None  # where to write that file


def of_entry(entry: Entry, handle: Any = None, *, built: bool = False) -> Op:
    return Op(OpInfo(entry.manifest.target, "built" if built else entry.origin, entry.library), handle, entry.manifest)
