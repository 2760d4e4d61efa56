"""Private staging folders, and the rename that turns one into an entry. Correctness rests on this alone."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from opbuild import digest
from opbuild.errors import logger
from opbuild.manifest import Foreign, Manifest, Unreadable
from opbuild.store.layout import SHORT, Entry, Store, read_entry

STAGING_NAME = re.compile(r"([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")
_LONGEST_BUILD = 24 * 3600


def _process_space() -> str:
    """Equal in two processes only if each can see whether the other's pid is alive."""
    try:
        return digest.of_value([Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")])[
            :8
        ]
    except OSError:
        return os.urandom(4).hex()


def unique_name() -> str:
    return f"{_process_space()}-{os.getpid()}-{os.urandom(4).hex()}"


def is_abandoned(folder: Path) -> bool:
    """Locks may do nothing, so this goes by the owner's pid on its own host, and by age from elsewhere."""
    if not (match := STAGING_NAME.fullmatch(folder.name)):
        return False
    try:
        if time.time() - folder.lstat().st_mtime > _LONGEST_BUILD:
            return True
        if match[1] == _process_space():
            os.kill(int(match[2]), 0)
    except ProcessLookupError:
        return True
    except OSError:
        pass
    return False


@contextlib.contextmanager
def staging(store: Store) -> Iterator[Path]:
    """Never reused: the compilers of a killed builder may write to theirs for a long time."""
    folder = store.home / "staging" / unique_name()
    folder.mkdir(parents=True)  # with the user's umask, unlike mkdtemp, so that a team can share a cache
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_note(path: Path, value: object) -> None:
    """Replace a small record at once. Notes only save work, so one that cannot be written is let go."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(exist_ok=True)
        temporary.write_text(json.dumps(value))
        temporary.replace(path)
    except OSError as error:
        logger.info("cannot write %s: %s", path, error)
        with contextlib.suppress(OSError):
            temporary.unlink()


def withdraw(store: Store, folder: Path) -> None:
    """Remove an entry by one rename, so that nobody sees half of it."""
    with staging(store) as trash:
        folder.rename(trash / "withdrawn")


def publish(store: Store, built: Path, manifest: Manifest) -> Entry:
    """Move the folder `built` into the store. Returns a whole entry with this very library."""
    shelf = store.shelf(manifest.op, manifest.cpu_target, manifest.source_digest)
    name = manifest.key[:SHORT]
    for _ in range(16):
        folder = shelf / name
        try:
            shelf.mkdir(parents=True, exist_ok=True)
            built.rename(folder)
            return Entry(folder, store.origin, manifest)
        except (FileNotFoundError, FileExistsError) as error:
            if not error.filename2:
                continue  # a prune took the empty shelf
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.ESTALE):
                raise
        try:
            winner = read_entry(folder, store.origin)
            winner.verify()
            if winner.manifest == manifest:
                return winner
        except Foreign:
            pass
        except Unreadable:
            # An NFS client may not see the winner's files yet. That is no damage, so the entry stays.
            with contextlib.suppress(OSError):
                if not folder.is_dir() or os.listdir(folder):
                    withdraw(store, folder)
                    continue
        name = digest.of_value(name)[:SHORT]  # the name is taken for good: use the next in a fixed series
    raise OSError(errno.EEXIST, "no name is free", str(shelf))
