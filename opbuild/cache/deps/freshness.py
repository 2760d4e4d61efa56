"""Defines the record of what a build looked for, and checks without any tool that a build would find the same today.

The check does not know the order in which a tool searches. Instead, the record lists every name that the build looked
for, and the file of that name in every folder where the tool might have looked. If those files are unchanged, and the
folders have the same roles in the same order, the tool would find the same files. Folders are matched by role and not
by path, so a project can be moved.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opbuild.base.system import digest, records
from opbuild.cache.deps.folders import Folder
from opbuild.cache.deps.scanner import Identity, Scanner
from opbuild.cache.doubts import Difference, Doubt


class FolderSnapshot(NamedTuple):
    """The files that one folder held under the names that a build looked for. An empty snapshot is never stored."""

    role: str
    other_roles: str  # the folder's other roles, which matter because a compiler drops a folder that is named twice
    place: int | None
    mark: str  # `Folder.mark` if `place` is None, or else empty
    files: dict[str, str]  # maps each name to the file's digest, or to "" if only the file's presence matters


class Record(NamedTuple):
    """The header search or the library search of one build. The order of the fields is part of the store's format."""

    kind: str  # HEADER or LIBRARY
    names: tuple[str, ...]  # the names looked for in the search folders
    beside: tuple[str, ...]  # the names looked for next to the sources, and next to the files that flags name
    own: tuple[str, ...]  # the names that led to the op's own files (not the system's or torch's), or were tested for
    optional: tuple[str, ...]  # the own names that a build can do without: only tested for, or shadowing a system file
    more_folders: tuple[Folder, ...]  # folders that the op's inputs do not name, found out during the build
    supplied: tuple[int | str, ...]  # the `place` and `mark` of each folder of torch, CUDA or the system
    holdings: tuple[FolderSnapshot, ...]

    @classmethod
    def from_json(cls, value: Any) -> Record:
        kind, names, beside, own, optional, more_folders, supplied, holdings = value[: len(cls._fields)]
        folders = tuple(records.known_fields(Folder, each) for each in more_folders)
        snapshots = tuple(records.known_fields(FolderSnapshot, each) for each in holdings)
        return cls(kind, tuple(names), tuple(beside), tuple(own), tuple(optional), folders, tuple(supplied), snapshots)


class FolderContents(NamedTuple):
    """The names, among those that a build looked for, under which one folder holds a file today."""

    folder: Folder
    other_roles: str
    names: list[str]


def _arrangement(scanner: Scanner, folders: Sequence[Folder]) -> str:
    """Return a digest of the search folders' layout: each folder's role, and which folders are absent or identical."""
    numbers: dict[Identity | None, int] = {None: 0}
    searched = ((each.role, scanner.identity(each.path)) for each in folders if each.is_searched)
    return digest.for_value([(role, numbers.setdefault(identity, len(numbers))) for role, identity in searched])[:12]


def _linked_files(folders: Iterable[Folder]) -> set[str]:
    return {folder.linked_file for folder in folders} - {""}


def names_in_each(
    scanner: Scanner, folders: Sequence[Folder], names: Iterable[str], beside: Iterable[str]
) -> Iterator[tuple[Folder, list[str]]]:
    """Yield each folder that holds any of the names, with the names that it holds.

    A linked file is listed only under the role that names it. Otherwise n object files in one folder would give n lists
    of n names.
    """
    beside = set(beside)
    searched, near = scanner.grouped(names), scanner.grouped(beside)
    not_linked = scanner.grouped(beside - linked) if (linked := _linked_files(folders)) else near
    for folder in folders:
        if own := folder.linked_file:
            wanted = [not_linked, scanner.grouped(beside.intersection([own]))]
        else:
            wanted = [searched if folder.is_searched else near]
        if held := sorted(name for group in wanted for name in scanner.held_by(folder.path, group)):
            yield folder, held


def contents_of(
    scanner: Scanner, folders: Sequence[Folder], names: Iterable[str], beside: Iterable[str]
) -> list[FolderContents]:
    """Return the contents of each folder that holds any of the names, once for each of the folder's roles."""
    found: dict[tuple[str, Identity | None], tuple[Folder, list[str]]] = {}
    roles: dict[Identity | None, set[str]] = {}
    for folder, held in names_in_each(scanner, folders, names, beside):
        identity = scanner.identity(folder.path)
        found.setdefault((folder.role, identity), (folder, held))
        roles.setdefault(identity, set()).update([folder.role] if folder.is_searched else [])
    # gcc drops the last -iquote folder if the next search folder is the same. In that case even an empty folder between
    # the two changes the search, so the whole layout is recorded.
    for of_folder in roles.values():
        if len(of_folder) > 1 and any("-iquote" in role for role in of_folder):
            of_folder.add(_arrangement(scanner, folders))
    return [
        FolderContents(folder, ", ".join(sorted(roles[identity] - {role})) if folder.is_searched else "", held)
        for (role, identity), (folder, held) in found.items()
    ]


class _Check:
    """A comparison of one record with today's folders. It overlooks the differences that the `known` doubts cover."""

    def __init__(self, record: Record, folders: Sequence[Folder], scanner: Scanner, known: Collection[Doubt]) -> None:
        self._record, self._scanner = record, scanner
        self._allows_other_folders = Doubt.OTHER_FOLDERS in known
        self._allows_missing_files = Doubt.MISSING_BUILD_FILES in known
        self._folders = [*folders, *record.more_folders]
        self._own, self._optional = frozenset(record.own), frozenset(record.optional)
        of_machine = (snapshot.files for snapshot in record.holdings if snapshot.place is None)
        self._read_from_machine = {name for files in of_machine for name, contents in files.items() if contents}
        everything = map(self._relevant_part, contents_of(scanner, self._folders, record.names, record.beside))
        self._today = [held for held in everything if held.names]
        self._present = {name for held in self._today for name in held.names}

    def _counts(self, name: str, place: int | None) -> bool:
        if place is not None or not self._allows_other_folders:
            return True
        return name in self._own and (not self._allows_missing_files or name in self._read_from_machine)

    def _relevant_part(self, held: FolderContents) -> FolderContents:
        folder, supplied = held.folder, self._record.supplied
        has_supplied_place = self._allows_other_folders and folder.place in supplied
        is_supplied = bool(supplied) and (has_supplied_place or folder.mark in supplied)
        names = [name for name in held.names if name in self._own] if is_supplied else held.names
        return held._replace(names=[name for name in names if self._counts(name, folder.place)])

    def _is_gone_without_replacement(self, name: str) -> bool:
        """Return whether a needed file is gone with no substitute. A build would then fail, not give other code."""
        parts = name.split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        return endings.isdisjoint(self._present) and endings.isdisjoint(self._optional)

    def _expected(self, snapshot: FolderSnapshot) -> dict[str, str]:
        files = {name: contents for name, contents in snapshot.files.items() if self._counts(name, snapshot.place)}
        if self._allows_missing_files:
            return {name: contents for name, contents in files.items() if not self._is_gone_without_replacement(name)}
        return files

    def _has_no_folder_here(self, snapshot: FolderSnapshot) -> bool:
        """Return whether the snapshot's folder is merely absent on this machine.

        A folder that was removed from the op's flags counts as a change. A folder that was removed from CPATH does not.
        """
        same_role = [folder for folder in self._folders if folder.role == snapshot.role]
        if snapshot.place is None:
            return not any(folder.mark == snapshot.mark and self._scanner.status(folder.path) for folder in same_role)
        return any(folder.place == snapshot.place and not self._scanner.status(folder.path) for folder in same_role)

    def _difference(self, snapshot: FolderSnapshot, expected: dict[str, str], held: FolderContents | None) -> str:
        if not held:
            return f"{min(expected)} is no longer found where it was"
        folder = held.folder
        if new := set(held.names) - set(expected):
            return f"{folder.path}/{min(new)} is new"
        if gone := set(expected) - set(held.names):
            return f"{min(gone)} is no longer found where it was"
        for name, contents in expected.items():
            if contents and contents != self._scanner.digest(f"{folder.path}/{name}"):
                return f"{folder.path}/{name} has changed"
        if folder.role != snapshot.role or (
            held.other_roles != snapshot.other_roles and not self._allows_other_folders
        ):
            return f"{folder.path} has another place in the search"
        return ""

    def first_change(self) -> str:
        today = iter(self._today)
        held = next(today, None)
        for snapshot in self._record.holdings:
            if not (expected := self._expected(snapshot)):
                continue
            difference = self._difference(snapshot, expected, held)
            if not difference:
                held = next(today, None)
            elif not (self._allows_other_folders and self._has_no_folder_here(snapshot)):
                return difference
        return f"{held.folder.path}/{held.names[0]} is new" if held else ""


def differences(record: Record, folders: Sequence[Folder], scanner: Scanner) -> Iterator[Difference]:
    """Yield nothing if a build would find the same files today. Otherwise yield the doubts, the mildest first.

    Each later doubt is the difference that remains when the milder doubts are overlooked. It is computed only if the
    caller keeps iterating.
    """
    known: list[Doubt] = []
    for doubt in (Doubt.OTHER_FOLDERS, Doubt.MISSING_BUILD_FILES, Doubt.OTHER_SOURCES):
        if not (change := _Check(record, folders, scanner, known).first_change()):
            return
        yield Difference(doubt, change)
        known.append(doubt)
