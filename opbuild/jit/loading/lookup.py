"""Leads from load requirements to the entries that meet them, or to the reasons why none does."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.doubts import Doubt
from opbuild.cache.store import layout, manifest
from opbuild.cache.store.layout import MOST_TRIED, Entry, Store, read_entry
from opbuild.cache.store.manifest import Unreadable
from opbuild.errors import logger
from opbuild.jit.loading import selection
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.selection import LoadRequirements

_MOST_EXPLAINED = 40


def _versions(store: Store, required: LoadRequirements, target: str, situation: Situation) -> list[Path]:
    """Return the entries from today's sources, newest first. Where any can be built again, the old ones are left."""
    bucket = store.bucket(required.op, target, required.sources[target].digest)
    most = None if situation.for_store(store.origin).accepts(Doubt.OTHER_TOOLCHAIN) else MOST_TRIED
    return layout.newest_first(bucket, manifest.FILE_NAME, most)


def _from_earlier_releases(store: Store, required: LoadRequirements, target: str, situation: Situation) -> list[Path]:
    """Return the entries of the second release, and then those of the first. They are the oldest in a cache."""
    found: list[tuple[bool, Path]] = []
    may_serve = situation.for_store(store.origin).accepts(Doubt.EARLIER_RELEASE)
    buckets = layout.newest_first(store.home / "ops" / required.op / target) if may_serve else []
    for bucket in buckets if store.origin.is_shipped else buckets[-MOST_TRIED:]:
        for folder in layout.newest_first(bucket, manifest.FILE_NAME):
            with contextlib.suppress(Unreadable):
                if (record := manifest.read(folder)).looked_for is not None:
                    break  # one bucket's entries are all of one kind
                found.append((record.files_read is None, folder))
    return [folder for _, folder in sorted(found, key=lambda pair: pair[0])]


def _judge(folder: Path, store: Store, required: LoadRequirements, situation: Situation) -> Entry | Problem:
    """Judge an entry by its manifest alone, which is much cheaper than reading the library."""
    try:
        entry = read_entry(folder, store.origin)
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), required.op).about(f"{folder.parent.parent.name} in {store.root}")
    problem = selection.rejection(entry.manifest, required, situation.for_store(store.origin))
    return problem.about(f"{entry.manifest.target} in {store.root}") if problem else entry


def _flaw(entry: Entry) -> Problem | None:
    try:
        entry.verify()
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), entry.manifest.op).about(f"{entry.manifest.target} in {entry.folder}")
    return None


def _best_first(verdicts: Iterable[Entry | Problem], required: LoadRequirements) -> Iterator[Entry | Problem]:
    """Yield at once an entry that none for its target can beat, so that a warm load reads no further manifest."""
    lesser = []
    for verdict in verdicts:
        if isinstance(verdict, Problem) or selection.is_best_for_its_target(verdict.manifest, required):
            yield verdict
        else:
            lesser.append(verdict)
    yield from sorted(lesser, key=lambda entry: selection.preference(entry.manifest, required))


def usable(stores: Sequence[Store], required: LoadRequirements, situation: Situation) -> Iterator[Entry]:
    """Yield verified entries, best first; among equals the earlier store, then the newer entry.

    An earlier release's entry may have missed a change that a later one has noticed. So it serves only while no later
    one would serve but for its files. `situation` is that for the caches.
    """
    has_met_later = False
    for find_folders in (_versions, _from_earlier_releases):
        for target in required.sources:
            folders = ((each, store) for store in stores for each in find_folders(store, required, target, situation))
            for verdict in _best_first((_judge(*each, required, situation) for each in folders), required):
                has_met_later |= isinstance(verdict, Entry) or verdict.kind in (Kind.OTHER_SOURCES, Kind.OTHER_TOOLS)
                if isinstance(verdict, Problem):
                    logger.info("passed over %s", verdict)
                elif flaw := _flaw(verdict):
                    logger.info("passed over %s", flaw)
                else:
                    yield verdict
        if has_met_later:
            return


def rejections(stores: Sequence[Store], required: LoadRequirements, situation: Situation) -> list[Problem]:
    """Return why the stored entries of the op do not serve: the newest for these sources, and some of the others."""
    problems = []
    for store in stores:
        for folder in store.other_formats():
            text = f"{folder}: a format that this opbuild does not read"
            problems.append(Problem(Kind.OTHER_SOURCES, text, required.op))
        nearest = (each for target in required.sources for each in _versions(store, required, target, situation))
        folders = (itertools.islice(some, _MOST_EXPLAINED) for some in (nearest, store.folders(required.op)))
        for folder in dict.fromkeys(itertools.chain(*folders)):
            verdict = _judge(folder, store, required, situation)
            if problem := verdict if isinstance(verdict, Problem) else _flaw(verdict):
                problems.append(problem)
    return list(dict.fromkeys(problems))
