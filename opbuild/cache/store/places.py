"""Finds the stores to read and to write, and refuses a default cache that other users could put code into."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from opbuild.base import settings
from opbuild.cache.store.layout import HOME, Origin, Store
from opbuild.errors import OpBuildError, logger

WHEEL = Store(Path(__file__).parents[2] / "prebuilt", Origin.WHEEL)

_own_temporary: list[Path] = []  # a temporary cache for this process alone, made only if no other cache is writable


def _is_private_group(gid: int) -> bool:
    """Return whether the user is this group's only member. Many systems make such a group, and let it write."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def why_unsafe(base: Path, root: Path) -> str:
    """Return how another user could change the files in `root`, or "". Like sshd, check only from `base` down."""
    chain = [root / HOME, root, *root.parents]
    for folder in reversed(chain[: chain.index(base) + 1]):
        try:
            link, status = folder.lstat(), folder.stat()
        except OSError:
            return ""  # a missing folder holds no code
        if folder != base and not {link.st_uid, status.st_uid} <= {0, os.geteuid()}:
            return f"{folder} belongs to another user"
        open_to_others = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
        )
        # In a sticky folder such as /tmp, other users can add files but cannot replace our files.
        if open_to_others and not (status.st_mode & stat.S_ISVTX and folder in root.parents):
            return f"other users can write to {folder}"
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return ""  # no other user can enter this folder, so everything below it is safe
    return ""


def _candidates() -> list[tuple[Path, Path | None]]:
    """Return each cache folder with its `base` for `why_unsafe`. None skips the check, as for a user's own choice."""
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
    """Return the caches that are safe to read, in order, and the reason for refusing each other cache."""
    stores, refusals = [], []
    for root, base in _candidates():
        if base and (reason := why_unsafe(base, root)):
            refusals.append(f"{root} is not used: {reason}")
        else:
            stores.append(Store(root, Origin.CACHE))
    return stores, refusals


def readable(package_store: Path | None = None) -> list[Store]:
    """Return the stores to search, in order. `package_store` replaces opbuild's own store for another package's op."""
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
    """Return a message for each folder in OPBUILD_PATH that is not a store, and for each unsafe cache."""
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
        # Check before and after making the folder, because another user may create it in between.
        for folder in () if why_unsafe(base, root) else (base, root.parent, root):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if reason := why_unsafe(base, root):
            raise PermissionError(0, reason)
    prepare(store := Store(root, Origin.CACHE))
    return store


def writable() -> Store:
    """Return the first writable cache. If there is none, make a temporary cache for this process alone."""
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
