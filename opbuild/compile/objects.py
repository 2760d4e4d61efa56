"""Keeps a build's objects in the cache, so that an edit recompiles only the sources that it touches.

An object is kept under a digest of its command, its source and its compiler, with the record of what it looked for.
It is reused only if that record passes the same check as an entry's. No time and no earlier build folder counts.
"""

from __future__ import annotations

import contextlib
import json
import shutil
from pathlib import Path

from opbuild.compile.commands import Unit
from opbuild.compile.plan import Plan
from opbuild.compile.tracking.recording import Evidence
from opbuild.compile.tracking.tracker import Tracker
from opbuild.errors import logger
from opbuild.ops import digest, folders
from opbuild.ops.freshness import Record
from opbuild.store import publish, records, shelves, size_limit
from opbuild.store.layout import SHORT, Store

_OBJECT, _RECORD = "unit.o", "read.json"


def _records_in(kept: Path) -> list[Record]:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return [Record.from_json(records.read(kept / _RECORD)["record"])]
    return []


class ObjectCache:
    """The stored objects that one build, which works in `folder`, may take and add to."""

    def __init__(self, plan: Plan, store: Store, folder: Path, tracker: Tracker) -> None:
        self._plan, self._store, self._folder, self._tracker = plan, store, folder, tracker
        self._tools = plan.tools_inputs

    def _shelf(self, unit: Unit) -> Path:
        # The folders count by their real paths too, as a command may name them through links.
        paths = [folder.path for folder in folders.of(folders.HEADER, self._tracker.inputs_of(unit))]
        key = digest.of_value([unit.compiler, str(unit.source), paths, digest.of_file(unit.source), self._tools])
        return self._store.home / "objects" / self._plan.op / key[:SHORT]

    def reuse(self, unit: Unit) -> Evidence | None:
        """Put a current object in the place of the unit's output and return what it read, or else return None."""
        output = self._folder / unit.output
        for kept in shelves.candidates(self._shelf(unit), self._tracker.digests_for(unit)):
            with contextlib.suppress(OSError, LookupError, TypeError, ValueError):  # damaged, or pruned just now
                note = records.read(kept / _RECORD)
                is_whole = kept.name == digest.of_value([note["record"], note["evidence"]])[:SHORT]
                if is_whole and self._tracker.is_current(unit, Record.from_json(note["record"])):
                    shutil.copyfile(kept / _OBJECT, output)
                    if digest.of_file(output) == note["sha256"]:
                        return Evidence.from_json(note["evidence"])
                    shutil.rmtree(kept, ignore_errors=True)
            output.unlink(missing_ok=True)
        return None

    def keep(self, unit: Unit, record: Record, evidence: Evidence) -> None:
        output, read = self._folder / unit.output, {"record": record, "evidence": evidence.to_json()}
        try:
            with publish.staging(self._store) as staging:
                folder, shelf = staging / "object", self._shelf(unit)
                folder.mkdir()
                shutil.copyfile(output, folder / _OBJECT)
                (folder / _RECORD).write_text(json.dumps(read | {"sha256": digest.of_file(output)}))
                shelf.mkdir(parents=True, exist_ok=True)
                kept = shelf / digest.of_value(list(read.values()))[:SHORT]
                if not kept.exists():  # or the index has lost it
                    folder.rename(kept)
            shelves.note(kept, _records_in)
            size_limit.note_growth(self._store, kept)
        except OSError as error:  # another builder was quicker, or the cache is full: this only saves work
            logger.info("the object of %s is not kept: %s", unit.source, error)
