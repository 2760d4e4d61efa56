"""Precompiles the headers with which a C++ unit opens, once that will pay, and keeps the result in the cache."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opbuild.deps import include_names
from opbuild.deps.inputs import Words
from opbuild.errors import logger
from opbuild.flags import flag_paths
from opbuild.flags.options import Trait, having
from opbuild.objects.fast import trimming
from opbuild.objects.fast.expansion import DEFINITION, PreprocessedFile, code_in
from opbuild.objects.fast.job import TIMEOUT, HeaderJob, with_flags, without_name, write_files
from opbuild.store import lock, publish, size_limit
from opbuild.store.layout import SHORT, Store
from opbuild.system import digest, records, tools

_HEADER, _TRIMMED, _KEPT = "opening.h", "trimmed", "kept.json"
# gcc finds its kind by that name. clang would too, but also when it is only asked to preprocess.
_OF_GCC, _OF_CLANG = f"{_HEADER}.gch", "opening.pch"
# Making one costs about as much as this many builds would have saved with it.
_BUILDS_BEFORE_IT_PAYS = {_OF_GCC: 3, _OF_CLANG: 1}


class Precompiled(NamedTuple):
    """A folder of the cache with an opening, the trimmed headers that it reads, and the compiler's image of them."""

    folder: Path
    kept: set[str]  # torch's headers that are in it

    def flags(self, *, as_text: bool) -> Words:
        opening = ("-include", self.folder / _HEADER) if as_text else ("-include-pch", self.folder / _OF_CLANG)
        return tuple(map(str, ("-isystem", self.folder / _TRIMMED, *opening)))


def _image_name(job: HeaderJob) -> str:
    return _OF_CLANG if job.workspace.is_clang else _OF_GCC


def is_made(job: HeaderJob, folder: str) -> bool:
    """Return whether this folder has a precompiled header, and mark it as used."""
    with contextlib.suppress(OSError):
        os.utime(folder)
    return os.path.isfile(f"{folder}/{_image_name(job)}")


def folder_in(flags: Words) -> Path | None:
    """Return the folder of any precompiled header which these flags use."""
    return next((Path(word).parent for word in flags if Path(word).name in (_HEADER, _OF_CLANG)), None)


def is_due(job: HeaderJob, key: str) -> bool:
    """Return whether the include prefix with this key has been precompiled, or should be now. It counts this build."""
    if not job.workspace.cache:
        return False
    note = records.read(path := job.workspace.cache.header_note(key))
    builds = note.get("builds")
    earlier = [each for each in builds if each != job.workspace.folder.name] if isinstance(builds, list) else []
    if job.workspace.precompiles or len(earlier) >= _BUILDS_BEFORE_IT_PAYS[_image_name(job)] or "folder" in note:
        return not note.get("has_failed")
    records.write(path, {"builds": [*earlier, job.workspace.folder.name]})
    return False


def _before_own_code(unit: PreprocessedFile) -> tuple[list[str], list[PreprocessedFile], set[str]]:
    """Return what precedes the op's first token: its includes, what those opened, and the macros that it defined."""
    includes, opened, macros = list[str](), list[PreprocessedFile](), set[str]()
    for part in unit.own_parts():
        if isinstance(part, str):
            if code_in(part).strip():
                break
            macros.update(name for name, _ in DEFINITION.findall(part))
        elif part.opened and not part.opened.owner.is_own and part.spelling:
            includes.append(f"#include {part.spelling}\n")
            opened += part.opened.walk()
    return includes, opened, macros


@dataclass(frozen=True)
class IncludePrefix:
    """The headers of torch and of the system that a unit includes before any code of its own."""

    job: HeaderJob
    cache: Store
    key: str
    text: str
    headers: list[str]  # those of torch's that it reads when nothing is left out, in order

    @classmethod
    def find(cls, job: HeaderJob, whole: PreprocessedFile, mentioned: set[str], kept: set[str]) -> IncludePrefix | None:
        """Return the unit's include prefix, or None unless it can be read before the unit's first line with the same
        result.
        """
        forces_a_header = any(p.option in having(Trait.HEADER) for p in flag_paths.paths_in(job.command.compiler))
        if not job.workspace.cache or job.command.is_cuda or forces_a_header:
            return None
        includes, opened, macros = _before_own_code(whole)
        umbrellas = [reading for reading in whole.walk() if reading.owner.torchs_name in trimming.UMBRELLAS]
        paths = {reading.path for reading in opened}
        if any(each.owner.is_own for each in opened) or not paths.issuperset(each.path for each in umbrellas):
            return None
        if macros and any(macro in text for text in map(include_names.text_of, paths) for macro in macros):
            return None
        flags = [word for word in without_name(job.command.compiler) if not word.startswith("-I")]
        with_pybind11 = any(name.startswith("pybind11/") for name in kept)
        key = digest.for_value(
            [
                job.workspace.toolchain,
                flags,
                includes,
                job.state_of(paths, mentioned),
                job.workspace.trims,
                with_pybind11,
            ]
        )
        headers = dict.fromkeys(each.owner.torchs_name for each in opened if each.owner.torchs_name)
        return cls(job, job.workspace.cache, key[:SHORT], "".join(includes), list(headers))

    def _stored(self) -> Precompiled | None:
        folder = self.cache.headers / str(records.read(self.cache.header_note(self.key)).get("folder"))
        kept = records.read(folder / _KEPT).get("kept")
        return Precompiled(folder, set(kept)) if isinstance(kept, list) and is_made(self.job, str(folder)) else None

    def _make(self, kept: set[str], trimmed: Mapping[str, str]) -> Precompiled | None:
        """Precompile the prefix.

        The compiler notes the paths of what it reads, so the text goes to its lasting place first.
        """
        job, image = self.job, _image_name(self.job)
        made = Precompiled(self.cache.headers / digest.for_value([self.key, sorted(kept)])[:SHORT], kept)
        with publish.staging(self.cache) as staging:
            texts = {f"{_TRIMMED}/{name}": text for name, text in trimmed.items()}
            write_files(staging / "text", {_HEADER: self.text, _KEPT: json.dumps({"kept": sorted(kept)}), **texts})
            self.cache.headers.mkdir(exist_ok=True)
            if not made.folder.exists():
                (staging / "text").rename(made.folder)
            manner = ("-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp") if job.workspace.is_clang else ()
            command = with_flags(without_name(job.command.compiler), ("-isystem", str(made.folder / _TRIMMED), *manner))
            files = ("-x", "c++-header", str(made.folder / _HEADER), "-o", str(staging / image))
            if problem := tools.ask([*command, *files], cwd=job.workspace.folder, timeout=TIMEOUT).problem:
                raise OSError(str(problem))
            (staging / image).rename(made.folder / image)
        size_limit.note_growth(self.cache, made.folder)
        records.write(self.cache.header_note(self.key), {"folder": made.folder.name})
        return made

    def precompiled(self, kept: set[str], trimmed: Mapping[str, str]) -> Precompiled | None:
        """Return the stored precompiled header, or if it is due a new one with these headers."""
        if stored := self._stored():
            return stored
        if "folder" in records.read(note := self.cache.header_note(self.key)):  # it was pruned, and must earn its place
            records.write(note, {})
        if not is_due(self.job, self.key):
            return None
        with lock.take_turn(self.cache, "a precompiled header", f"header-{self.key}", lambda: True):
            try:
                return self._stored() or self._make(kept, trimmed)
            except OSError as error:
                logger.warning("opbuild: torch's headers could not be precompiled: %s", error)
                records.write(note, {"has_failed": True})
                return None
