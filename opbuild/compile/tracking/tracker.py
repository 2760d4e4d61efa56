"""Tracks one build: gathers what the tools say that they read, records it, and notices what changes meanwhile."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild.compile.commands import Commands, Unit, is_cuda
from opbuild.compile.plan import Plan
from opbuild.compile.tracking import interfaces, lists
from opbuild.compile.tracking.mentions import Mentions
from opbuild.compile.tracking.preprocessor import Preprocessor
from opbuild.compile.tracking.recording import Evidence, Files, Recorder
from opbuild.errors import SourcesChanged, Unsupported
from opbuild.ops import flag_paths, flag_words, folders, freshness, scanner
from opbuild.ops.definition import BuildInputs
from opbuild.ops.folders import HEADER, LIBRARY
from opbuild.ops.freshness import Leniency, Record
from opbuild.ops.sources import Sources
from opbuild.store.ties import Ties


def _signature(status: os.stat_result | None) -> object:
    """It differs after any write, even of the same bytes: a compiler may have seen half of them."""
    if not status or stat.S_ISDIR(status.st_mode):
        return status and status.st_ino
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Tracker:
    """Make it before the build. It looks at once at every file that the sources' text can reach."""

    def __init__(self, plan: Plan, commands: Commands, folder: Path) -> None:
        self._plan, self._commands, self._folder = plan, commands, folder
        self._scanner, self._started = scanner.Scanner(), time.time()
        self._search_folders: dict[bool, list[str]] = {}  # by whether the unit is CUDA
        self.supplied = [str(folder), *commands.supplied_folders, *(plan.toolkit.folders if plan.toolkit else ())]
        every = [each for kind in folders.KINDS for each in folders.of(kind, plan.inputs)]
        self._files = Files(self._scanner, self.supplied, [each.path for each in every if each.place is not None])

        self._follow(HEADER, plan.inputs, self._of_compiler_flags(), all_are_read=True)
        self._follow(LIBRARY, plan.inputs, self._of_link_flags(), all_are_read=True)
        self._seen_before = frozenset(self._scanner.statuses)
        if Sources(plan.definition, plan.inputs).digest != plan.source_digest:
            raise SourcesChanged.of(plan.op)

    def _follow(self, kind: str, inputs: BuildInputs, evidence: Evidence, *, all_are_read: bool) -> Recorder:
        sources = (*inputs.sources, *(inputs.nvrtc.sources if inputs.nvrtc else ())) if kind == HEADER else ()
        recorder = Recorder(kind, folders.of(kind, inputs), self._files, all_are_read=all_are_read)
        recorder.take(evidence, map(str, sources))
        return recorder

    def _record(self, kind: str, inputs: BuildInputs, evidence: Evidence, *, all_are_read: bool) -> Record:
        return self._follow(kind, inputs, evidence, all_are_read=all_are_read).record()

    def _of_flags(self, flags: Sequence[str]) -> Evidence:
        """The files that flags name. No tool lists them all."""
        names = Mentions(searched=set(flag_paths.other_files_in(flags)))
        names.unlisted |= names.searched
        for path in flag_paths.paths_in(flags):
            if path.option not in flag_paths.FOLDER_OPTIONS:
                endings = ("", *scanner.PRECOMPILED) if path.option in flag_paths.FORCED_HEADER_OPTIONS else ("",)
                spellings = {(os.path.basename(path) if os.path.isabs(path) else path) + end for end in endings}
                (names.beside if os.path.isabs(path) else names.searched).update(spellings)
                names.unlisted |= spellings
        return Evidence(from_flags=names)

    def _of_compiler_flags(self) -> Evidence:
        return self._of_flags((*self._plan.cxx_flags, *self._plan.nvcc_flags))

    def _of_link_flags(self) -> Evidence:
        evidence = self._of_flags(self._plan.inputs.link_flags)
        for library in flag_words.libraries_in(self._commands.link):
            exact = library.startswith(":")
            evidence.from_flags.searched |= {library[1:]} if exact else {f"lib{library}.so", f"lib{library}.a"}
        return evidence

    def _real_path(self, listed: str) -> str:
        return os.path.join(self._folder, self._commands.real_paths(listed))

    def _listed_in_depfile(self, unit: Unit) -> Iterable[str]:
        depfile = self._folder / unit.depfile
        text = os.fsdecode(depfile.read_bytes()) if depfile.exists() else ""
        return map(self._real_path, lists.listed_in_depfile(text))

    def evidence_of(self, unit: Unit, listed: Iterable[str] = (), mentioned: Iterable[str] = ()) -> Evidence:
        """What the compiler says of a unit that it has compiled.

        After a quicker compile, `listed` is what the ordinary one would have read, and `mentioned` the names in those
        of these files that are not the op's own.
        """
        evidence = self._of_compiler_flags()
        if listed:
            self._files.know_supplied(listed, mentioned)
        listed = listed or self._listed_in_depfile(unit)
        evidence.listed = {path for path in listed if not path.startswith(f"{self._folder}/")}
        if str(unit.source) not in evidence.listed:
            needed, fix = "a compiler that lists what it reads, with -MD", "take -MF or -MT out of its flags"
            raise Unsupported(f"cannot tell what {self._plan.op} was built from", needed, fix=fix)
        own = list(filter(self._files.is_own, evidence.listed))
        for path in own:
            if not self._scanner.is_file(path):
                raise SourcesChanged.of(self._plan.op, path)

        preprocessor, cuda = Preprocessor(self._plan, unit, self._folder), is_cuda(unit.source)
        if cuda not in self._search_folders:
            searched = (self._real_path(f"{path}/").rstrip("/") for path in preprocessor.search_folders())
            self._search_folders[cuda] = [path for path in searched if not path.startswith(str(self._folder))]
        evidence.folders = list(self._search_folders[cuda])
        texts = list(map(self._files.in_header, own))
        in_macros = any("__has_include" in flag or ".inc" in flag for flag in unit.compiler if flag.startswith("-D"))
        if in_macros or any(text.needs_preprocessor for text in texts):
            evidence.from_macros = preprocessor.names_from_macros({line for text in texts for line in text.conditions})
        return evidence

    def is_own(self, path: str) -> bool:
        return self._files.is_own(path)

    def inputs_of(self, unit: Unit) -> BuildInputs:
        return self._plan.inputs._replace(sources=(unit.source,), nvrtc=None)

    def record_of_unit(self, unit: Unit, evidence: Evidence) -> Record:
        return self._record(HEADER, self.inputs_of(unit), evidence, all_are_read=False)

    def is_current(self, unit: Unit, record: Record) -> bool:
        today = folders.of(HEADER, self.inputs_of(unit))
        return not freshness.why_changed(record, today, self._scanner, Leniency.NONE)

    def digests_for(self, unit: Unit) -> Callable[[Sequence[Any]], str | None]:
        return freshness.digests_today(lambda kind: folders.of(kind, self.inputs_of(unit)), self._scanner)

    def records_of_library(self, of_units: Iterable[Evidence], linker_output: str) -> tuple[Record, Record]:
        plan, compiled, linked = self._plan, Evidence(), self._of_link_flags()
        for evidence in of_units:
            compiled.update(evidence)
        listed = set(lists.listed_by_linker(linker_output, self._folder))
        if not listed.intersection(unit.output for unit in self._commands.units):
            needed = "a linker that lists what it reads, with --trace"
            raise Unsupported(
                f"cannot tell what {plan.op} was linked from", needed, fix="use GNU ld, gold, lld or mold"
            )
        linked.listed = set(map(self._real_path, listed))
        for name in map(os.path.basename, filter(os.path.isabs, listed)):
            stem, ending = os.path.splitext(name)
            linked.from_flags.searched |= {f"{stem}.a", f"{stem}.so"} if ending in (".a", ".so") else {name}
        # NVRTC lists nothing. A linker may leave out an archive that it searched in vain.
        return (
            self._record(HEADER, plan.inputs, compiled, all_are_read=bool(plan.nvrtc)),
            self._record(LIBRARY, plan.inputs, linked, all_are_read=True),
        )

    def ties_of(self, library: Path, evidence: Mapping[Unit, Evidence], linker_output: str) -> Ties:
        units = []
        for unit, of_unit in evidence.items():
            own_mentions = Mentions()
            for found in (of_unit.from_macros, *map(self._files.in_header, filter(self.is_own, of_unit.listed))):
                own_mentions.update(found)
            preprocessor = Preprocessor(self._plan, unit, self._folder)
            units.append(interfaces.UnitsFiles(preprocessor, of_unit.listed, own_mentions))
        return interfaces.ties_of(
            library, units, map(self._real_path, lists.listed_by_linker(linker_output, self._folder))
        )

    def _is_newer_than_the_build(self, path: str) -> bool:
        """For a file that only the tools' lists have led to. A clock that is ahead proves nothing."""
        times = (status.st_ctime for status in (scanner.status_of(path), os.lstat(path)) if status)
        return any(self._started <= changed <= time.time() for changed in times)

    def changes(self) -> list[str]:
        """The files that have been written, have appeared or have gone since the build began."""
        changed = []
        for path, status in self._scanner.statuses.items():
            if _signature(scanner.status_of(path)) != _signature(status):
                changed.append(path)
            elif path not in self._seen_before and status and not os.path.isdir(path):
                changed += [path] if self._files.is_own(path) and self._is_newer_than_the_build(path) else []
        for folder, before in self._scanner.listings.items():
            appeared_or_gone = (before or frozenset()) ^ (scanner.listing_of(folder) or frozenset())
            changed += [f"{folder}/{name}" for name in appeared_or_gone & self._scanner.first_parts]
        return changed
