"""Keeps a build's objects in the cache, so that an edit recompiles only the sources that it touches.

An object is kept under a digest of its command, its source and its compiler, with the list of the files that it read.
It is reused only if each of those has the same contents today. No time and no earlier build folder counts.
"""

from __future__ import annotations

import contextlib
import json
import shutil
from pathlib import Path

from opbuild.compile.commands import Unit
from opbuild.compile.plan import Plan
from opbuild.errors import logger
from opbuild.ops import digest
from opbuild.ops.dependencies import Dependency, SearchFolders
from opbuild.probe import tools
from opbuild.store import publish, records
from opbuild.store.layout import SHORT, Store, children

_OBJECT, _RECORD = "unit.o", "read.json"


class ObjectCache:
    """The stored objects that one build, which works in `folder`, may take and add to."""

    def __init__(self, plan: Plan, store: Store, folder: Path) -> None:
        self._plan, self._store, self._folder = plan, store, folder
        self._today = SearchFolders(plan.inputs)
        self._tools = {name: value for name, value in plan.key_inputs.items() if name != "sources"}
        # A wrapper may spoil code without a trace in the macros, and its objects must not outlive it.
        self._tools["programs"] = tools.file_identity(plan.command)

    def _shelf(self, unit: Unit, source_digest: str) -> Path:
        # The folders count by their real paths too, as a command may name them through links.
        paths = [str(path) for path in (unit.source, *self._plan.inputs.include_dirs)]
        command = [word for word in unit.command if word not in (unit.output, unit.depfile)]
        key = digest.of_value([command, paths, source_digest, self._tools])
        return self._store.home / "objects" / self._plan.op / key[:SHORT]

    def _is_current(self, read: tuple[Dependency, ...]) -> bool:
        return self._today.all_present(read) and not self._today.first_change(read, may_be_absent=False)

    def reuse(self, unit: Unit, source_digest: str) -> tuple[Dependency, ...] | None:
        """Put a current object in the place of the unit's output and return what it read, or else return None."""
        output = self._folder / unit.output
        for kept in children(self._shelf(unit, source_digest)):
            with contextlib.suppress(OSError, LookupError, TypeError, ValueError):  # damaged, or pruned just now
                record = records.read(kept / _RECORD)
                read = tuple(map(Dependency.from_json, record["read"]))
                is_whole = kept.name == digest.of_value(read)[:SHORT]
                if is_whole and self._is_current(read):
                    shutil.copyfile(kept / _OBJECT, output)
                    if digest.of_file(output) == record["sha256"]:
                        return read
                    shutil.rmtree(kept, ignore_errors=True)
            output.unlink(missing_ok=True)
        return None

    def keep(self, unit: Unit, source_digest: str, read: tuple[Dependency, ...]) -> None:
        if self._store.origin.is_shipped:
            return
        output, shelf = self._folder / unit.output, self._shelf(unit, source_digest)
        try:
            with publish.staging(self._store) as staging:
                folder = staging / "object"
                folder.mkdir()
                shutil.copyfile(output, folder / _OBJECT)
                (folder / _RECORD).write_text(json.dumps({"read": read, "sha256": digest.of_file(output)}))
                shelf.mkdir(parents=True, exist_ok=True)
                folder.rename(shelf / digest.of_value(read)[:SHORT])
        except OSError as error:  # another builder was quicker, or the cache is full: this only saves work
            logger.info("the object of %s is not kept: %s", unit.source, error)
