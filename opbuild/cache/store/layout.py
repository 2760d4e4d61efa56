"""Defines the folder layout of a store, and reads its entries. Nothing here writes or locks."""

from __future__ import annotations

import contextlib
import enum
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import digest, elf
from opbuild.base.system.stamps import status_of
from opbuild.cache.store import manifest
from opbuild.cache.store.manifest import Manifest, Unreadable

HOME = f"opbuild-v{manifest.FORMAT}"
SHORT = 16  # hex digits of a digest in a folder's name
HEX_NAME = re.compile(f"[0-9a-f]{{{SHORT}}}")
MOST_TRIED = 100  # the most versions of an entry or object that a search tries, if it can build a new version instead


def children(folder: Path) -> list[Path]:
    """Return a folder's children, or [] if the folder cannot be read: another process may be pruning it."""
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def newest_first(bucket: Path, dated_by: str = "", most: int | None = None) -> list[Path]:
    """Return at most `most` of a bucket's folders, newest first.

    A folder is dated by its file `dated_by`, and comes last without that file. By default its own mtime is used.
    """

    def time_of(name: str) -> float:
        status = status_of(f"{bucket}/{name}/{dated_by}")
        return status.st_mtime if status else 0

    try:
        names = sorted(filter(HEX_NAME.fullmatch, os.listdir(bucket)))
    except OSError:
        return []
    return [bucket / name for name in sorted(names, key=time_of, reverse=True)[:most]]


class Origin(enum.Enum):
    """The kind of place that an entry comes from. Users see the values."""

    WHEEL = "wheel"  # the store inside a package
    PREBUILT = "prebuilt"  # a store in OPBUILD_PATH, or a store that `opbuild prebuild --output` is filling
    CACHE = "cache"
    BUILT = "built"  # this process has just built the entry

    @property
    def is_shipped(self) -> bool:
        """Return whether the store is made for other machines. A build puts no locks, logs or objects there."""
        return self in (Origin.WHEEL, Origin.PREBUILT)


class Store(NamedTuple):
    """A folder of entries: a store inside a package, a store in OPBUILD_PATH, or a cache."""

    root: Path
    origin: Origin

    @property
    def home(self) -> Path:
        return self.root / HOME

    @property
    def headers(self) -> Path:
        """Return the folder of the precompiled headers, and of the notes about lighter headers."""
        return self.home / "headers"

    @property
    def size_note(self) -> Path:
        """Return the file that records the cache's size at its last measurement."""
        return self.home / "size.json"

    def bucket(self, op: str, cpu_target: str, source_digest: str) -> Path:
        """Return the bucket: the folder of all entries with this source digest. A load finds it without a scan."""
        return self.root.joinpath(HOME, "ops", op, cpu_target, source_digest[:SHORT])

    def folders(self, op: str | None = None) -> Iterator[Path]:
        """Yield the folder of every entry, or of every entry of `op`, including damaged entries."""
        for op_folder in [self.home / "ops" / op] if op else children(self.home / "ops"):
            for target in children(op_folder):
                for bucket in children(target):
                    if HEX_NAME.fullmatch(bucket.name):
                        yield from (entry for entry in children(bucket) if HEX_NAME.fullmatch(entry.name))

    def other_formats(self) -> list[Path]:
        return [p for p in children(self.root) if re.fullmatch(r"opbuild-v[0-9]+", p.name) and p.name != HOME]


class Entry(NamedTuple):
    """One built library with its manifest."""

    folder: Path
    origin: Origin
    manifest: Manifest

    @property
    def library(self) -> Path:
        return self.folder / f"{self.manifest.op}.so"

    def verify(self) -> None:
        """Raise Unreadable unless the library is the file that the manifest describes."""
        try:
            if self.library.stat().st_size != self.manifest.library_size:
                damage = "its library has the wrong size"
            elif digest.for_file(self.library) != self.manifest.library_sha256:
                damage = "its library does not match its checksum"
            else:
                return
        except OSError as error:
            raise Unreadable(f"its library cannot be read: {error.strerror}") from None
        # Tools such as auditwheel strip a wheel's libraries and rename their dependencies, but leave the code alone.
        with contextlib.suppress(OSError):
            if self.origin is Origin.WHEEL and elf.code_digest(self.library) == self.manifest.code_sha256:
                return
        raise Unreadable(damage)


def read_entry(folder: Path, origin: Origin) -> Entry:
    return Entry(folder, origin, manifest.read(folder))
