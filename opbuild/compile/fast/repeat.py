"""Uses a survey again for a unit that includes the same headers, at a small part of the cost.

The cache keeps, for each header that the op's own files include, only the macros that it defined: once with all of
torch, and once with the shortcut. With those in the headers' place, the unit is preprocessed both ways in a moment.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from opbuild.compile.fast import precompiled
from opbuild.compile.fast.expansion import Include, Reading, code_in
from opbuild.compile.fast.job import Job, without_name, write_files
from opbuild.compile.fast.survey import Shortcut, Survey, names_in
from opbuild.compile.tracking import mentions
from opbuild.ops import digest
from opbuild.store import records, size_limit
from opbuild.store.layout import SHORT

_MACRO_LINE = re.compile(r"\n#(?:define|undef) .*")
_STEERING_LINE = re.compile(r"^[ \t]*#[ \t]*(?:include|import|if|el|endif).*", re.MULTILINE)

Outline = dict[str, str]  # the macros of each header, by the name under which the op includes it


def _steering(path: str) -> list[str]:
    return _STEERING_LINE.findall(mentions.text_of(path))


def _place(job: Job) -> Path | None:
    key = [job.tools, without_name(job.unit.compiler), job.unit.name, _steering(str(job.unit.source)), job.trims]
    return job.cache and job.cache.header_note(digest.of_value(key)[:SHORT])


def _shape(unit: Reading) -> str:
    """A digest of what the op's files include, of their conditions, and of what comes before each include."""
    steps, text = [], ""
    for part in unit.own_parts():
        if isinstance(part, str):
            text += part
        elif part.spelling:
            steps.append((_MACRO_LINE.findall(text), bool(code_in(text).strip()), part.spelling))
            text = ""
    return digest.of_value([steps, [_steering(reading.path) for reading in unit.own]])


def _outline(unit: Reading) -> Outline:
    outline: Outline = {}
    macros = ""  # those of a header that a flag includes go with the next
    for part in unit.own_parts():
        if isinstance(part, Include):
            name = part.spelling[1:-1]
            if not part.opened:
                is_own = any(reading.path.endswith(f"/{os.path.normpath(name)}") for reading in unit.own)
            elif not (is_own := part.opened.owner.is_own):
                macros += "".join(_MACRO_LINE.findall("".join(part.opened.texts())))
            if name and not is_own and name not in outline:
                outline[name], macros = f"#pragma once\n// {name}{macros}\n", ""
    return outline


def _expanded_with(job: Job, outlines: list[Outline]) -> list[Reading] | None:
    expanded, folder = [], job.folder / f"{job.unit.name}-macros"
    for command, outline in zip(job.passes, outlines, strict=True):
        if any(os.path.isabs(name) or ".." in name for name in outline):
            return None
        write_files(folder, outline)
        first_folder = next(number for number, word in enumerate(command) if word.startswith(("-I", "-isystem")))
        reading = job.expanded((*command[:first_folder], f"-I{folder.name}", *command[first_folder:]))
        shutil.rmtree(folder, ignore_errors=True)
        if not reading or any(other.owner.torchs_name for other in reading.others):
            return None
        expanded.append(reading)
    return expanded


def _tokens(expanded: list[Reading] | None) -> list[list[str]]:
    return [unit.own_tokens for unit in expanded or ()]


def keep(job: Job, survey: Survey) -> None:
    """Only if the macros alone give this unit the very tokens that the headers gave it."""
    whole, quick = list(map(_outline, survey.whole)), list(map(_outline, survey.quick))
    is_read_by_others = any(
        each.owner.is_own for unit in survey.whole for other in unit.others for each in other.opened
    )
    if not (job.cache and (path := _place(job))) or is_read_by_others:
        return
    expanded = _expanded_with(job, whole)
    if not expanded or _tokens(expanded) != _tokens(survey.whole):
        return
    own = {reading.path for unit in survey.whole for reading in unit.own}
    shortcut = survey.shortcut._replace(listed=[path for path in survey.shortcut.listed if path not in own])
    names = [*shortcut.mentioned, *whole[-1]]
    fields = {"shortcut": shortcut, "whole": whole, "quick": quick, "shapes": list(map(_shape, expanded))}
    fields |= {"left_out": sorted(survey.left_out), "state": job.state_of(shortcut.listed, names)}
    fields |= {"opening": survey.opening, "precompiled": survey.precompiled}
    records.write(path, fields | {"checksum": digest.of_value(fields)})
    size_limit.note_growth(job.cache, path)


def _if_it_holds(job: Job, kept: dict[str, Any]) -> Shortcut | None:
    flags, files, listed, mentioned = kept["shortcut"]
    if kept["state"] != job.state_of(listed, [*mentioned, *kept["whole"][-1]]):
        return None
    if kept["precompiled"]:
        if not precompiled.is_made(job, kept["precompiled"]):
            return None
    elif kept["opening"] and precompiled.is_due(job, kept["opening"]):
        return None
    whole = _expanded_with(job, kept["whole"])
    if not whole or list(map(_shape, whole)) != kept["shapes"]:
        return None
    if not names_in(whole).isdisjoint(kept["left_out"]):
        return None
    if _tokens(whole) != _tokens(_expanded_with(job, kept["quick"])):
        return None
    return Shortcut(tuple(flags), files, [*listed, *{each.path for unit in whole for each in unit.own}], mentioned)


def shortcut_for(job: Job) -> Shortcut | None:
    """That of an earlier survey, if it is sure to be right for this unit too."""
    if not (path := _place(job)):
        return None
    kept = records.read(path)
    if kept.pop("checksum", None) != digest.of_value(kept):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return _if_it_holds(job, kept)
