"""The second release's check of `files_read`, which looks each name up in one flat list of folders.

Where several folders hold headers of one name, it can miss a change.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opbuild.base import settings
from opbuild.base.system import digest
from opbuild.cache.deps.folders import HEADER, LIBRARY
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.deps.scanner import is_shared_library
from opbuild.cache.store.released import flags

_DIGEST_LENGTH, _MARK_LENGTH = 32, 12


class Copy(NamedTuple):
    """One file of the name that a build looked for."""

    digest: str
    folder: str  # the marks of the op's own search folder that held it; empty if the folder came from the environment


class Dependency(NamedTuple):
    """One name that a build looked for, and what it found."""

    kind: str  # HEADER or LIBRARY, which have separate search folders
    name: str  # relative to a search folder; absolute if it lay in none
    # In the order of the search, up to the one that was read. Empty if the op's own folders had no such file.
    copies: tuple[Copy, ...] = ()

    @classmethod
    def from_json(cls, value: Any) -> Dependency:
        kind, name, copies = value
        return cls(kind, name, tuple(Copy(*each) for each in copies))


class Found(NamedTuple):
    """A file that a search finds today."""

    path: str
    digest: str


def _digest_of(path: str) -> str:
    if not is_shared_library(path):
        return digest.for_file(path)
    # Of a shared library, the op holds only the name and the major version.
    full_name = os.path.basename(os.path.realpath(path))
    return digest.for_value(re.sub(r"(\.so\.[0-9]+)[.0-9]*$", r"\1", full_name))


class SearchFolders:
    """Where a build of these inputs looks for files today. It remembers each file that it has read."""

    def __init__(self, inputs: BuildInputs) -> None:
        self._beside_sources = [str(source.parent) for source in inputs.sources]
        in_flags = flags.header_folders((*inputs.cxx_flags, *inputs.nvcc_flags), inputs.include_paths)
        # By kind: the op's own folders, and those followed by the ones that depend on the machine or the environment.
        self.own = {HEADER: [*self._beside_sources, *in_flags], LIBRARY: flags.library_folders(inputs.link_flags)}
        site_headers = [*inputs.site_include_dirs, *settings.search_folders("CPATH", "CPLUS_INCLUDE_PATH")]
        site_libraries = [*inputs.site_library_dirs, *settings.search_folders("LIBRARY_PATH")]
        self.all = {
            HEADER: [*self.own[HEADER], *site_headers, "/usr/local/include"],
            LIBRARY: [*self.own[LIBRARY], *site_libraries, "/usr/local/lib"],
        }
        self._digests: dict[str, str | None] = {}

    def digest_of(self, path: str) -> str | None:
        """None if there is no such file, or it cannot be read."""
        if path not in self._digests:
            try:
                self._digests[path] = _digest_of(path)[:_DIGEST_LENGTH] if os.path.isfile(path) else None
            except OSError:
                self._digests[path] = None
        return self._digests[path]

    def search(self, folders: Iterable[str], name: str) -> Iterator[Found]:
        """Each file of this name, in the order of the folders."""
        paths = [name] if os.path.isabs(name) else [f"{folder}/{name}" for folder in folders]
        for path in dict.fromkeys(paths):
            if file_digest := self.digest_of(path):
                yield Found(path, file_digest)

    def marks_of(self, folder: str) -> list[str]:
        """Digests by which one of the op's own folders is known again.

        That of its relative path survives a move of the project, and that of its absolute path a move of the sources
        alone. A source's own folder needs only the first, which keeps the builds of two checkouts equal.
        """
        relative = os.path.relpath(folder, self._beside_sources[0])
        paths = [relative] if folder in self._beside_sources else [folder, relative]
        return [digest.for_value(path)[:_MARK_LENGTH] for path in paths]

    def _has_no_folder_here(self, dependency: Dependency, copy: Copy) -> bool:
        """Whether this machine lacks the very folder that held the file. One that the op no longer names is an edit."""
        if os.path.isabs(dependency.name):
            return not os.path.isdir(os.path.dirname(dependency.name))
        if not copy.folder:
            return True
        missing = [folder for folder in self.own[dependency.kind] if not os.path.isdir(folder)]
        return any(mark in copy.folder for folder in missing for mark in self.marks_of(folder))

    def why_changed(self, dependency: Dependency, *, may_be_absent: bool) -> str:
        """Empty if a build would find the same today, as far as this machine can tell.

        A file that is needed only to build may be missing here. That is no change if its folder is missing too, or
        came from the environment. With `may_be_absent`, it is no change in any case.
        """
        kind, name, copies = dependency
        if not copies:
            appeared = next(self.search(self.own[kind], name), None)
            return f"{appeared.path} is new" if appeared else ""
        today = self.search(self.all[kind], name)
        unmatched: Found | None = None  # the file that now stands where the latest copy did
        for copy in copies:
            unmatched = unmatched or next(today, None)
            if unmatched and unmatched.digest == copy.digest:
                unmatched = None
            elif not (may_be_absent or self._has_no_folder_here(dependency, copy)):
                return f"{unmatched.path} has changed" if unmatched else f"{name} is no longer found where it was"
        return f"{unmatched.path} has changed" if unmatched else ""
