"""Finds which stores there are, and which of them can be trusted with code."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from opbuild.base import settings
from opbuild.cache.store.layout import HOME, Origin, Store
from opbuild.errors import OpBuildError, logger

WHEEL = Store(Path(__file__).parents[2] / "prebuilt", Origin.WHEEL)

_own_temporary: list[Path] = []  # this process's last resort, once made


def _private_group(gid: int) -> bool:
    """Return whether this group is the user's alone.

    Many systems give each user a group of their own, and a umask that lets that group write.
    """
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def why_unsafe(base: Path, root: Path) -> str:
    """Return how another user could change what lies in `root`, or nothing.

    Like sshd, this looks from `base` down only.
    """
    chain = [root / HOME, root, *root.parents]
    for folder in reversed(chain[: chain.index(base) + 1]):
        try:
            link, status = folder.lstat(), folder.stat()
        except OSError:
            return ""  # what is missing holds no code
        if folder != base and not {link.st_uid, status.st_uid} <= {0, os.geteuid()}:
            return f"{folder} belongs to another user"
        open_to_others = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _private_group(status.st_gid)
        )
        # In a sticky folder, others can add names but not replace ours.
        if open_to_others and not (status.st_mode & stat.S_ISVTX and folder in root.parents):
            return f"other users can write to {folder}"
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return ""  # nobody else gets further than this
    return ""


def _candidates() -> list[tuple[Path, Path | None]]:
    """Return each cache folder with the base of its safety check. A folder that the user names is their choice."""
    found: list[tuple[Path, Path | None]] = []
    home = Path(os.path.expanduser("~"))
    if chosen := settings.chosen_cache():
        found.append((chosen, None))
    elif xdg := settings.path("XDG_CACHE_HOME"):
        found.append((xdg / "opbuild", xdg))
    elif home.is_absolute():
        found.append((home / ".cache" / "opbuild", home))
    temporary = settings.path("TMPDIR") or Path("/tmp")
    return [*found, (temporary / f"opbuild-{os.geteuid()}", temporary), *((p, None) for p in _own_temporary)]


def caches() -> tuple[list[Store], list[str]]:
    """Return the cache folders that may be read, in order, and why any other may not."""
    stores, refusals = [], []
    for root, base in _candidates():
        if base and (reason := why_unsafe(base, root)):
            refusals.append(f"{root} is not used: {reason}")
        else:
            stores.append(Store(root, Origin.CACHE))
    return stores, refusals


def readable(package_store: Path | None = None) -> list[Store]:
    """Return the stores to look in, in order. `package_store` is that of the package that a user's op belongs to."""
    return [
        Store(package_store, Origin.WHEEL) if package_store else WHEEL,
        *(Store(root, Origin.PREBUILT) for root in settings.read_only_stores()),
        *caches()[0],
    ]


def why_not_a_store(store: Store) -> str:
    if os.path.isdir(store.home) or store.other_formats():
        return ""
    return "it holds no store" if os.path.isdir(store.root) else "there is no such folder"


def problems() -> list[str]:
    """Return what is wrong with the stores that the settings name, and with the caches."""
    named = (Store(root, Origin.PREBUILT) for root in settings.read_only_stores())
    absent = [(store.root, reason) for store in named if (reason := why_not_a_store(store))]
    return [*(f"OPBUILD_PATH names {root}, which is not a store: {reason}" for root, reason in absent), *caches()[1]]


def prepare(store: Store) -> None:
    """Make a store's working folders, or raise OSError."""
    for name in ("ops", "staging", "locks"):
        (store.home / name).mkdir(parents=True, exist_ok=True)
        if not os.access(store.home / name, os.W_OK | os.X_OK):
            raise PermissionError(0, "it is read-only")
    if os.statvfs(store.home).f_flag & os.ST_NOEXEC:
        raise PermissionError(0, "it is mounted noexec")


def _prepared(root: Path, base: Path | None) -> Store:
    if base:
        # Checked again once it exists, as another user may have made it in between.
        for folder in () if why_unsafe(base, root) else (base, root.parent, root):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if reason := why_unsafe(base, root):
            raise PermissionError(0, reason)
    prepare(store := Store(root, Origin.CACHE))
    return store


def writable() -> Store:
    """Return the first cache that can be written. If none can, a temporary one for this process alone."""
    import tempfile

    candidates = _candidates()
    refusals = [] if len(candidates) - len(_own_temporary) > 1 else ["there is no home folder"]
    for root, base in [*candidates, (None, None)]:
        try:
            if root is None:
                _own_temporary.append(root := Path(tempfile.mkdtemp(prefix="opbuild-")))
            store = _prepared(root, base)
        except OSError as error:
            refusals.append(f"{root or 'a temporary folder'} cannot be used: {error.strerror}")
            continue
        if refusals:
            logger.warning("opbuild: building in %s, because %s; set OPBUILD_CACHE_DIR to choose", root, refusals[0])
        return store
    raise OpBuildError("there is nowhere to build", "a writable folder", refusals, "set OPBUILD_CACHE_DIR")
