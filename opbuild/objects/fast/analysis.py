"""Finds the quicker way to compile a unit by preprocessing all of torch's headers, and checks that it is the same."""

from __future__ import annotations

from typing import NamedTuple

from opbuild.deps import include_names
from opbuild.deps.inputs import Words
from opbuild.objects.fast import trimming
from opbuild.objects.fast.declarations import WORD, without_literals
from opbuild.objects.fast.expansion import PreprocessedFile
from opbuild.objects.fast.job import HeaderJob, NoFastCommand, with_flags, write_files
from opbuild.objects.fast.precompiled import IncludePrefix


class FastCommand(NamedTuple):
    """How a unit is compiled more quickly."""

    flags: Words
    files: dict[str, str]  # that those need in the build folder
    listed: list[str]  # every file that the ordinary compile would read
    mentioned: list[str]  # the names in those of them that are not the op's own


class HeaderAnalysis(NamedTuple):
    """A fast_command, with what has shown it to be right."""

    fast_command: FastCommand
    whole: list[PreprocessedFile]  # by each pass
    quick: list[PreprocessedFile]
    left_out: set[str]  # the words that would each bring back a header, if the unit came to use them
    opening: str  # the key of its precompiled header, if it can have one
    precompiled: str  # the folder of that which it uses


def names_in(expanded: list[PreprocessedFile]) -> set[str]:
    """Return the words in the op's own code, with its macros expanded."""
    code = "".join(reading.code for unit in expanded for reading in unit.own)
    return set(WORD.findall(without_literals(code)))


def _difference(whole: PreprocessedFile, quick: PreprocessedFile) -> str:
    if whole.own_tokens != quick.own_tokens:
        return "its code expands differently"
    of_whole = {reading.path: reading for reading in reversed(list(whole.walk()))}
    of_quick = {reading.path: reading for reading in reversed(list(quick.walk()))}
    for path, reading in of_whole.items():
        name = reading.owner.torchs_name
        if not name and path not in of_quick and reading.code:
            return f"it would lose {path}"
        if name and path in of_quick and reading.code.split() != of_quick[path].code.split():
            return f"{name} expands differently"
    return ""


def _checked(job: HeaderJob, whole: list[PreprocessedFile], flags: Words) -> list[PreprocessedFile]:
    checked = []
    for command, expected in zip(job.passes, whole, strict=True):
        if not (quick := job.expanded(with_flags(command, flags))):
            raise NoFastCommand("it does not preprocess with fewer")
        if difference := _difference(expected, quick):
            raise NoFastCommand(f"{difference} with fewer")
        checked.append(quick)
    return checked


def make(job: HeaderJob) -> HeaderAnalysis:
    """Find the unit's fast command, or raise NoFastCommand."""
    whole = [reading for reading in map(job.expanded, job.passes) if reading]
    if len(whole) < len(job.passes) or not (headers := trimming.Headers(whole[-1])).umbrellas:
        raise NoFastCommand  # the compiler will tell of the mistake, or there is nothing to gain
    own = {reading.path for unit in whole for reading in unit.own}
    written = set(WORD.findall(" ".join([*job.command.compiler, *map(include_names.text_of, own)])))
    named = names_in(whole)
    kept = headers.needed_for(written=written, named=named) if job.workspace.trims else set()
    texts = headers.trimmed(kept) if job.workspace.trims else {}
    others = {reading.path for unit in whole for reading in unit.others}
    mentioned = set[str]().union(*map(include_names.in_supplied, others))

    opening = IncludePrefix.find(job, whole[-1], mentioned, kept)
    precompiled = opening and opening.precompiled(kept, texts)
    if opening and precompiled:
        if job.workspace.trims:
            kept = headers.needed_for(written=written, named=named, kept_anyway=precompiled.kept)
        rest = f"{job.command.name}-rest.h"
        missing = kept - precompiled.kept
        files = {rest: "".join(f"#include <{name}>\n" for name in opening.headers if name in missing)}
        as_text = (*precompiled.flags(as_text=True), "-include", rest)
        flags = (*precompiled.flags(as_text=not job.workspace.is_clang), "-include", rest)
    elif job.workspace.trims:
        files = {f"{job.command.name}-trimmed/{name}": text for name, text in texts.items()}
        flags = as_text = ("-isystem", f"{job.command.name}-trimmed")
    else:
        raise NoFastCommand("its first lines do not allow a precompiled header")
    write_files(job.workspace.folder, files)
    return HeaderAnalysis(
        FastCommand(flags, files, sorted(own | others), sorted(mentioned)),
        whole,
        _checked(job, whole, as_text),
        left_out=headers.words_left_out(kept) - named if job.workspace.trims else set(),
        opening=opening.key if opening else "",
        precompiled=str(precompiled.folder) if precompiled else "",
    )
