"""Finds on a shelf the entries or objects that may be current, in a time that does not grow with their number.

Versions that differ only in their headers share a shelf. One that is crowded gets an index, which leads from the
contents of the files that builds read to the versions that read those. It only says where to look.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from opbuild.ops import digest
from opbuild.ops.freshness import Record
from opbuild.store import records
from opbuild.store.layout import HEX_NAME, SHORT, children

_INDEX, _LATEST = "index", "latest.json"
_CROWDED = 4
_MOST_SETS_OF_FILES = 8

# A file, by the kind of search, the place of its folder, and its name.
FileName = Sequence[str | int]
DigestOf = Callable[[FileName], str | None]


def everything_on(shelf: Path) -> list[Path]:
    return [folder for folder in children(shelf) if HEX_NAME.fullmatch(folder.name)]


def _files_read(looked_for: Iterable[Record]) -> dict[tuple[str | int, ...], str]:
    """Their digests. A folder that the op does not name could not be known again in a copy, and is left out."""
    found: dict[tuple[str | int, ...], str] = {}
    for record in looked_for:
        for _, _, place, _, files in record.holdings:
            if place is not None:
                found |= {(record.kind, place, name): contents for name, contents in files.items() if contents}
    return found


def _card(shelf: Path, files: Iterable[FileName], digest_of: DigestOf) -> Path:
    contents = [(file, digest_of(file)) for file in files]
    return shelf / _INDEX / f"{digest.of_value(contents)[:SHORT]}.json"


def _names_on(card: Path) -> list[str]:
    names = records.read(card).get("names")
    return [name for name in map(str, names) if HEX_NAME.fullmatch(name)] if isinstance(names, list) else []


def candidates(shelf: Path, digest_of: DigestOf) -> list[Path]:
    """Those that have read what the files hold today, and the latest, which can say what has changed."""
    latest = shelf / _INDEX / _LATEST
    with contextlib.suppress(LookupError, TypeError, ValueError):  # there is no index, or it is damaged
        cards = [_card(shelf, files, digest_of) for files in records.read(latest)["sets_of_files"]]
        names = {name for card in (*cards, latest) for name in _names_on(card)}
        return [shelf / name for name in sorted(names) if (shelf / name).exists()]
    return everything_on(shelf)


def note(folder: Path, looked_for: Callable[[Path], Iterable[Record]]) -> None:
    """Call this for each new folder on a shelf. `looked_for` reads the records of any, or none if it is damaged."""
    shelf = folder.parent
    sets = records.read(shelf / _INDEX / _LATEST).get("sets_of_files")
    new = [folder]
    if not isinstance(sets, list):
        sets, new = [], [*(each for each in everything_on(shelf) if each != folder), folder]
        if len(new) <= _CROWDED:
            return
    for each in new:
        read = _files_read(looked_for(each))
        files = list(map(list, read))
        card = _card(shelf, files, lambda file, read=read: read[tuple(file)])  # type: ignore[misc]
        records.write(card, {"names": sorted({*_names_on(card), each.name})})
        sets = [files, *(other for other in sets if other != files)][:_MOST_SETS_OF_FILES]
    records.write(shelf / _INDEX / _LATEST, {"sets_of_files": sets, "names": [folder.name]})


def tidy(shelf: Path) -> None:
    """After folders have been removed from it."""
    left = {folder.name for folder in everything_on(shelf)}
    with contextlib.suppress(OSError):
        if len(left) <= _CROWDED and not os.path.islink(shelf / _INDEX):
            shutil.rmtree(shelf / _INDEX, ignore_errors=True)
            shelf.rmdir()
        for card in shelf.glob(f"{_INDEX}/{'[0-9a-f]' * SHORT}.json"):
            if left.isdisjoint(_names_on(card)):
                card.unlink()
