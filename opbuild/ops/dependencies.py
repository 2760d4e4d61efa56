"""The files that a build read, recorded so that a load can check them by content, with no compiler.

A file is recorded by the name under which it was found in a search folder, and never by its path. A load looks that
name up in today's search folders, as the compiler or the linker would. So moving the sources changes nothing, while
an edit, another folder with a different file, and a new file that would be found first are all noticed.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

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
_DIGEST_LENGTH = 32


class Dependency(NamedTuple):
    """One name that a build looked for, and what it found."""

    kind: str  # HEADER or LIBRARY, which have separate search folders
    name: str  # relative to a search folder; absolute if it lay in none
    # The digest of each file of this name, in the order of the search, up to the one that was read. Empty if the
    # op's own folders had no such file.
    contents: tuple[str, ...] = ()
    place: int = -1  # which of the op's own search folders held it, if one did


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
        self._resolved = functools.cache(os.path.realpath)

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            try:
                self._digests[path] = digest.of_file(path)[:_DIGEST_LENGTH] if os.path.isfile(path) else None
            except OSError:
                self._digests[path] = None
        return self._digests[path]

    def _found(self, folders: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
        """The path and the digest of each file of this name, in the order of the search."""
        paths = [name] if os.path.isabs(name) else dict.fromkeys(f"{folder}/{name}" for folder in folders)
        return ((path, found) for path in paths if (found := self._digest(path)))

    def why_changed(self, dependency: Dependency, *, may_be_absent: bool) -> str:
        """Empty if a build would find the same today, as far as this machine can tell.

        A file that is needed only to build may be missing here. That is no change if its folder is missing too, or
        came from the environment. With `may_be_absent`, it is no change in any case.
        """
        kind, name, contents, place = dependency
        if not contents:
            appeared = next(self._found(self._own[kind], name), None)
            return f"{appeared[0]} is new" if appeared else ""
        today = self._found(self._all[kind], name)
        for position, recorded in enumerate(contents):
            path, found = next(today, (None, None))
            if path is None and position == 0:
                own = self._own[kind]
                folder = own[place] if 0 <= place < len(own) else os.path.dirname(name) if os.path.isabs(name) else ""
                return "" if may_be_absent or not os.path.isdir(folder) else f"{os.path.join(folder, name)} is gone"
            if found != recorded:
                return f"{path} has changed" if path else f"a copy of {name} is gone"
        return ""

    def first_change(self, dependencies: Iterable[Dependency], *, may_be_absent: bool) -> str:
        changes = (self.why_changed(each, may_be_absent=may_be_absent) for each in dependencies)
        return next(filter(None, changes), "")

    def all_present(self, dependencies: Iterable[Dependency]) -> bool:
        return all(next(self._found(self._all[kind], name), None) for kind, name, found, _ in dependencies if found)

    def record(self, kind: str, paths: Iterable[str]) -> tuple[Dependency, ...]:
        """`paths` are the files that a tool says it read. Those of the system are left out."""
        recorded: dict[str, Dependency] = {}
        looked_for: dict[str, bool] = {}  # each name, and whether only its existence was asked about
        for path in dict.fromkeys(paths):
            if _OF_THE_SYSTEM.search(os.path.normpath(path)) and not self._is_in_own_folder(kind, path):
                continue
            dependency = self._as_found(kind, path)
            earlier = recorded.get(dependency.name, dependency)
            recorded[dependency.name] = max(earlier, dependency, key=lambda each: len(each.contents))
            for name, is_test in _alternatives(dependency, path):
                looked_for[name] = looked_for.get(name, False) or is_test
        for name, is_test in looked_for.items():
            existing = next(self._found(self._own[kind], name), None)
            if not existing:
                recorded.setdefault(name, Dependency(kind, name))
            elif is_test:
                tested = self._as_found(kind, existing[0])
                recorded.setdefault(tested.name, tested)
        return tuple(sorted(recorded.values()))

    def _is_in_own_folder(self, kind: str, path: str) -> bool:
        return any(path.startswith(f"{folder}/") and not flags.is_system_folder(folder) for folder in self._own[kind])

    def _as_found(self, kind: str, path: str) -> Dependency:
        """The file under the name that it has in the nearest search folder above it."""
        if not (read := self._digest(path)):
            raise FileNotFoundError(2, "the build read this file, and now it cannot be read", path)
        folders = self._all[kind]
        # Compilers give a system header's path with its symlinks resolved.
        spellings = [(above, place) for place, each in enumerate(folders) for above in (each, self._resolved(each))]
        names = [(path[len(above) + 1 :], place) for above, place in spellings if path.startswith(f"{above}/")]
        name, place = min(names, key=lambda pair: len(pair[0]), default=(path, -1))
        up_to_it = [found for _, found in self._found(folders[: place + 1], name)]
        return Dependency(kind, name, tuple(up_to_it or [read]), place if place < len(self._own[kind]) else -1)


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
