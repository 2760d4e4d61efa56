"""Defines the record of what a build looked for, and checks that all of it is still the same. It runs no tool.

The check does not know the order in which a tool searches. The record has every name that the build looked for, and
what stood under it in every folder where the tool might have looked. If all of that is the same, and the folders play
the same parts in the same order, the tool would find the same files. Folders go by their parts and not by their paths,
so a tree can be moved.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opbuild.base.system import digest, records
from opbuild.cache.deps.folders import Folder
from opbuild.cache.deps.scanner import Identity, Scanner
from opbuild.cache.doubts import Difference, Doubt


class FolderSnapshot(NamedTuple):
    """What one folder held of the names. One that held none has no part in a record."""

    role: str
    other_roles: str  # those of the same folder, however spelt. A compiler drops a folder that is named twice.
    place: int | None
    mark: str  # only of a folder of the machine's
    files: dict[str, str]  # the digest of each, or "" where only its presence counts


class Record(NamedTuple):
    """One kind of search of one build. The names of the fields are part of the store's format."""

    kind: str  # HEADER or LIBRARY
    names: tuple[str, ...]  # looked for in the search folders
    beside: tuple[str, ...]  # looked for in the folders of the sources, and of the files that flags name
    own: tuple[str, ...]  # those that concern the op's own files, and not the system's or torch's
    optional: tuple[str, ...]  # those of its own without which a build would still succeed
    more_folders: tuple[Folder, ...]  # that only the tools knew of
    supplied: tuple[int | str, ...]  # the places and marks of the folders that are torch's or the toolkit's
    holdings: tuple[FolderSnapshot, ...]

    @classmethod
    def from_json(cls, value: Any) -> Record:
        kind, names, beside, own, optional, more_folders, supplied, holdings = value[: len(cls._fields)]
        folders = tuple(records.known_fields(Folder, each) for each in more_folders)
        snapshots = tuple(records.known_fields(FolderSnapshot, each) for each in holdings)
        return cls(kind, tuple(names), tuple(beside), tuple(own), tuple(optional), folders, tuple(supplied), snapshots)


class FolderContents(NamedTuple):
    """What one folder holds today."""

    folder: Folder
    other_roles: str
    names: list[str]


def _arrangement(scanner: Scanner, folders: Sequence[Folder]) -> str:
    """Return a digest of the role of every search folder, empty ones included, and of which are absent or the same."""
    numbers: dict[Identity | None, int] = {None: 0}
    searched = ((each.role, scanner.identity(each.path)) for each in folders if each.is_searched)
    return digest.for_value([(role, numbers.setdefault(identity, len(numbers))) for role, identity in searched])[:12]


def _linked_files(folders: Iterable[Folder]) -> set[str]:
    return {folder.linked_file for folder in folders} - {""}


def names_in_each(
    scanner: Scanner, folders: Sequence[Folder], names: Iterable[str], beside: Iterable[str]
) -> Iterator[tuple[Folder, list[str]]]:
    """Yield each folder that holds any of the names, with those names.

    A linked file counts only in the part that names it. Or else n objects in one folder would make n lists of n.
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


def look(
    scanner: Scanner, folders: Sequence[Folder], names: Iterable[str], beside: Iterable[str]
) -> list[FolderContents]:
    """Return each folder that holds any of the names, once for each part that it plays."""
    found: dict[tuple[str, Identity | None], tuple[Folder, list[str]]] = {}
    roles: dict[Identity | None, set[str]] = {}
    for folder, held in names_in_each(scanner, folders, names, beside):
        identity = scanner.identity(folder.path)
        found.setdefault((folder.role, identity), (folder, held))
        roles.setdefault(identity, set()).update([folder.role] if folder.is_searched else [])
    # gcc drops the last -iquote folder if it is also the first of the others. So then even an empty folder counts.
    for of_folder in roles.values():
        if len(of_folder) > 1 and any("-iquote" in role for role in of_folder):
            of_folder.add(_arrangement(scanner, folders))
    return [
        FolderContents(folder, ", ".join(sorted(roles[identity] - {role})) if folder.is_searched else "", held)
        for (role, identity), (folder, held) in found.items()
    ]


class _Check:
    """Compares one record with what the folders hold today, and overlooks the `known` kinds of difference."""

    def __init__(self, record: Record, folders: Sequence[Folder], scanner: Scanner, known: Collection[Doubt]) -> None:
        self._record, self._scanner = record, scanner
        self._allows_other_folders = Doubt.OTHER_FOLDERS in known
        self._allows_missing_files = Doubt.MISSING_BUILD_FILES in known
        self._folders = [*folders, *record.more_folders]
        self._own, self._optional = frozenset(record.own), frozenset(record.optional)
        of_machine = (snapshot.files for snapshot in record.holdings if snapshot.place is None)
        self._read_from_machine = {name for files in of_machine for name, contents in files.items() if contents}
        everything = map(self._what_counts, look(scanner, self._folders, record.names, record.beside))
        self._today = [held for held in everything if held.names]
        self._present = {name for held in self._today for name in held.names}

    def _counts(self, name: str, place: int | None) -> bool:
        if place is not None or not self._allows_other_folders:
            return True
        return name in self._own and (not self._allows_missing_files or name in self._read_from_machine)

    def _what_counts(self, held: FolderContents) -> FolderContents:
        folder, supplied = held.folder, self._record.supplied
        has_supplied_place = self._allows_other_folders and folder.place in supplied
        is_supplied = bool(supplied) and (has_supplied_place or folder.mark in supplied)
        names = [name for name in held.names if name in self._own] if is_supplied else held.names
        return held._replace(names=[name for name in names if self._counts(name, folder.place)])

    def _is_only_for_building(self, name: str) -> bool:
        """Return whether the file has gone and nothing could take its place, so that no other program can be built."""
        parts = name.split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        return endings.isdisjoint(self._present) and endings.isdisjoint(self._optional)

    def _expected(self, snapshot: FolderSnapshot) -> dict[str, str]:
        files = {name: contents for name, contents in snapshot.files.items() if self._counts(name, snapshot.place)}
        if self._allows_missing_files:
            return {name: contents for name, contents in files.items() if not self._is_only_for_building(name)}
        return files

    def _has_no_folder_here(self, snapshot: FolderSnapshot) -> bool:
        """Return True if the folder is merely absent here.

        A folder removed from the op's flags counts as a change; one removed from CPATH does not.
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

    Each further doubt is what remains when the milder ones are overlooked, and is only sought if the caller goes on.
    """
    known: list[Doubt] = []
    for doubt in (Doubt.OTHER_FOLDERS, Doubt.MISSING_BUILD_FILES, Doubt.OTHER_SOURCES):
        if not (change := _Check(record, folders, scanner, known).first_change()):
            return
        yield Difference(doubt, change)
        known.append(doubt)
