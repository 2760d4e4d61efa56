"""Reads folders and files, and caches the results. Both recording a build and checking a record use it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable

from opbuild.base.system import digest
from opbuild.base.system.stamps import status_of

Identity = tuple[int, int | str]  # device and inode; equal for two paths of one file
Names = dict[str, list[str]]  # relative paths, grouped by their first component as `Scanner.grouped` does
PRECOMPILED = (".gch", ".pch")

_DIGEST_LENGTH = 32


def is_shared_library(path: str) -> bool:
    return ".so" in path and bool(re.search(r"\.so(?:\.[0-9]+)*$", path))


def listing_of(folder: str) -> frozenset[str] | None:
    """Return a folder's names in lower case, as a file system may ignore case. Return None if it cannot be listed."""
    try:
        return frozenset([".", "..", *map(str.lower, os.listdir(folder))])
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    except OSError:
        return None


def library_name_digest(path: str) -> str:
    """Return a digest of a shared library's name and major version. Linking copies none of its code into an op."""
    full_name = os.path.basename(os.path.realpath(path))
    return digest.for_value(re.sub(r"(\.so\.[0-9]+)[.0-9]*$", r"\1", full_name))


def _digest_of(path: str) -> str:
    if os.path.isdir(path):  # x.h.gch may be a folder, from which gcc takes any precompiled header that fits
        return digest.for_value([digest.for_file(f"{path}/{name}") for name in sorted(os.listdir(path))])
    if is_shared_library(path):
        with open(path, "rb") as file:
            if file.read(4) == b"\x7fELF":  # otherwise the file is a linker script
                return library_name_digest(path)
    return digest.for_file(path)


class Scanner:
    """A cached view of the file system. It returns what it first saw, even if a file changes later."""

    def __init__(self) -> None:
        self.statuses: dict[str, os.stat_result | None] = {}
        self.listings: dict[str, frozenset[str] | None] = {}
        self.first_parts: set[str] = set()  # the first component of every name that has been looked for
        self.digests: dict[str, str | None] = {}

    def status(self, path: str) -> os.stat_result | None:
        if path not in self.statuses:
            self.statuses[path] = status_of(path)
        return self.statuses[path]

    def identity(self, path: str) -> Identity | None:
        status = self.status(path)
        return (status.st_dev, status.st_ino or os.path.realpath(path)) if status else None

    def listing(self, folder: str) -> frozenset[str] | None:
        if folder not in self.listings:
            self.listings[folder] = listing_of(folder)
        return self.listings[folder]

    def is_file(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and (not stat.S_ISDIR(status.st_mode) or path.endswith(PRECOMPILED))

    def grouped(self, names: Iterable[str]) -> Names:
        """Group the names by their first path component, so that one listing of a folder rules out most names."""
        groups: Names = {}
        for name in names:
            groups.setdefault(name.partition("/")[0].lower(), []).append(name)
        self.first_parts.update(groups)
        return groups

    def held_by(self, folder: str, names: Names) -> list[str]:
        """Return the names that exist as files in the folder."""
        listing = self.listing(folder)
        if listing is None:
            first_parts = list(names)
        else:
            first_parts = [part for part in min(listing, names, key=len) if part in listing and part in names]
        return sorted(name for part in first_parts for name in names[part] if self.is_file(f"{folder}/{name}"))

    def digest(self, path: str) -> str | None:
        """Return the file's digest, or None if it cannot be read."""
        if path not in self.digests:
            try:
                self.digests[path] = _digest_of(path)[:_DIGEST_LENGTH] if self.is_file(path) else None
            except OSError:
                self.digests[path] = None
        return self.digests[path]
