"""Lists and prunes a cache. Only what has the exact shape of something that opbuild wrote is ever removed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opbuild import manifest
from opbuild.manifest import Foreign, Manifest, Unreadable
from opbuild.store import publish
from opbuild.store.layout import Store, children

_NOTES = {"logs": r"\w+-[0-9a-f]{16}\.log", "limits": r"\w+-[0-9a-f]{16}\.json", "locks": r"\w+-[0-9a-f]{16}\.failed"}


@dataclass(frozen=True)
class Item:
    store: Store
    path: Path
    kind: str  # "entry", "damaged", "foreign", "staging" (abandoned) or "note"
    size: int
    age: float  # seconds since it was written or, where the file system records that, last read
    manifest: Manifest | None = None
    problem: str = ""


def _is_inside(store: Store, path: Path) -> bool:
    """False if a symlink leads from the store to somewhere else."""
    return os.path.realpath(path) == str(Path(os.path.realpath(store.home), path.relative_to(store.home)))


def _measure(path: Path) -> tuple[int, float]:
    size, newest = 0, 0.0
    for file in [path, *(Path(parent, name) for parent, _, names in os.walk(path) for name in names)]:
        with contextlib.suppress(OSError):
            status = file.lstat()
            size += 0 if file.is_dir() else status.st_size
            # A load reads the library and writes nothing, so its access time is the only sign of use.
            newest = max(newest, status.st_mtime, status.st_atime if file.suffix == ".so" else 0)
    return size, max(0.0, time.time() - newest)


def entries(store: Store) -> Iterator[Item]:
    for folder in store.folders():
        size, age = _measure(folder)
        library = folder / f"{folder.parents[2].name}.so"
        if (
            not _is_inside(store, folder)
            or not folder.is_dir()
            or set(children(folder)) - {library, folder / manifest.FILE_NAME}
        ):
            yield Item(store, folder, "foreign", size, age, problem="it holds files that opbuild did not write")
            continue
        try:
            record = manifest.read(folder)
            # The checksum is left to the loader: reading the library here would make it look used.
            if not library.is_file() or os.path.getsize(library) != record.library_size:
                raise Unreadable("its library is missing or has the wrong size")
            yield Item(store, folder, "entry", size, age, record)
        except (Unreadable, OSError) as error:
            yield Item(
                store, folder, "foreign" if isinstance(error, Foreign) else "damaged", size, age, None, str(error)
            )
    for folder in store.other_formats():
        yield Item(store, folder, "foreign", *_measure(folder), problem="a format that this opbuild does not read")


def leftovers(store: Store) -> Iterator[Item]:
    """Lock files are not among them: unlinking one would let two processes hold it."""
    for folder in children(store.home / "staging"):
        if publish.is_abandoned(folder) and _is_inside(store, folder) and folder.is_dir():
            yield Item(store, folder, "staging", *_measure(folder))
    for name, pattern in _NOTES.items():
        for file in children(store.home / name):
            if re.fullmatch(pattern, file.name) and _is_inside(store, file) and file.is_file():
                yield Item(store, file, "note", *_measure(file))


def to_prune(items: Sequence[Item], older_than: float | None, max_size: int | None) -> list[Item]:
    """Debris always; then what is too old; then the least recently used, until the rest fits."""
    chosen = [item for item in items if item.kind in ("damaged", "staging")]
    total = 0
    for item in sorted((item for item in items if item.kind in ("entry", "note")), key=lambda item: item.age):
        total += item.size
        if (older_than is not None and item.age >= older_than) or (max_size is not None and total > max_size):
            chosen.append(item)
    return chosen


def remove(item: Item) -> None:
    """Raises OSError if the item stays."""
    with contextlib.suppress(FileNotFoundError):  # another process was quicker
        if item.kind == "note":
            item.path.unlink()
        elif item.kind == "staging":
            shutil.rmtree(item.path, ignore_errors=True)  # an orphaned compiler may still be writing
            if item.path.exists():
                shutil.rmtree(item.path)
        else:
            publish.withdraw(item.store, item.path)
            with contextlib.suppress(OSError):
                item.path.parent.rmdir()
