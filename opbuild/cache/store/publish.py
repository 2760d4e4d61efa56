"""Stages an entry in a private folder, and publishes it by one rename. Correctness rests on that rename, not on locks.

The file system need only support folders, files and rename.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from opbuild.base.system import digest, scratch
from opbuild.cache.store import manifest
from opbuild.cache.store.layout import SHORT, Entry, Store, read_entry
from opbuild.cache.store.manifest import Foreign, Manifest, Unreadable

_MOST_TRIES = 1000


@contextlib.contextmanager
def staging(store: Store) -> Iterator[Path]:
    folder = store.home / "staging" / scratch.unique_name()
    folder.mkdir(parents=True)  # with the user's umask, unlike mkdtemp, so that a team can share a cache
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staged(store: Store, library: Path, record: Manifest) -> Iterator[Entry]:
    """Yield a complete entry in the store's staging folder, where no search can see it yet."""
    with staging(store) as folder:
        entry = Entry(folder / "entry", store.origin, record)
        entry.folder.mkdir()
        shutil.copyfile(library, entry.library)
        with contextlib.suppress(OSError):  # some file systems have no modes
            shutil.copymode(library, entry.library)
        (entry.folder / manifest.FILE_NAME).write_text(manifest.dumps(record))
        yield entry


def withdraw(store: Store, folder: Path) -> None:
    """Remove an entry by one rename, so that no process sees a half-removed entry."""
    with staging(store) as trash:
        folder.rename(trash / "withdrawn")


def _identity(record: Manifest) -> Manifest:
    """Return the manifest without the fields that may differ between equal builds, such as the checksum under -g."""
    provenance = record.provenance and record.provenance.timeless
    code = record.code_sha256 if provenance and provenance.untracked else None
    return record._replace(library_sha256="", library_size=0, code_sha256=code, provenance=provenance)


def publish(store: Store, built: Entry, unopenable: Collection[Path] = ()) -> Entry:
    """Move a staged entry into the store and return it, or return an equal stored entry that is not `unopenable`."""
    record = _identity(built.manifest)
    bucket = store.bucket(record.op, record.cpu_target, record.source_digest)
    name = digest.for_value([record.key, record.looked_for, record.provenance, record.code_sha256])[:SHORT]
    for _ in range(_MOST_TRIES):
        folder = bucket / name
        try:
            bucket.mkdir(parents=True, exist_ok=True)
            built.folder.rename(folder)
            return built._replace(folder=folder)
        except (FileNotFoundError, FileExistsError) as error:
            if not error.filename2:
                continue  # a concurrent prune removed the empty bucket
            if not built.folder.exists():
                raise
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.ESTALE):
                raise
        try:
            winner = read_entry(folder, store.origin)
            winner.verify()
            if _identity(winner.manifest) == record and folder not in unopenable:
                with contextlib.suppress(OSError):  # the entry may belong to another user
                    make_newest(winner)
                return winner
        except Foreign:
            pass
        except Unreadable:
            # An NFS client may see the winner's folder as empty for a while. So withdraw only a folder that has files.
            with contextlib.suppress(OSError):
                if not folder.is_dir() or os.listdir(folder):
                    withdraw(store, folder)
                    continue
        name = digest.for_value(name)[:SHORT]  # this name stays taken, so try the next in a fixed series
    raise OSError(errno.EEXIST, "no name is free", str(bucket))


def make_newest(entry: Entry) -> None:
    """Touch the entry's manifest, so that a load prefers this entry to equally good entries."""
    own, records = entry.folder / manifest.FILE_NAME, entry.folder.parent.glob(f"*/{manifest.FILE_NAME}")
    if any(record.stat().st_mtime >= own.stat().st_mtime for record in records if record != own):
        os.utime(own)
