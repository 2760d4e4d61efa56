"""The files that a build read, recorded so that a load can check them by content, with no compiler.

A file is recorded by the name under which it was found in a search folder, and never by its path. A load looks that
name up in today's search folders, as the compiler or the linker would. So moving the sources changes nothing, while
an edit, another folder with a different file, and a new file that would be found first are all noticed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opbuild import settings
from opbuild.ops import digest, flags
from opbuild.ops.definition import BuildInputs

HEADER, LIBRARY = "header", "library"

# The compiler's and the system's own files. They differ from node to node, and no op is stale on their account.
_OF_THE_SYSTEM = re.compile(
    r"^/usr/include/|^/(?:usr/)?lib(?:32|64)?/(?:[\w-]+-linux-\w+/)?[^/]+$|^/usr/[\w-]+-linux-\w+/"
    r"|/lib(?:64)?/(?:gcc|gcc-cross|clang)/|/include/c\+\+/|/sysroot/|/libstdc\+\+[^/]*$"
)
_MENTION = re.compile(rb'(#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*["<]([^">\n]+)[">]')
_SHARED_LIBRARY = re.compile(r"\.so(?:\.[0-9]+)*$")
_DIGEST_LENGTH, _MARK_LENGTH = 32, 12


class Copy(NamedTuple):
    """One file of the name that a build looked for."""

    digest: str
    # Which of the op's own search folders held it, as digests of that folder's absolute and relative path. Empty if the
    # folder came from the environment.
    folder: str


class Dependency(NamedTuple):
    """One name that a build looked for, and what it found."""

    kind: str  # HEADER or LIBRARY, which have separate search folders
    name: str  # relative to a search folder; absolute if it lay in none
    # In the order of the search, up to the one that was read. Empty if the op's own folders had no such file.
    copies: tuple[Copy, ...] = ()

    @classmethod
    def from_json(cls, value: Any) -> Dependency:
        """Raises ValueError or TypeError for anything but what json.dumps makes of one."""
        kind, name, listed = value
        copies = tuple(Copy(*each) for each in listed)
        texts = (name, *(text for copy in copies for text in copy))
        if kind not in (HEADER, LIBRARY) or not all(isinstance(text, str) for text in texts):
            raise ValueError(value)
        return cls(kind, name, copies)


class SearchFolders:
    """Where a build of these inputs looks for files today. It remembers each file that it has read."""

    def __init__(self, inputs: BuildInputs) -> None:
        beside_sources = [str(source.parent) for source in inputs.sources]
        in_flags = flags.header_folders((*inputs.cxx_flags, *inputs.nvcc_flags), inputs.include_dirs)
        # The op's own folders, and then those that depend on the machine or the environment.
        self._own = {HEADER: [*beside_sources, *in_flags], LIBRARY: flags.library_folders(inputs.link_flags)}
        from_variables = settings.search_folders("CPATH", "CPLUS_INCLUDE_PATH")
        self._all = {
            HEADER: [*self._own[HEADER], *inputs.site_include_dirs, *from_variables, "/usr/local/include"],
            LIBRARY: [
                *self._own[LIBRARY],
                *inputs.site_library_dirs,
                *settings.search_folders("LIBRARY_PATH"),
                "/usr/local/lib",
            ],
        }
        self._digests: dict[str, str | None] = {}
        self._start = beside_sources[0]

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            try:
                self._digests[path] = _digest_of(path)[:_DIGEST_LENGTH] if os.path.isfile(path) else None
            except OSError:
                self._digests[path] = None
        return self._digests[path]

    def _found(self, folders: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
        """The path and the digest of each file of this name, in the order of the search."""
        paths = [name] if os.path.isabs(name) else dict.fromkeys(f"{folder}/{name}" for folder in folders)
        return ((path, found) for path in paths if (found := self._digest(path)))

    def _marks(self, folder: str) -> list[str]:
        """One survives a move of the sources alone, and the other a move of both."""
        return [digest.of_value(path)[:_MARK_LENGTH] for path in (folder, os.path.relpath(folder, self._start))]

    def _has_no_folder_here(self, dependency: Dependency, copy: Copy) -> bool:
        """Whether this machine lacks the very folder that held the file. One that the op no longer names is an edit."""
        if os.path.isabs(dependency.name):
            return not os.path.isdir(os.path.dirname(dependency.name))
        missing = [folder for folder in self._own[dependency.kind] if not os.path.isdir(folder)]
        return not copy.folder or any(mark in copy.folder for folder in missing for mark in self._marks(folder))

    def why_changed(self, dependency: Dependency, *, may_be_absent: bool) -> str:
        """Empty if a build would find the same today, as far as this machine can tell.

        A file that is needed only to build may be missing here. That is no change if its folder is missing too, or
        came from the environment. With `may_be_absent`, it is no change in any case.
        """
        kind, name, copies = dependency
        if not copies:
            appeared = next(self._found(self._own[kind], name), None)
            return f"{appeared[0]} is new" if appeared else ""
        today = list(self._found(self._all[kind], name))
        unmatched = None  # the file that now stands where the latest copy did
        for copy in copies:
            if today and today[0][1] == copy.digest:
                del today[0]
                unmatched = None
                continue
            unmatched = today[0][0] if today else None
            if not (may_be_absent or self._has_no_folder_here(dependency, copy)):
                return f"{unmatched} has changed" if unmatched else f"{name} is no longer found where it was"
        return f"{unmatched} has changed" if unmatched else ""

    def first_change(self, dependencies: Iterable[Dependency], *, may_be_absent: bool) -> str:
        changes = (self.why_changed(each, may_be_absent=may_be_absent) for each in dependencies)
        return next(filter(None, changes), "")

    def all_present(self, dependencies: Iterable[Dependency]) -> bool:
        return all(len(list(self._found(self._all[kind], name))) >= len(copies) for kind, name, copies in dependencies)

    def record(self, kind: str, paths: Iterable[str]) -> tuple[Dependency, ...]:
        """`paths` are the files that a tool says it read. Those of the system are left out."""
        read = [path for path in dict.fromkeys(paths) if self._counts(kind, path)]
        recorded = [self._under(kind, self._shortest_name(kind, path), path) for path in read]
        looked_for: dict[str, bool] = {}  # each name, and whether any file only asks if it exists
        for dependency, path in zip(recorded, read, strict=True):
            for name, is_test in _alternatives(dependency, path):
                looked_for[name] = looked_for.get(name, False) or is_test
        was_read = set(map(os.path.normpath, read))
        for name, is_test in looked_for.items():
            existing = [path for path, _ in self._found(self._own[kind], name)]
            used = [path for path in existing if os.path.normpath(path) in was_read]
            if not existing:
                recorded.append(Dependency(kind, name))
            elif used or is_test:  # a file can be hidden under each name by which it is reached
                recorded.append(self._under(kind, name, (used or existing[:1])[-1]))
        fullest = {each.name: each for each in sorted(recorded, key=lambda each: len(each.copies))}
        return tuple(sorted(fullest.values()))

    def _counts(self, kind: str, path: str) -> bool:
        own = [folder for folder in self._own[kind] if not flags.is_system_folder(folder)]
        is_own = any(path.startswith(f"{folder}/") for folder in own)
        return is_own or not (_SHARED_LIBRARY.search(path) or _OF_THE_SYSTEM.search(os.path.normpath(path)))

    def _shortest_name(self, kind: str, path: str) -> str:
        names = [path[len(folder) + 1 :] for folder in self._all[kind] if path.startswith(f"{folder}/")]
        return min(names, key=len, default=path)

    def _under(self, kind: str, name: str, path: str) -> Dependency:
        """The file at `path`, and those that a search for `name` meets before it."""
        if not self._digest(path):
            raise FileNotFoundError(2, "the build read this file, and now it cannot be read", path)
        copies = []
        for place, found in self._found(self._all[kind], name):
            folder = place.removesuffix(f"/{name}")
            copies.append(Copy(found, " ".join(self._marks(folder)) if folder in self._own[kind] else ""))
            if place == path:
                break
        return Dependency(kind, name, tuple(copies))


def _digest_of(path: str) -> str:
    """Of a shared library, the op holds only the name and the major version."""
    if not _SHARED_LIBRARY.search(path):
        return digest.of_file(path)
    return digest.of_value(re.sub(r"(\.so\.[0-9]+)[.0-9]*$", r"\1", os.path.basename(os.path.realpath(path))))


def _alternatives(dependency: Dependency, path: str) -> Iterator[tuple[str, bool]]:
    """Names that would change the build if files of those names appeared, and whether each is only tested for."""
    if dependency.kind == LIBRARY:
        if dependency.name.endswith(".a"):
            yield f"{dependency.name.removesuffix('.a')}.so", False  # the linker would prefer that
        return
    with open(path, "rb") as file:
        mentions = _MENTION.findall(file.read())
    for directive, mentioned in mentions:
        name = os.fsdecode(mentioned)
        for spelling in {name, os.path.join(os.path.dirname(dependency.name), name)}:
            yield spelling, directive.startswith(b"__has")
