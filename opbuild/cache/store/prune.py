"""Lists and prunes a cache. A file or folder is removed only if its name and contents show that opbuild wrote it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opbuild.base.system import scratch
from opbuild.cache.store import manifest, publish
from opbuild.cache.store.layout import HEX_NAME, Store, children
from opbuild.cache.store.manifest import Foreign, Manifest, Unreadable

_DEBRIS = ("damaged", "staging")
_NOTES = {"logs": r"\w+-[0-9a-f]{16}\.log", "limits": r"\w+-[0-9a-f]{16}\.json", "locks": r"\w+-[0-9a-f]{16}\.failed"}
_NOTES["costs"] = r"[\w.-]+-[0-9a-f]{16}\.json"
# Folders that later builds can reuse: the item's kind, a glob for the folders, and the files allowed in each folder.
_REUSABLE = {
    "object": ("objects/*/*/*", {"unit.o", "read.json"}),
    "source": ("inline/*/*", {"main.cpp", "cuda.cu"}),
    "files": ("files/*/*", None),  # extra outputs of an op's flags, which may have any names
}


@dataclass(frozen=True)
class Item:
    """One file or folder in a cache. Every item can be listed, and every item that is not "foreign" can be removed."""

    store: Store
    path: Path
    kind: str  # "entry", "damaged", "foreign", "staging" (abandoned), "note", "object", "header", "source" or "files"
    size: int  # bytes on the disk
    age: float  # seconds since the last write, or since the last read if the file system records reads
    manifest: Manifest | None = None
    problem: str = ""

    @property
    def op(self) -> str | None:
        """Return the name of the op that the item belongs to, taken from the item's path, or None."""
        area, *rest = self.path.relative_to(self.store.root).parts[1:] or ("",)
        if area in _NOTES:
            return rest[0].rpartition("-")[0]
        return rest[0] if area in ("ops", "objects", "inline", "files") else None


def _is_inside(store: Store, path: Path) -> bool:
    """Return whether the path really lies inside the store, with no symlink on the way."""
    inner, home = str(path), str(store.home)
    while len(inner) > len(home):
        if os.path.islink(inner):
            return False
        inner = os.path.dirname(inner)
    return True


def _measure(path: Path) -> tuple[int, float]:
    """Return the bytes that a file or a tree takes on the disk, and the seconds since it was last used."""
    size, last_use, waiting = 0, 0.0, [str(path)]
    for each in waiting:  # the loop appends to this list
        with contextlib.suppress(OSError):  # another process may be pruning
            status = os.lstat(each)
            is_folder = stat.S_ISDIR(status.st_mode)
            # Some file systems report a new file's blocks only after a delay, so its length counts too.
            size += max(status.st_blocks * 512, 0 if is_folder else status.st_size)
            # A load reads the library and writes nothing, so the access time is the only sign of use.
            last_read = status.st_atime if each.endswith((".so", ".o", ".cpp", ".cu")) else 0
            last_use = max(last_use, status.st_mtime, last_read)
            if is_folder:
                waiting += (f"{each}/{name}" for name in os.listdir(each))
    return size, max(0.0, time.time() - last_use)


def size_on_disk(path: Path) -> int:
    return _measure(path)[0]


def _entry(store: Store, folder: Path) -> Item:
    size, age = _measure(folder)
    library = folder / f"{folder.parts[-4]}.so"
    is_ours = _is_inside(store, folder) and folder.is_dir()
    if not is_ours or {child.name for child in children(folder)} - {library.name, manifest.FILE_NAME}:
        return Item(store, folder, "foreign", size, age, problem="it holds files that opbuild did not write")
    try:
        record = manifest.read(folder)
        # Only a load verifies the checksum: reading the library here would make the entry look recently used.
        if not library.is_file() or os.path.getsize(library) != record.library_size:
            raise Unreadable("its library is missing or has the wrong size")
    except (Unreadable, OSError) as error:
        kind = "foreign" if isinstance(error, Foreign) else "damaged"
        return Item(store, folder, kind, size, age, problem=str(error))
    return Item(store, folder, "entry", size, age, record)


def entries(store: Store) -> Iterator[Item]:
    yield from (_entry(store, folder) for folder in store.folders())
    for folder in store.other_formats():
        yield Item(store, folder, "foreign", *_measure(folder), problem="a format that this opbuild does not read")


def headers(store: Store) -> Iterator[Item]:
    """Yield the folders of the precompiled headers, and the notes beside them."""
    for path in children(store.headers):
        is_ours = path.is_file() if path.suffix == ".json" else not path.suffix and (path / "opening.h").is_file()
        if is_ours and HEX_NAME.fullmatch(path.stem) and _is_inside(store, path):
            yield Item(store, path, "header", *_measure(path))


def _reusable(store: Store, kind: str) -> Iterator[Item]:
    pattern, names = _REUSABLE[kind]
    for folder in sorted(store.home.glob(pattern)):
        has_only_ours = names is None or {child.name for child in children(folder)} <= names
        if HEX_NAME.fullmatch(folder.name) and has_only_ours and _is_inside(store, folder) and folder.is_dir():
            yield Item(store, folder, kind, *_measure(folder))


def objects(store: Store) -> Iterator[Item]:
    return _reusable(store, "object")


def leftovers(store: Store) -> Iterator[Item]:
    """Yield every item that is not an entry. Skip lock files: unlinking a lock would let two processes hold it."""
    for folder in children(store.home / "staging"):
        if scratch.is_abandoned(folder) and _is_inside(store, folder) and folder.is_dir():
            yield Item(store, folder, "staging", *_measure(folder))
    for kind in _REUSABLE:
        yield from _reusable(store, kind)
    yield from headers(store)
    for name, pattern in _NOTES.items():
        for file in children(store.home / name):
            if re.fullmatch(pattern, file.name) and _is_inside(store, file) and file.is_file():
                yield Item(store, file, "note", *_measure(file))


def to_prune(items: Sequence[Item], older_than: float | None, max_size: int | None) -> list[Item]:
    """Choose the items to remove: debris, items that are too old, and the least recently used beyond `max_size`."""
    chosen = [item for item in items if item.kind in _DEBRIS]
    kept = 0
    for item in sorted((item for item in items if item.kind not in (*_DEBRIS, "foreign")), key=lambda item: item.age):
        is_too_old = older_than is not None and item.age >= older_than
        if is_too_old or (max_size is not None and kept + item.size > max_size):
            chosen.append(item)
        else:
            kept += item.size
    return chosen


def remove(item: Item) -> None:
    """Remove an item, and its bucket if that is left empty. Raise OSError if the item stays."""
    with contextlib.suppress(FileNotFoundError):  # another process has removed the item first
        item.store.size_note.unlink(missing_ok=True)
        if item.kind == "staging":
            shutil.rmtree(item.path, ignore_errors=True)  # an orphaned compiler may still be writing
            if item.path.exists():
                shutil.rmtree(item.path)
        elif item.path.suffix:
            item.path.unlink()
        else:
            publish.withdraw(item.store, item.path)
            item.path.with_suffix(".prebuilt").unlink(missing_ok=True)  # a marker file that earlier releases wrote
            with contextlib.suppress(OSError):
                if HEX_NAME.fullmatch(item.path.parent.name):
                    item.path.parent.rmdir()


def remove_until(items: Iterable[Item], size: int, limit: float) -> int:
    """Remove items, in order, until the total `size` has dropped to `limit`. Return the size that is left."""
    for item in items:
        if size > limit:
            with contextlib.suppress(OSError):  # the item may belong to another user
                remove(item)
                size -= item.size
    return size
