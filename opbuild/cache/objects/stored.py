"""Keeps each object in the cache, with the record of the files that its compile read.

One command can have several stored versions. A version is reused only if its record passes the same freshness check as
an entry's record. The stores in OPBUILD_PATH serve objects too, and are only read.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from opbuild.base.system import digest, records, stamps
from opbuild.cache.deps import folders, freshness
from opbuild.cache.deps.freshness import Record
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.deps.recorder import Dependencies, is_under
from opbuild.cache.deps.scanner import Scanner
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.workspace import CheckoutUse, Workspace
from opbuild.cache.store import layout, lock, publish, size_limit
from opbuild.cache.store.layout import MOST_TRIED, SHORT
from opbuild.cache.store.manifest import NEED_FAST_BUILD
from opbuild.errors import logger
from opbuild.toolchain.flags import flag_paths, options
from opbuild.toolchain.flags.options import Trait

_OBJECT, _NOTE = "unit.o", "read.json"


def _marks_for(bases: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each folder with a placeholder for keys and notes, longest folder first. No real path has its NUL."""
    marks = [(base, f"\0{number}") for number, base in enumerate(bases) if base]
    return sorted(marks, key=lambda pair: -len(pair[0]))


def _rebased(value: Any, replacements: Iterable[tuple[str, str]]) -> Any:
    """Return a copy of a JSON value in which each path's leading folder is replaced, by (old, new) pairs.

    Only a string's start is replaced. A path within a flag, as in -DDATA="/checkout/x", stays: the object may hold it.
    """
    text = json.dumps(value)
    for pair in replacements:
        before, after = (json.dumps(folder)[:-1] for folder in pair)
        # A quote within a string has a backslash before it, and the quote that opens a string has none.
        text = re.sub(rf'(?<!\\){re.escape(before)}(?=[/"])', after.replace("\\", r"\\"), text)
    return json.loads(text)


class StoredObjects:
    """The stored objects of one command. `inputs` are its source and flags, with real paths."""

    def __init__(self, workspace: Workspace, command: Command, inputs: BuildInputs) -> None:
        self._store, self._workspace, self._command, self._inputs = workspace.cache, workspace, command, inputs
        self._source, self._output = command.source, workspace.cwd / command.output
        named = [str(command.source), *flag_paths.paths_in(command.compiler)]
        self._marks = _marks_for(workspace.movable_folders(named))
        self._checkout = digest.for_value(str(workspace.home_of_paths or ""))
        self._has_debug_paths = options.any_has(Trait.HOLDS_PATHS, command.compiler)

        words = options.without(Trait.THREADS, command.compiler)
        words = tuple(flag_paths.rewritten(words, lambda path: str(_rebased(path, self._marks))))
        # The key has the folders' real paths too, as a command may reach a folder through a symlink or a variable.
        paths = [str(command.source), *(folder.path for folder in folders.for_search(folders.HEADER, inputs))]
        spelling = [command.input] if workspace.runs_in else []  # __FILE__ keeps the command's spelling
        programs = workspace.identity_of(command).digest
        self._key = digest.for_value(_rebased([words, paths + spelling, programs], self._marks))[:SHORT]
        self._folders = [store.home / "objects" / workspace.label / self._key for store in workspace.stores]
        self._folder = self._folders[0]  # the cache's, which alone is ever written

    def _start_of_name(self) -> str:
        """Return the name prefix of every version that was compiled from the source's current text."""
        return digest.for_file(self._source)[: SHORT // 2]

    def _versions_of_todays_source(self) -> list[Path]:
        versions = [version for folder in self._folders for version in layout.newest_first(folder, most=MOST_TRIED)]
        start = self._start_of_name() if versions else ""
        return [version for version in versions if version.name.startswith(start)]

    def _is_tied_to_its_checkout(self, dependencies: Dependencies) -> bool:
        checkout = self._workspace.checkout_use
        if checkout is CheckoutUse.TEMPORARY:
            return False
        return dependencies.holds_paths or (checkout is CheckoutUse.IN_USE and self._has_debug_paths)

    def _digest_of_versioned(self, dependencies: Dependencies) -> str:
        """Return a digest of the torch headers that the compile read. A patch changes these without a new version."""
        is_versioned = is_under(self._workspace.owners.versioned)
        return stamps.contents_digest(path for path in dependencies.listed if is_versioned(os.path.dirname(path)))

    def _dependencies_if_current(self, stored: dict[str, Any], scanner: Scanner) -> Dependencies | None:
        note = _rebased(stored, ((mark, base) for base, mark in self._marks))
        dependencies = Dependencies.from_json(note["dependencies"])
        if self._is_tied_to_its_checkout(dependencies) and note["base"] != self._checkout:
            return None
        if NEED_FAST_BUILD & dependencies.shortcuts and not self._workspace.lighter_headers:
            return None
        today = folders.for_search(folders.HEADER, self._inputs)
        has_changed = any(freshness.differences(Record.from_json(note["record"]), today, scanner))
        if has_changed or stamps.first_change(note["system"]):
            return None
        return dependencies if note.get("versioned") == self._digest_of_versioned(dependencies) else None

    def fetch(self) -> CommandResult | None:
        """Copy an up-to-date object to the command's output and return its result. Return None if there is none."""
        scanner = Scanner()
        for version in self._versions_of_todays_source():
            note = records.read(version / _NOTE)
            try:
                is_whole = note.pop("checksum", None) == digest.for_value(note)
                if is_whole and not (dependencies := self._dependencies_if_current(note, scanner)):
                    continue
                shutil.copyfile(version / _OBJECT, self._output)
                if is_whole and digest.for_file(self._output) == note["sha256"]:
                    printed = note.get("printed", "")
                    return CommandResult(self._command.words, printed, dependencies=dependencies, was_reused=True)
                is_damaged = True
            except OSError:  # the version was pruned just now, or the build folder is full
                is_damaged = not (version / _OBJECT).exists()
            self._output.unlink(missing_ok=True)
            if is_damaged and version.parent == self._folder:
                shutil.rmtree(version, ignore_errors=True)
        return None

    def lock(self, is_working: Callable[[], bool]) -> contextlib.AbstractContextManager[object]:
        """Return the lock that lets only one build at a time compile this command."""
        name = f"{self._workspace.label}-object-{self._key}"
        return lock.hold(self._store, self._source.name, name, is_working, is_per_object=True)

    def keep(self, record: Record, system: stamps.Stamps, dependencies: Dependencies, result: CommandResult) -> None:
        read = {"record": record, "dependencies": dependencies.to_json(), "base": self._checkout}
        try:
            read["versioned"] = self._digest_of_versioned(dependencies)
            note = _rebased(read | {"system": system}, self._marks)
            name = self._start_of_name() + digest.for_value([read, stamps.without_times(system)])[: SHORT // 2]
            note |= {"sha256": digest.for_file(self._output), "printed": result.printed}
            with publish.staging(self._store) as staging:
                os.mkdir(version := staging / "object")
                shutil.copyfile(self._output, version / _OBJECT)
                (version / _NOTE).write_text(json.dumps(note | {"checksum": digest.for_value(note)}))
                self._folder.mkdir(parents=True, exist_ok=True)
                version.rename(self._folder / name)
            size_limit.note_growth(self._store, self._folder / name)
        except OSError as error:  # another build stored it first, or the cache is full; the build can go on
            logger.info("the object of %s is not kept: %s", self._source, error)
