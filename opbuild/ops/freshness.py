"""The record of what a build looked for, and the check that all of it is still the same. It runs no tool.

The check does not know the order in which a tool searches. The record has every name that the build looked for, and
what stood under it in every folder where the tool might have looked. If all of that is the same, and the folders play
the same parts in the same order, the tool would find the same files. Folders go by their parts and not by their paths,
so a tree can be moved.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from opbuild.ops import digest
from opbuild.ops.folders import HEADER, LIBRARY, Folder
from opbuild.ops.scanner import Identity, Scanner


class Leniency(enum.IntEnum):
    """Which doubts an entry survives. Each level includes those before it."""

    NONE = 0  # it can be built again
    CANNOT_BUILD = 1  # a folder may be absent, and this machine's folders may hide the system's headers
    SHIPPED = 2  # a file that any build would need may be absent, and this machine's folders may hold anything new


class Holding(NamedTuple):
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
    holdings: tuple[Holding, ...]

    @classmethod
    def from_json(cls, value: Any) -> Record:
        """Raises ValueError or TypeError for anything but what json.dumps makes of one."""
        kind, *lists_of_names, more_folders, supplied, holdings = value
        names, beside, own, optional = map(tuple, lists_of_names)
        more_folders = tuple(Folder(*folder) for folder in more_folders)
        holdings = tuple(Holding(*holding) for holding in holdings)
        texts = [*names, *beside, *own, *optional, *(text for folder in more_folders for text in folder[:2])]
        for role, other_roles, place, mark, files in holdings:
            if not (isinstance(files, dict) and isinstance(place, int | None)):
                raise ValueError(role)
            texts += [role, other_roles, mark, *files.values()]
        if kind not in (HEADER, LIBRARY) or set(map(type, texts)) - {str}:
            raise ValueError(kind)
        return cls(kind, names, beside, own, optional, more_folders, tuple(supplied), holdings)


class Held(NamedTuple):
    """What one folder holds today."""

    folder: Folder
    other_roles: str
    names: list[str]


def _arrangement(scanner: Scanner, folders: Sequence[Folder]) -> str:
    """A digest of the role of every search folder, empty ones included, and of which are absent or the same."""
    numbers: dict[Identity | None, int] = {None: 0}
    searched = ((each.role, scanner.identity(each.path)) for each in folders if each.is_searched)
    return digest.of_value([(role, numbers.setdefault(identity, len(numbers))) for role, identity in searched])[:12]


def look(scanner: Scanner, folders: Sequence[Folder], names: Iterable[str], beside: Iterable[str]) -> list[Held]:
    """Each folder that holds any of the names, once for each part that it plays."""
    wanted = {True: scanner.grouped(names), False: scanner.grouped(beside)}
    found: dict[tuple[str, Identity | None], tuple[Folder, list[str]]] = {}
    roles: dict[Identity | None, set[str]] = {}
    for folder in folders:
        if held := scanner.held_by(folder.path, wanted[folder.is_searched]):
            identity = scanner.identity(folder.path)
            found.setdefault((folder.role, identity), (folder, held))
            roles.setdefault(identity, set()).update([folder.role] if folder.is_searched else [])
    # gcc drops the last -iquote folder if it is also the first of the others. So then even an empty folder counts.
    for of_folder in roles.values():
        if len(of_folder) > 1 and any("-iquote" in role for role in of_folder):
            of_folder.add(_arrangement(scanner, folders))
    return [
        Held(folder, ", ".join(sorted(roles[identity] - {role})) if folder.is_searched else "", held)
        for (role, identity), (folder, held) in found.items()
    ]


class _Check:
    """Compares one record with what the folders hold today."""

    def __init__(self, record: Record, folders: Sequence[Folder], scanner: Scanner, leniency: Leniency) -> None:
        self._record, self._scanner, self._leniency = record, scanner, leniency
        self._folders = [*folders, *record.more_folders]
        self._own, self._optional = frozenset(record.own), frozenset(record.optional)
        of_machine = (holding.files for holding in record.holdings if holding.place is None)
        self._read_from_machine = {name for files in of_machine for name, contents in files.items() if contents}
        everything = map(self._what_counts, look(scanner, self._folders, record.names, record.beside))
        self._today = [held for held in everything if held.names]
        self._present = {name for held in self._today for name in held.names}

    def _counts(self, name: str, place: int | None) -> bool:
        if place is not None or self._leniency is Leniency.NONE:
            return True
        return name in self._own and (self._leniency is not Leniency.SHIPPED or name in self._read_from_machine)

    def _what_counts(self, held: Held) -> Held:
        folder, supplied = held.folder, self._record.supplied
        is_supplied = bool(supplied) and (folder.mark in supplied or (self._leniency and folder.place in supplied))
        names = [name for name in held.names if name in self._own] if is_supplied else held.names
        return held._replace(names=[name for name in names if self._counts(name, folder.place)])

    def _is_only_for_building(self, name: str) -> bool:
        """Whether the file has gone and nothing could take its place, so that no other program could be built."""
        parts = name.split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        return endings.isdisjoint(self._present) and endings.isdisjoint(self._optional)

    def _expected(self, holding: Holding) -> dict[str, str]:
        files = {name: contents for name, contents in holding.files.items() if self._counts(name, holding.place)}
        if self._leniency is Leniency.SHIPPED:
            return {name: contents for name, contents in files.items() if not self._is_only_for_building(name)}
        return files

    def _has_no_folder_here(self, holding: Holding) -> bool:
        """One that the op no longer names is an edit. One that a variable no longer names is not."""
        same_role = [folder for folder in self._folders if folder.role == holding.role]
        if holding.place is None:
            return not any(folder.mark == holding.mark and self._scanner.status(folder.path) for folder in same_role)
        return any(folder.place == holding.place and not self._scanner.status(folder.path) for folder in same_role)

    def _difference(self, holding: Holding, expected: dict[str, str], held: Held | None) -> str:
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
        if folder.role != holding.role or (held.other_roles != holding.other_roles and not self._leniency):
            return f"{folder.path} has another place in the search"
        return ""

    def first_change(self) -> str:
        today = iter(self._today)
        held = next(today, None)
        for holding in self._record.holdings:
            if not (expected := self._expected(holding)):
                continue
            difference = self._difference(holding, expected, held)
            if not difference:
                held = next(today, None)
            elif not (self._leniency and self._has_no_folder_here(holding)):
                return difference
        return f"{held.folder.path}/{held.names[0]} is new" if held else ""


def digests_today(
    folders_of: Callable[[str], Sequence[Folder]], scanner: Scanner
) -> Callable[[Sequence[Any]], str | None]:
    """A function from a kind of search, a folder's place and a name to that file's digest."""

    @functools.cache
    def paths_for(kind: str) -> dict[int | None, str]:
        return {each.place: each.path for each in folders_of(kind)}

    def digest_of(file: Sequence[Any]) -> str | None:
        kind, folder, name = file
        path = paths_for(kind).get(folder)
        return path and scanner.digest(f"{path}/{name}")

    return digest_of


def why_changed(record: Record, folders: Sequence[Folder], scanner: Scanner, leniency: Leniency) -> str:
    """Empty if a build would find the same files today, but for the doubts that `leniency` allows."""
    return _Check(record, folders, scanner, leniency).first_change()
