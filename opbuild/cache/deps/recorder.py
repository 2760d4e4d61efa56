"""Makes the record of a header or library search, from the files that a tool read and the names in those files."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opbuild.cache.deps import freshness, include_names
from opbuild.cache.deps.folders import HEADER, Folder, is_of_the_system
from opbuild.cache.deps.freshness import FolderContents, FolderSnapshot, Record
from opbuild.cache.deps.include_names import IncludeNames
from opbuild.cache.deps.scanner import PRECOMPILED, Identity, Scanner, is_shared_library


@dataclass
class Dependencies:
    """The facts that the tools and the sources' text gave about one search."""

    listed: set[str] = field(default_factory=set)  # the files that the tools read
    folders: list[str] = field(default_factory=list)  # the folders that the tools search
    from_flags: IncludeNames = field(default_factory=IncludeNames)
    from_macros: IncludeNames = field(default_factory=IncludeNames)  # may come from any of the op's own files
    in_others: set[str] = field(default_factory=set)  # the names that system and torch headers include
    tested: set[str] = field(default_factory=set)  # the names that the op's files test with __has_include
    holds_paths: bool = False  # the op's files use __FILE__ or similar, so the output may hold their paths
    shortcuts: set[str] = field(default_factory=set)  # the shortcuts taken, such as a precompiled header
    holds_the_time: bool = False  # the op's files use __DATE__ or similar. Such an object is never stored.

    def update(self, other: Dependencies) -> None:
        self.listed |= other.listed
        self.folders += [folder for folder in other.folders if folder not in self.folders]
        self.from_flags.update(other.from_flags)
        self.from_macros.update(other.from_macros)
        self.in_others |= other.in_others
        self.tested |= other.tested
        self.holds_paths |= other.holds_paths
        self.shortcuts |= other.shortcuts

    def to_json(self) -> list[object]:
        sets = map(sorted, (self.listed, self.in_others, self.tested, self.shortcuts))
        return [*sets, self.folders, self.from_flags.to_json(), self.from_macros.to_json(), self.holds_paths]

    @classmethod
    def from_json(cls, value: Any) -> Dependencies:
        listed, in_others, tested, shortcuts, folders, *names, holds_paths = value
        from_flags, from_macros = map(IncludeNames.from_json, names)
        return cls(
            set(listed), folders, from_flags, from_macros, set(in_others), set(tested), holds_paths, set(shortcuts)
        )


class Owners(NamedTuple):
    """The folders, besides the system's, whose files do not count as the op's own."""

    versioned: tuple[str, ...] = ()  # torch's and opbuild's folders. Their files are hashed by builds, not by loads.
    # CUDA's folders, and Python's, where pip puts packages' headers. Their files are stamped like system files.
    stamped: tuple[str, ...] = ()


def is_under(folders: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a folder lies inside any of `folders`, as written or by real path."""
    starts = tuple(f"{path}/" for folder in folders for path in (folder, os.path.realpath(folder)))

    @functools.cache
    def lies_within(folder: str) -> bool:
        return any(f"{path}/".startswith(starts) for path in (os.path.normpath(folder), os.path.realpath(folder)))

    return lies_within


@functools.lru_cache(maxsize=4096)
def _names_in_header(path: str, file_digest: object) -> IncludeNames:
    """Return the names that a header includes. `file_digest` is only part of the cache key, so that an edit is seen."""
    return IncludeNames() if path.endswith(PRECOMPILED) else include_names.in_source(include_names.text_of(path))


class Files:
    """One build's view of its files: who owns each file, and which names the file refers to."""

    def __init__(self, scanner: Scanner, owners: Owners, named_by_op: Iterable[str]) -> None:
        self.scanner = scanner
        self._is_versioned, self._is_stamped = map(is_under, owners)
        self._named_by_op = tuple(f"{folder}/" for folder in named_by_op)

    def in_header(self, path: str) -> IncludeNames:
        return _names_in_header(path, self.scanner.digest(path))

    def is_versioned(self, path: str) -> bool:
        return self._is_versioned(os.path.dirname(path))

    def is_system_file(self, path: str) -> bool:
        """Return whether the file belongs to the system, the compiler, Python or the CUDA toolkit."""
        return not (self.is_versioned(path) or self.is_own(path))

    def is_own(self, path: str) -> bool:
        """Return whether the file is an input of the op, and not the system's, torch's, Python's or the toolkit's."""
        if self._is_versioned(folder := os.path.dirname(path)) or self._is_stamped(folder):
            return False
        return path.startswith(self._named_by_op) or not is_of_the_system(path)

    def is_own_folder(self, folder: str) -> bool:
        return self.is_own(f"{folder}/x")


class Recorder:
    """The builder of one `Record`. It follows names from file to file until no new name turns up.

    With `all_are_read`, every file that is found counts as read. Use that when no tool has listed the files it read.
    """

    def __init__(self, kind: str, folders: Sequence[Folder], files: Files, *, all_are_read: bool) -> None:
        self._kind, self._files, self._scanner, self._all_are_read = kind, files, files.scanner, all_are_read
        self._known_folders, self._more_folders = folders, list[Folder]()
        self._found = IncludeNames()  # paths relative to a folder, but base names in `tested` and `unlisted`
        self._from_macros = IncludeNames()
        self._listed: set[str] = set()
        self._read: set[Identity | None] = set()
        self._followed: set[object] = set()
        self._reached: set[Identity | None] = set()
        self._supplied_folders: list[str] = []
        self._tried: dict[bool, set[str]] = {False: set(), True: set()}  # the names tried, by `is_searched`

    @property
    def _folders(self) -> list[Folder]:
        return [*self._known_folders, *self._more_folders]

    def _add_folder(self, role: str, path: str, *, is_searched: bool) -> None:
        if (folder := Folder(role, path, is_searched)) not in self._more_folders:
            self._more_folders.append(folder)
            self._tried[is_searched].clear()

    def _add_absolute(self, path: str) -> None:
        folder, name = os.path.split(path)
        if self._files.is_own(path):
            self._add_folder("absolute", folder, is_searched=False)
            self._found.beside.add(name)
            # A path made from __FILE__ leads to another file in a copy of the project, so add the relative name too.
            for each in self._known_folders:
                if path.startswith(f"{each.path}/") and not each.is_searched and self._kind == HEADER:
                    self._found.beside.add(path.removeprefix(f"{each.path}/"))

    def _add(self, found: IncludeNames, start: str, *, in_search_folder: bool) -> None:
        """Add the names that one file refers to. The file lies in the subfolder `start` of a `Folder`."""
        beside = {os.path.join(start, name) for name in found.beside}
        for name in found.searched | found.beside:
            if os.path.isabs(name):
                self._add_absolute(name)
        self._found.searched |= {name for name in found.searched if not os.path.isabs(name)}
        relative_to_folder = self._found.searched if in_search_folder else self._found.beside
        relative_to_folder |= {name for name in beside if not os.path.isabs(name)}
        for ours, theirs in ((self._found.tested, found.tested), (self._found.unlisted, found.unlisted)):
            ours |= {os.path.basename(name) for name in theirs}

    def _is_read(self, path: str) -> bool:
        if not self._files.is_own(path):
            return False
        return self._all_are_read or self._scanner.identity(path) in self._read or self._is_unlisted(path)

    def _is_unlisted(self, path: str) -> bool:
        return os.path.basename(path) in self._found.unlisted

    def _follow_file(self, folder: Folder, name: str) -> None:
        path = f"{folder.path}/{name}"
        if not self._is_read(path):
            return
        # Headers that include each other through `..` give a file endless names. So follow each file once, but also
        # under every path that a tool listed.
        place = (folder.path, folder.is_searched, self._scanner.identity(os.path.dirname(path)))
        visit = (*place, self._scanner.identity(path))
        if visit in self._followed and path not in self._listed:
            return
        self._followed.add(visit)
        self._reached.add(self._scanner.identity(path))
        found = self._files.in_header(path) if self._kind == HEADER else include_names.in_library(path)
        for each in (found, self._from_macros):
            self._add(each, os.path.dirname(name), in_search_folder=folder.is_searched)

    def _follow(self) -> None:
        names = {False: self._found.beside, True: self._found.searched}
        while names != self._tried:
            searched, beside = (names[is_searched] - self._tried[is_searched] for is_searched in (True, False))
            self._tried = {is_searched: set(each) for is_searched, each in names.items()}
            for folder, held in freshness.names_in_each(self._scanner, self._folders, searched, beside):
                for name in held:
                    self._follow_file(folder, name)

    def _take_folders(self, searched: Iterable[str]) -> None:
        known = {self._scanner.identity(each.path) or each.path for each in self._known_folders if each.is_searched}
        for path in searched:
            if not self._files.is_own_folder(path):
                self._supplied_folders.append(path)
            elif (self._scanner.identity(path) or path) not in known:
                self._add_folder("compiler", path, is_searched=True)

    def _take_supplied_files(self, paths: Collection[str], mentioned: Iterable[str]) -> None:
        """Add the names of system and torch headers and of their includes: the op's folders could shadow them."""
        self._found.searched |= {name for name in mentioned if not name.startswith("/")}
        self._found.searched |= _names_under(self._supplied_folders, paths)

    def take(self, dependencies: Dependencies, sources: Iterable[str]) -> None:
        self._take_folders(dependencies.folders)
        own = sorted(filter(self._files.is_own, dependencies.listed))
        self._listed = set(own)
        self._read = set(map(self._scanner.identity, own))
        if self._kind == HEADER:
            self._take_supplied_files(dependencies.listed - self._listed, dependencies.in_others)
        self._from_macros = dependencies.from_macros
        self._add(dependencies.from_flags, "", in_search_folder=False)
        self._found.beside.update(map(os.path.basename, sources))
        self._follow()
        # A listed file that no name has led to was requested by a system macro, a linker script or a wrapper's flag.
        for path in own:
            if self._scanner.identity(path) not in self._reached:
                searched = [folder.path for folder in self._folders if folder.is_searched]
                self._found.searched.update(names := _names_under(searched, [path]))
                if not (names or is_shared_library(path)):
                    self._add_absolute(path)
                self._follow()

    def _digests(self, held: FolderContents) -> dict[str, str]:
        digests = dict.fromkeys(held.names, "")
        for name in held.names:
            if self._is_read(path := f"{held.folder.path}/{name}"):
                if not (digest := self._scanner.digest(path)):
                    raise PermissionError(13, "the build looked for this file, and it cannot be read", path)
                digests[name] = digest
        return digests

    def record(self) -> Record:
        found = self._found
        everything = freshness.contents_of(self._scanner, self._folders, found.searched, found.beside)
        digests = list(map(self._digests, everything))
        tested = {name for name in found.searched | found.beside if os.path.basename(name) in found.tested}
        own = set(tested)
        for held, files in zip(everything, digests, strict=True):
            is_named_by_op = held.folder.place is not None
            own |= {
                name for name, digest in files.items() if digest and (is_named_by_op or not is_shared_library(name))
            }
        grouped = self._scanner.grouped(own)
        shadowing = {name for folder in self._supplied_folders for name in self._scanner.held_by(folder, grouped)}

        holdings, supplied = [], list[int | str]()
        for (folder, other_roles, _), files in zip(everything, digests, strict=True):
            if not self._files.is_own_folder(folder.path):
                supplied += [folder.mark] if folder.place is None else [folder.mark, folder.place]
                files = {name: digest for name, digest in files.items() if name in own}
            if files:
                mark = folder.mark if folder.place is None else ""
                holdings.append(FolderSnapshot(folder.role, other_roles, folder.place, mark, files))
        return Record(
            self._kind,
            names=tuple(sorted(found.searched)),
            beside=tuple(sorted(found.beside)),
            own=tuple(sorted(own)),
            optional=tuple(sorted(tested | shadowing)),
            more_folders=tuple(self._more_folders),
            supplied=tuple(supplied),
            holdings=tuple(holdings),
        )


def _names_under(folders: Iterable[str], paths: Collection[str]) -> set[str]:
    starts = [f"{folder}/" for folder in folders]
    return {path.removeprefix(start) for start in starts for path in paths if path.startswith(start)}
