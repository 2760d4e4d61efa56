"""Makes temporary folders that every build tool can work in, and recognises the folders of dead processes."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.errors import logger

_PREFIX = "opbuild-build-"
_USUAL = ("/tmp", "/var/tmp", "/dev/shm")
_UNIQUE_NAME = re.compile(rf"(?:{_PREFIX})?([0-9a-f]{{8}})-([0-9]{{1,9}})-[0-9a-f]{{8}}")
_LONGEST_BUILD = 24 * 3600
_AMPLE_ROOM = 256 << 20  # bytes; a source that includes torch's headers can leave 100 MB of assembly

_lasting_folders: dict[int, Path] = {}  # keyed by pid, so that a forked child never removes its parent's folder


def _pid_namespace_id() -> str:
    """Return an id for this boot and pid namespace. Processes with equal ids can see each other's pids."""
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.urandom(4).hex()
    return hashlib.sha256(f"{boot}{namespace}".encode()).hexdigest()[:8]


def unique_name() -> str:
    return f"{_pid_namespace_id()}-{os.getpid()}-{os.urandom(4).hex()}"


def is_abandoned(folder: Path) -> bool:
    """Return whether the folder's creator has died: by its pid if that is visible here, or else by the folder's age."""
    if not (match := _UNIQUE_NAME.fullmatch(folder.name)):
        return False
    try:
        if match[1] != _pid_namespace_id():
            return time.time() - folder.lstat().st_mtime > _LONGEST_BUILD
        os.kill(int(match[2]), 0)
    except ProcessLookupError:
        return True
    except OSError:
        pass
    return False


def _free_bytes(parent: Path) -> int:
    try:
        return shutil.disk_usage(parent).free
    except OSError:
        return 0


def _parents(last_resorts: Sequence[Path | None]) -> list[Path]:
    """Return the candidate parent folders: first all with ample free space, in order, then the rest by free space."""
    named = [settings.path("TMPDIR"), *map(Path, _USUAL), *last_resorts]
    parents = dict.fromkeys(Path(os.path.realpath(parent)) for parent in named if parent)
    return sorted(parents, key=lambda parent: -min(_free_bytes(parent), _AMPLE_ROOM))


def _has_plain_name(parent: Path) -> bool:
    """Return whether the path is free of characters that ninja, the shell or nvcc treat specially, such as `$`."""
    return bool(re.fullmatch(r"[\w./+@%-]+", str(parent)))


def for_tools() -> Path | None:
    """Return the TMPDIR for compilers. The folder outlasts the build, because a compiler cache's server may too."""
    return next((p for p in _parents(()) if _has_plain_name(p) and os.access(p, os.W_OK | os.X_OK)), None)


def _try_to_make(folder: Path) -> Problem | None:
    """Make the folder, and check that it allows symlinks and running scripts. Return the problem, or None."""
    if not _has_plain_name(folder):
        return Problem(Kind.BAD_PATH, f"{folder.parent}: build tools cannot take its characters", "a plain TMPDIR")
    try:
        folder.mkdir(mode=0o700)
        (folder / "trial").write_text("room")
        (folder / "trial-link").symlink_to("trial")
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return Problem(Kind.NOEXEC, f"{folder.parent} is mounted noexec", str(folder.parent))
    except OSError as error:
        return diagnose.from_os_error(error, folder.parent)
    return None


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and is_abandoned(folder):
                shutil.rmtree(folder)


def _new_folder(last_resorts: Sequence[Path]) -> Path:
    problems = []
    # On a hardened host every temporary folder is noexec, and only the cache or the home folder will do.
    for parent in _parents([*last_resorts, settings.chosen_cache(), settings.path("HOME")]):
        folder = parent / f"{_PREFIX}{unique_name()}"
        problem = _try_to_make(folder)
        if not problem:
            _remove_abandoned(parent)
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        problems.append(problem)
        logger.info("not building in %s", problem)
    raise problems[0].error("there is no temporary folder to build in", found=problems)


@contextlib.contextmanager
def private_folder(*last_resorts: Path) -> Iterator[Path]:
    """Yield a new folder, and remove it later. No name is reused, as a killed build's compilers may still write."""
    folder = _new_folder(last_resorts)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def lasting_name(*last_resorts: Path) -> Path:
    """Return an unused name in a private folder that stays until this process exits."""
    folder = _lasting_folders.get(os.getpid())
    if not folder or not folder.is_dir():
        folder = _lasting_folders[os.getpid()] = _new_folder(last_resorts)
    return folder / os.urandom(8).hex()


@atexit.register
def _remove_lasting_folder() -> None:
    if folder := _lasting_folders.get(os.getpid()):
        shutil.rmtree(folder, ignore_errors=True)
