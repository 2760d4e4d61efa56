"""Records which files one compile or one build has read, and notices files that change while the tools run."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Sequence

from opbuild.base.system import stamps
from opbuild.cache.deps import folders, scanner
from opbuild.cache.deps.folders import HEADER
from opbuild.cache.deps.freshness import Record
from opbuild.cache.deps.include_names import IncludeNames
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.deps.recorder import Dependencies, Files, Owners, Recorder
from opbuild.toolchain.flags import flag_paths, options
from opbuild.toolchain.flags.options import Trait


def _signature(status: os.stat_result | None) -> object:
    """Return a value that changes on any write, even of equal bytes: a compiler may have read a half-written file."""
    if not status or stat.S_ISDIR(status.st_mode):
        return status and status.st_ino
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _symlinks_along(paths: Iterable[str]) -> dict[str, object]:
    """Return the signature of each symlink along these paths, to detect a link that is switched away and back."""
    links: dict[str, object] = {}
    waiting, seen = list(paths), set[str]()
    for path in waiting:  # the loop appends to this list
        if path not in seen:
            seen.add(path)
            waiting.append(os.path.dirname(path))
            try:
                target = os.readlink(path)
                links[path] = _signature(os.lstat(path))
            except (OSError, ValueError):
                continue
            waiting.append(os.path.join(os.path.realpath(os.path.dirname(path)), target))
    return links


def named_in(flags: Sequence[str]) -> Dependencies:
    """Return the files that these flags name, since a depfile or a linker's trace may leave them out."""
    names = IncludeNames(searched=set(flag_paths.other_files_in(flags)))
    names.unlisted |= names.searched
    for path in flag_paths.paths_in(flags):
        if not path.is_folder:
            endings = ("", *scanner.PRECOMPILED) if path.option in options.having(Trait.HEADER) else ("",)
            spellings = {(os.path.basename(path) if os.path.isabs(path) else path) + end for end in endings}
            (names.beside if os.path.isabs(path) else names.searched).update(spellings)
            names.unlisted |= spellings
    return Dependencies(from_flags=names)


class Tracker:
    """A watcher of one op's files. Create it and call `look_ahead` before the tools start."""

    def __init__(self, inputs: BuildInputs, owners: Owners) -> None:
        self._inputs, self._scanner, self._started = inputs, scanner.Scanner(), time.time()
        named = (each for kind in folders.KINDS for each in folders.for_search(kind, inputs) if each.place is not None)
        self.files = Files(self._scanner, owners, [each.path for each in named])
        self._seen_before: frozenset[str] = frozenset()
        self._links: dict[str, object] = {}

    def _follow(self, kind: str, dependencies: Dependencies, *, all_are_read: bool) -> Recorder:
        recorder = Recorder(kind, folders.for_search(kind, self._inputs), self.files, all_are_read=all_are_read)
        recorder.take(dependencies, map(str, self._inputs.all_sources if kind == HEADER else ()))
        return recorder

    def look_ahead(self, kind: str, from_flags: Dependencies) -> None:
        """Note the state of every file that the sources and the flags can reach, for `changes` to compare with."""
        self._follow(kind, from_flags, all_are_read=True)
        self._seen_before = frozenset(self._scanner.statuses)
        self._links = _symlinks_along(path for path, status in self._scanner.statuses.items() if status)

    def record(self, kind: str, dependencies: Dependencies, *, all_are_read: bool = False) -> Record:
        return self._follow(kind, dependencies, all_are_read=all_are_read).record()

    def system_stamps(self, dependencies: Dependencies) -> stamps.Stamps:
        """Stamp the system files that were read, and the system paths that __has_include tests may have tried."""
        read = (path for path in dependencies.listed if not scanner.is_shared_library(path))
        tested = (f"{folder}/{name}" for folder in dependencies.folders for name in dependencies.tested)
        paths = list(filter(self.files.is_system_file, (*read, *tested)))
        for path in paths:
            self._scanner.status(path)  # makes `changes` watch this path too
        return stamps.take(paths)

    def _is_newer_than_the_start(self, path: str) -> bool:
        """Return whether a file that `look_ahead` missed has changed since the start. A future ctime is clock skew."""
        times = (status.st_ctime for status in (stamps.status_of(path), os.lstat(path)) if status)
        return any(self._started <= changed <= time.time() for changed in times)

    def changes(self) -> list[str]:
        """Return the files that have been written, have appeared or have gone since the start."""
        links_now = _symlinks_along(self._links)
        changed = [link for link, signature in self._links.items() if links_now.get(link) != signature]
        for path, status in self._scanner.statuses.items():
            if _signature(stamps.status_of(path)) != _signature(status):
                changed.append(path)
            elif path not in self._seen_before and status and not stat.S_ISDIR(status.st_mode):
                changed += [path] if not self.files.is_versioned(path) and self._is_newer_than_the_start(path) else []
        for folder, before in self._scanner.listings.items():
            appeared_or_gone = (before or frozenset()) ^ (scanner.listing_of(folder) or frozenset())
            changed += [f"{folder}/{name}" for name in appeared_or_gone & self._scanner.first_parts]
        return changed
