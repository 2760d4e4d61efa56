"""Uses an analysis again for a unit that includes the same headers, at a small part of the cost.

The cache keeps, for each header that the op's own files include, only the macros that it defined: once with all of
torch, and once with the fast_command. With those in the headers' place, the unit is preprocessed both ways in a moment.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from opbuild.deps import include_names
from opbuild.objects.fast import precompiled
from opbuild.objects.fast.analysis import FastCommand, HeaderAnalysis, names_in
from opbuild.objects.fast.expansion import Include, PreprocessedFile, code_in
from opbuild.objects.fast.job import HeaderJob, without_name, write_files
from opbuild.store import size_limit
from opbuild.store.layout import SHORT
from opbuild.system import digest, records

_MACRO_LINE = re.compile(r"\n#(?:define|undef) .*")
_STEERING_LINE = re.compile(r"^[ \t]*#[ \t]*(?:include|import|if|el|endif).*", re.MULTILINE)

Stubs = dict[str, str]  # the macros of each header, by the name under which the op includes it


def _steering(path: str) -> list[str]:
    return _STEERING_LINE.findall(include_names.text_of(path))


def _place(job: HeaderJob) -> Path | None:
    key = [
        job.workspace.toolchain,
        without_name(job.command.compiler),
        job.command.name,
        _steering(str(job.command.source)),
        job.workspace.trims,
    ]
    return job.workspace.cache and job.workspace.cache.header_note(digest.for_value(key)[:SHORT])


def _shape(unit: PreprocessedFile) -> str:
    """Return a digest of what the op's files include, of their conditions, and of what comes before each include."""
    steps, text = [], ""
    for part in unit.own_parts():
        if isinstance(part, str):
            text += part
        elif part.spelling:
            steps.append((_MACRO_LINE.findall(text), bool(code_in(text).strip()), part.spelling))
            text = ""
    return digest.for_value([steps, [_steering(reading.path) for reading in unit.own]])


def _stubs(unit: PreprocessedFile) -> Stubs:
    stubs: Stubs = {}
    macros = ""  # those of a header that a flag includes go with the next
    for part in unit.own_parts():
        if isinstance(part, Include):
            name = part.spelling[1:-1]
            if not part.opened:
                is_own = any(reading.path.endswith(f"/{os.path.normpath(name)}") for reading in unit.own)
            elif not (is_own := part.opened.owner.is_own):
                macros += "".join(_MACRO_LINE.findall("".join(part.opened.texts())))
            if name and not is_own and name not in stubs:
                stubs[name], macros = f"#pragma once\n// {name}{macros}\n", ""
    return stubs


def _expanded_with(job: HeaderJob, stubs_of_passes: list[Stubs]) -> list[PreprocessedFile] | None:
    expanded, folder = [], job.workspace.folder / f"{job.command.name}-macros"
    for command, stubs in zip(job.passes, stubs_of_passes, strict=True):
        if any(os.path.isabs(name) or ".." in name for name in stubs):
            return None
        write_files(folder, stubs)
        first_folder = next(number for number, word in enumerate(command) if word.startswith(("-I", "-isystem")))
        reading = job.expanded((*command[:first_folder], f"-I{folder.name}", *command[first_folder:]))
        shutil.rmtree(folder, ignore_errors=True)
        if not reading or any(other.owner.torchs_name for other in reading.others):
            return None
        expanded.append(reading)
    return expanded


def _tokens(expanded: list[PreprocessedFile] | None) -> list[list[str]]:
    return [unit.own_tokens for unit in expanded or ()]


def keep(job: HeaderJob, analysis: HeaderAnalysis) -> None:
    """Store the analysis, if the macros alone give this unit the very tokens that the headers gave it."""
    whole, quick = list(map(_stubs, analysis.whole)), list(map(_stubs, analysis.quick))
    is_read_by_others = any(
        each.owner.is_own for unit in analysis.whole for other in unit.others for each in other.opened
    )
    if not (job.workspace.cache and (path := _place(job))) or is_read_by_others:
        return
    expanded = _expanded_with(job, whole)
    if not expanded or _tokens(expanded) != _tokens(analysis.whole):
        return
    own = {reading.path for unit in analysis.whole for reading in unit.own}
    fast_command = analysis.fast_command._replace(
        listed=[path for path in analysis.fast_command.listed if path not in own]
    )
    names = [*fast_command.mentioned, *whole[-1]]
    fields = {"shortcut": fast_command, "whole": whole, "quick": quick, "shapes": list(map(_shape, expanded))}
    fields |= {"left_out": sorted(analysis.left_out), "state": job.state_of(fast_command.listed, names)}
    fields |= {"opening": analysis.opening, "precompiled": analysis.precompiled}
    records.write(path, fields | {"checksum": digest.for_value(fields)})
    size_limit.note_growth(job.workspace.cache, path)


def _if_it_holds(job: HeaderJob, kept: dict[str, Any]) -> FastCommand | None:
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
    return FastCommand(tuple(flags), files, [*listed, *{each.path for unit in whole for each in unit.own}], mentioned)


def fast_command_for(job: HeaderJob) -> FastCommand | None:
    """Return the fast command of an earlier analysis, if it is sure to be right for this unit too."""
    if not (path := _place(job)):
        return None
    kept = records.read(path)
    if kept.pop("checksum", None) != digest.for_value(kept):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return _if_it_holds(job, kept)
