"""The one path from load requirements to the entries that meet them, or to the reasons why none does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opbuild.errors import logger
from opbuild.ops.freshness import Leniency
from opbuild.ops.sources import Sources
from opbuild.problems import Kind, Problem
from opbuild.store import selection, shelves
from opbuild.store.layout import Entry, Origin, Store, read_entry
from opbuild.store.manifest import Unreadable
from opbuild.store.selection import LoadRequirements

# The source digest under which today's entries lie, and those of each earlier release.
_GENERATIONS: tuple[Callable[[Sources], str | None], ...] = (
    lambda sources: sources.digest,
    lambda sources: sources.earlier.second_digest,
    lambda sources: sources.earlier.first_digest,
)
_MOST_EXPLAINED = 40


def leniency_for(origin: Origin, *, can_build: bool) -> Leniency:
    if origin.is_shipped:
        return Leniency.SHIPPED
    return Leniency.NONE if can_build else Leniency.CANNOT_BUILD


def _judge(folder: Path, store: Store, required: LoadRequirements, *, can_build: bool) -> Entry | Problem:
    """By the manifest alone, which is much cheaper than reading the library."""
    try:
        entry = read_entry(folder, store.origin)
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), required.op).about(f"{folder.parent.parent.name} in {store.root}")
    problem = selection.rejection(entry.manifest, required, leniency_for(store.origin, can_build=can_build))
    return problem.about(f"{entry.manifest.target} in {store.root}") if problem else entry


def _flaw(entry: Entry) -> Problem | None:
    try:
        entry.verify()
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), entry.manifest.op).about(f"{entry.manifest.target} in {entry.folder}")
    return None


def _verdicts(
    stores: Sequence[Store], required: LoadRequirements, target: str, source_digest: str | None, *, can_build: bool
) -> tuple[list[Entry], list[Problem]]:
    """The entries on one shelf of each store that may serve, best first, and the reasons against the others."""
    accepted, problems = [], []
    for place, store in enumerate(stores if source_digest else ()):
        shelf = store.shelf(required.op, target, source_digest or "")
        folders = shelves.candidates(shelf, required.sources[target].digest_of_file)
        verdicts = {folder: _judge(folder, store, required, can_build=can_build) for folder in folders}
        has_found = any(isinstance(verdict, Entry) for verdict in verdicts.values())
        if not has_found and leniency_for(store.origin, can_build=can_build):  # the index needs every file to be there
            others = (folder for folder in shelves.everything_on(shelf) if folder not in verdicts)
            verdicts |= {folder: _judge(folder, store, required, can_build=can_build) for folder in others}
        for verdict in verdicts.values():
            if isinstance(verdict, Problem):
                problems.append(verdict)
            else:
                order = (selection.preference(verdict.manifest, required), place, -verdict.published)
                accepted.append((order, verdict))
    return [entry for _, entry in sorted(accepted, key=lambda pair: pair[0])], problems


def usable(stores: Sequence[Store], required: LoadRequirements, *, can_build: bool) -> Iterator[Entry]:
    """Verified entries, best first; among equals the earlier store, then the newer entry.

    An earlier release's entry may have missed a change that a later one has noticed. So it serves only while no later
    one would serve but for its files.
    """
    for digest_of in _GENERATIONS:
        is_last = False
        for target in required.targets:
            source_digest = digest_of(required.sources[target.name])
            entries, problems = _verdicts(stores, required, target.name, source_digest, can_build=can_build)
            is_last |= bool(entries) or any(problem.kind is Kind.OTHER_SOURCES for problem in problems)
            for problem in problems:
                logger.info("passed over %s", problem)
            for entry in entries:
                if flaw := _flaw(entry):
                    logger.info("passed over %s", flaw)
                else:
                    yield entry
        if is_last:
            return


def rejections(stores: Sequence[Store], required: LoadRequirements, *, can_build: bool) -> list[Problem]:
    """Why the stored entries of the op do not serve: those for these sources, and some of the others."""
    problems = []
    for store in stores:
        for folder in store.other_formats():
            text = f"{folder}: a format that this opbuild does not read"
            problems.append(Problem(Kind.OTHER_SOURCES, text, required.op))
        for_these_sources = (
            folder
            for target, sources in required.sources.items()
            for folder in shelves.candidates(store.shelf(required.op, target, sources.digest), sources.digest_of_file)
        )
        for folder in dict.fromkeys(
            [*for_these_sources, *itertools.islice(store.folders(required.op), _MOST_EXPLAINED)]
        ):
            verdict = _judge(folder, store, required, can_build=can_build)
            if problem := verdict if isinstance(verdict, Problem) else _flaw(verdict):
                problems.append(problem)
    return list(dict.fromkeys(problems))
