"""Makes the record of one kind of search, from the files that a tool read and the names that those mention."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opbuild.compile.tracking import mentions
from opbuild.compile.tracking.mentions import Mentions
from opbuild.ops import freshness
from opbuild.ops.folders import HEADER, Folder
from opbuild.ops.freshness import Held, Holding, Record
from opbuild.ops.scanner import Identity, Scanner, is_shared_library

# The compiler's and the system's own files. They differ from node to node, and no op is stale on their account.
_OF_THE_SYSTEM = re.compile(
    r"^/usr/include/|^/(?:usr/)?lib(?:32|64)?/(?:[\w-]+-linux-\w+/)?[^/]*$|^/usr/[\w-]+-linux-\w+/"
    r"|/lib(?:64)?/(?:gcc|gcc-cross|clang)/|/include/c\+\+/|/sysroot/|/libstdc\+\+[^/]*$"
)


@dataclass
class Evidence:
    """What the tools have said of a search."""

    listed: set[str] = field(default_factory=set)  # the files that they read
    folders: list[str] = field(default_factory=list)  # those that they search
    from_flags: Mentions = field(default_factory=Mentions)
    from_macros: Mentions = field(default_factory=Mentions)  # any of the op's files may have looked for these

    def update(self, other: Evidence) -> None:
        self.listed |= other.listed
        self.folders += [folder for folder in other.folders if folder not in self.folders]
        self.from_flags.update(other.from_flags)
        self.from_macros.update(other.from_macros)

    def to_json(self) -> list[object]:
        return [sorted(self.listed), self.folders, self.from_flags.to_json(), self.from_macros.to_json()]

    @classmethod
    def from_json(cls, value: Any) -> Evidence:
        listed, folders, from_flags, from_macros = value
        return cls(set(listed), folders, Mentions.from_json(from_flags), Mentions.from_json(from_macros))


class Files:
    """One build's view of its files: whose each is, and what it mentions."""

    def __init__(self, scanner: Scanner, supplied: Iterable[str], named_by_op: Iterable[str]) -> None:
        self.scanner = scanner
        self._supplied = tuple(f"{path}/" for folder in supplied for path in (folder, os.path.realpath(folder)))
        self._named_by_op = tuple(f"{folder}/" for folder in named_by_op)
        self._folder_is_supplied = functools.cache(self._is_supplied)
        self.in_header = functools.cache(mentions.in_header)
        self._in_supplied: dict[str, frozenset[str]] = {}

    def know_supplied(self, paths: Iterable[str], mentioned: Iterable[str]) -> None:
        """These names are all that the files mention, so they need not be read."""
        self._in_supplied |= dict.fromkeys(paths, frozenset(mentioned))

    def in_supplied(self, paths: Collection[str]) -> set[str]:
        for path in paths:
            if path not in self._in_supplied:
                self._in_supplied[path] = frozenset(mentions.in_supplied(path))
        return set[str]().union(*{self._in_supplied[path] for path in paths})

    def _is_supplied(self, folder: str) -> bool:
        spellings = (os.path.normpath(folder), os.path.realpath(folder))
        return any(f"{path}/".startswith(self._supplied) for path in spellings)

    def is_own(self, path: str) -> bool:
        """Whether the file is an input of the op, and not the system's, torch's, Python's or the toolkit's."""
        if self._folder_is_supplied(os.path.dirname(path)):
            return False
        return path.startswith(self._named_by_op) or not _OF_THE_SYSTEM.search(os.path.normpath(path))

    def is_own_folder(self, folder: str) -> bool:
        return self.is_own(f"{folder}/x")


class Recorder:
    """Follows names from file to file until no new one turns up.

    With `all_are_read`, every file that is found counts as read. That is for where no tool has said which are.
    """

    def __init__(self, kind: str, folders: Sequence[Folder], files: Files, *, all_are_read: bool) -> None:
        self._kind, self._files, self._scanner, self._all_are_read = kind, files, files.scanner, all_are_read
        self._known_folders, self._more_folders = folders, list[Folder]()
        self._found = Mentions()  # relative to the folders; but `tested` and `unlisted` hold only last parts
        self._from_macros = Mentions()
        self._listed: set[str] = set()
        self._read: set[Identity | None] = set()
        self._followed: set[object] = set()
        self._reached: set[Identity | None] = set()
        self._supplied_folders: list[str] = []
        self._tried: dict[bool, set[str]] = {False: set(), True: set()}  # by whether the folders are searched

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
            # The path may come from __FILE__, and then a copy of the tree has a file of its own.
            for each in self._known_folders:
                if path.startswith(f"{each.path}/") and not each.is_searched and self._kind == HEADER:
                    self._found.beside.add(path.removeprefix(f"{each.path}/"))

    def _add(self, found: Mentions, start: str, *, in_search_folder: bool) -> None:
        """Take the names in a file that lies in the subfolder `start`."""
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
        # A file has endless names if headers include each other through `..`. Those that a tool used all count.
        place = (folder.path, folder.is_searched, self._scanner.identity(os.path.dirname(path)))
        visit = (*place, self._scanner.identity(path))
        if visit in self._followed and path not in self._listed:
            return
        self._followed.add(visit)
        self._reached.add(self._scanner.identity(path))
        found = self._files.in_header(path) if self._kind == HEADER else mentions.in_library(path)
        for each in (found, self._from_macros):
            self._add(each, os.path.dirname(name), in_search_folder=folder.is_searched)

    def _follow(self) -> None:
        names = {False: self._found.beside, True: self._found.searched}
        while names != self._tried:
            for is_searched, tried in self._tried.items():
                new = self._scanner.grouped(names[is_searched] - tried)
                tried |= names[is_searched]
                for folder in self._folders:
                    for name in self._scanner.held_by(folder.path, new) if folder.is_searched == is_searched else ():
                        self._follow_file(folder, name)

    def _take_folders(self, searched: Iterable[str]) -> None:
        known = {self._scanner.identity(each.path) or each.path for each in self._known_folders if each.is_searched}
        for path in searched:
            if not self._files.is_own_folder(path):
                self._supplied_folders.append(path)
            elif (self._scanner.identity(path) or path) not in known:
                self._add_folder("compiler", path, is_searched=True)

    def _take_supplied_files(self, paths: Collection[str]) -> None:
        """A header in any of the op's folders can hide one of these, or one that they include."""
        self._found.searched |= {name for name in self._files.in_supplied(paths) if not name.startswith("/")}
        self._found.searched |= _names_under(self._supplied_folders, paths)

    def take(self, evidence: Evidence, sources: Iterable[str]) -> None:
        self._take_folders(evidence.folders)
        own = sorted(filter(self._files.is_own, evidence.listed))
        self._listed = set(own)
        self._read = set(map(self._scanner.identity, own))
        if self._kind == HEADER:
            self._take_supplied_files(evidence.listed - self._listed)
        self._from_macros = evidence.from_macros
        self._add(evidence.from_flags, "", in_search_folder=False)
        self._found.beside.update(map(os.path.basename, sources))
        self._follow()
        # What is left was asked for by a macro of the system's, by a linker script, or by a wrapper's flag.
        for path in own:
            if self._scanner.identity(path) not in self._reached:
                searched = [folder.path for folder in self._folders if folder.is_searched]
                self._found.searched.update(names := _names_under(searched, [path]))
                if not (names or is_shared_library(path)):
                    self._add_absolute(path)
                self._follow()

    def _digests(self, held: Held) -> dict[str, str]:
        digests = dict.fromkeys(held.names, "")
        for name in held.names:
            if self._is_read(path := f"{held.folder.path}/{name}"):
                if not (digest := self._scanner.digest(path)):
                    raise PermissionError(13, "the build looked for this file, and it cannot be read", path)
                digests[name] = digest
        return digests

    def record(self) -> Record:
        found = self._found
        everything = freshness.look(self._scanner, self._folders, found.searched, found.beside)
        digests = list(map(self._digests, everything))
        tested = {name for name in found.searched | found.beside if os.path.basename(name) in found.tested}
        own = set(tested)
        for held, files in zip(everything, digests, strict=True):
            is_ops = held.folder.place is not None
            own |= {name for name, digest in files.items() if digest and (is_ops or not is_shared_library(name))}
        grouped = self._scanner.grouped(own)
        hiding = {name for folder in self._supplied_folders for name in self._scanner.held_by(folder, grouped)}

        holdings, supplied = [], list[int | str]()
        for (folder, other_roles, _), files in zip(everything, digests, strict=True):
            if not self._files.is_own_folder(folder.path):
                supplied += [folder.mark] if folder.place is None else [folder.mark, folder.place]
                files = {name: digest for name, digest in files.items() if name in own}
            if files:
                mark = folder.mark if folder.place is None else ""
                holdings.append(Holding(folder.role, other_roles, folder.place, mark, files))
        return Record(
            self._kind,
            names=tuple(sorted(found.searched)),
            beside=tuple(sorted(found.beside)),
            own=tuple(sorted(own)),
            optional=tuple(sorted(tested | hiding)),
            more_folders=tuple(self._more_folders),
            supplied=tuple(supplied),
            holdings=tuple(holdings),
        )


def _names_under(folders: Iterable[str], paths: Collection[str]) -> set[str]:
    starts = [f"{folder}/" for folder in folders]
    return {path.removeprefix(start) for start in starts for path in paths if path.startswith(start)}
