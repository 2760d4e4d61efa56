"""Finds out what a build of a user's op read, and keeps its objects, so that an edit recompiles only what it touches.

An object is kept under a digest of its source, its flags and its compiler, with the list of the files that it read.
It is reused only if each of those has the same contents today. No time and no earlier build folder counts.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbuild.compile.workspace import LINKED, REUSED, Workspace, is_cuda
from opbuild.errors import OpBuildError, logger
from opbuild.ops import digest, flags
from opbuild.ops.dependencies import HEADER, LIBRARY, Dependency, SearchFolders
from opbuild.store import notes, publish
from opbuild.store.layout import SHORT, Store, children

_OBJECT, _RECORD = "unit.o", "read.json"


def listed_in_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule in make's syntax, as compilers write it."""
    rule = re.split(r"(?<!\\)\n", text.lstrip(), maxsplit=1)[0].replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ #:]|\S)+", rule)
    return [re.sub(r"\\([ #:])|\$(\$)", r"\1\2", word) for word in words]


def listed_by_linker(text: str) -> Iterator[str]:
    """The files in the trace of GNU ld, gold, lld or mold."""
    for line in text.splitlines():
        line = line.removeprefix("trace: ")
        # A file stands alone, or as "-lf (FILE)", "(FILE)member" or "FILE(member)".
        spellings = (line, *re.findall(r"^(?:-l\S+ )?\((.*)\)", line), line.rpartition("(")[0])
        path = next((each for each in spellings if os.path.isabs(each) and os.path.isfile(each)), None)
        if path:
            yield path


class Objects:
    """The objects of one build. Making this puts those that can be reused where the compiler's launcher takes them."""

    def __init__(self, layout: Workspace, store: Store) -> None:
        self._layout, self._plan = layout, layout.plan
        self._store = store if store.origin == "cache" else None  # a folder that is to be shipped gets none
        self._started = time.time()
        self._source_digests = [digest.of_file(source) for source in self._plan.sources]
        self._read: dict[str, tuple[Dependency, ...]] = {}  # by unit
        today = SearchFolders(self._plan.inputs)
        for number, unit in enumerate(layout.units):
            if self._store and (read := self._reuse(self._shelf(self._store, number), unit, today)) is not None:
                self._read[unit] = read
        self.reused = frozenset(self._read)

    def _shelf(self, store: Store, number: int) -> Path:
        plan, source = self._plan, self._plan.sources[number]
        # The paths count, since they are in the object. nvcc also names symbols after the unit.
        own_flags = [number, plan.nvcc_flags] if is_cuda(source) else plan.cxx_flags
        tools = {name: value for name, value in plan.key_inputs.items() if name != "sources"}
        folders = list(map(str, plan.inputs.include_dirs))
        key = digest.of_value([str(source), self._source_digests[number], own_flags, folders, tools])
        return store.home / "objects" / plan.op / key[:SHORT]

    def _reuse(self, shelf: Path, unit: str, today: SearchFolders) -> tuple[Dependency, ...] | None:
        waiting = self._layout.folder / REUSED / unit
        for folder in children(shelf):
            with contextlib.suppress(OSError, LookupError, TypeError, ValueError):  # damaged, or pruned just now
                record = notes.read(folder / _RECORD)
                read = tuple(map(Dependency.from_json, record["read"]))
                is_whole = folder.name == digest.of_value(read)[:SHORT]
                if is_whole and today.all_present(read) and not today.first_change(read, may_be_absent=False):
                    shutil.copyfile(folder / _OBJECT, waiting)
                    if digest.of_file(waiting) == record["sha256"]:
                        return read
                    shutil.rmtree(folder, ignore_errors=True)
            waiting.unlink(missing_ok=True)
        return None

    def _changed_meanwhile(self, path: str) -> OpBuildError:
        return OpBuildError(f"the sources of {self._plan.op} changed while it was built", found=path, fix="run again")

    def _record(self, kind: str, paths: Iterable[str], today: SearchFolders) -> tuple[Dependency, ...]:
        """The contents are read only now, so a file that was written since the build began proves nothing."""
        layout = self._layout
        real = [layout.real_path(path) for path in paths if not layout.is_supplied_by_the_plan(path)]
        recorded = today.record(kind, real)
        for path in real:
            if self._started <= os.stat(path).st_ctime <= time.time():
                raise self._changed_meanwhile(path)
        return recorded

    def keep_new(self) -> None:
        """Record what each object that ninja finished has read, and keep it."""
        plan, folder, today = self._plan, self._layout.folder, SearchFolders(self._plan.inputs)
        ninja_log = folder / ".ninja_log"
        finished = ninja_log.read_text().split() if ninja_log.exists() else []
        named = flags.files_named_in((*plan.cxx_flags, *plan.nvcc_flags))
        for number, (unit, source) in enumerate(zip(self._layout.units, plan.sources, strict=True)):
            name = f"unit{number}.cuda.o" if is_cuda(source) else f"unit{number}.o"
            if unit in self.reused or name not in finished:
                continue
            if digest.of_file(source) != self._source_digests[number]:
                raise self._changed_meanwhile(str(source))
            listed = listed_in_depfile(os.fsdecode((folder / f"{name}.d").read_bytes()))
            if str(source) not in map(self._layout.real_path, listed):
                needed = "a compiler that lists what it reads, with -MD"
                raise OpBuildError(
                    f"cannot tell what {plan.op} was built from", needed, fix="take -MF or -MT out of its flags"
                )
            self._read[unit] = self._record(HEADER, [*listed, *named], today)
            if self._store:
                self._keep(self._store, self._shelf(self._store, number), folder / name, self._read[unit])

    @staticmethod
    def _keep(store: Store, shelf: Path, built: Path, read: tuple[Dependency, ...]) -> None:
        try:
            with publish.staging(store) as staging:
                (folder := staging / "object").mkdir()
                shutil.copyfile(built, folder / _OBJECT)
                (folder / _RECORD).write_text(json.dumps({"read": read, "sha256": digest.of_file(built)}))
                shelf.mkdir(parents=True, exist_ok=True)
                folder.rename(shelf / digest.of_value(read)[:SHORT])
        except OSError as error:  # another builder was quicker, or the cache is full: this only saves work
            logger.info("the object %s is not kept: %s", built.name, error)

    def files_read(self) -> tuple[Dependency, ...]:
        """All that the compilers and the linker read, once the library is built."""
        plan, linked = self._plan, os.fsdecode((self._layout.folder / LINKED).read_bytes())
        paths = [*listed_by_linker(linked), *flags.files_named_in(plan.link_flags)]
        libraries = self._record(LIBRARY, paths, SearchFolders(plan.inputs))
        return tuple(sorted({*libraries, *(each for unit in self._layout.units for each in self._read[unit])}))
