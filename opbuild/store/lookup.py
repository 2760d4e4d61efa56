"""The one path from load requirements to the entries that meet them, or to the reasons why none does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from opbuild.errors import logger
from opbuild.problems import Kind, Problem
from opbuild.store import selection
from opbuild.store.layout import Entry, Store, children, read_entry
from opbuild.store.manifest import Unreadable
from opbuild.store.selection import LoadRequirements


def _judge(folder: Path, store: Store, required: LoadRequirements) -> Entry | Problem:
    """By the manifest alone, which is much cheaper than reading the library."""
    try:
        entry = read_entry(folder, store.origin)
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), required.op).about(f"{folder.parent.parent.name} in {store.root}")
    problem = selection.rejection(entry.manifest, required, is_shipped=store.origin != "cache")
    return problem.about(f"{entry.manifest.target} in {store.root}") if problem else entry


def _flaw(entry: Entry) -> Problem | None:
    try:
        entry.verify()
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), entry.manifest.op).about(f"{entry.manifest.target} in {entry.folder}")
    return None


def _abi_of(folder: Path) -> str | None:
    try:
        return read_entry(folder, "cache").manifest.abi
    except Unreadable:
        return None


def _folders(stores: Sequence[Store], required: LoadRequirements, target: str) -> list[tuple[Store, Path]]:
    def under(source_digest: str | None) -> list[tuple[Store, Path]]:
        shelves = [(store, store.shelf(required.op, target, source_digest)) for store in stores if source_digest]
        return [(store, folder) for store, shelf in shelves for folder in children(shelf)]

    # An entry of the first release cannot tell when a file that it read has changed. Once a later one has been built
    # from these sources for this torch and Python, for any target, only such entries are trusted.
    shelves = (store.shelf(required.op, *each) for store in stores for each in required.digests.items())
    has_later = not required.abi or any(_abi_of(each) == required.abi for shelf in shelves for each in children(shelf))
    return under(required.digests[target] if has_later else required.first_release_digest(target))


def usable(stores: Sequence[Store], required: LoadRequirements) -> Iterator[Entry]:
    """Verified entries, best first; among equals the earlier store, then the newer entry."""
    for target in required.targets:
        accepted = []
        for store, folder in _folders(stores, required, target.name):
            if isinstance(verdict := _judge(folder, store, required), Problem):
                logger.info("passed over %s", verdict)
            else:
                order = (selection.preference(verdict.manifest, required), stores.index(store), -verdict.published)
                accepted.append((order, verdict))
        for _, entry in sorted(accepted, key=lambda pair: pair[0]):
            if problem := _flaw(entry):
                logger.info("passed over %s", problem)
            else:
                yield entry


def rejections(stores: Sequence[Store], required: LoadRequirements) -> list[Problem]:
    """Why each stored entry of the op does not serve. This reads them all, so it is for misses only."""
    problems = []
    for store in stores:
        for folder in store.other_formats():
            text = f"{folder}: a format that this opbuild does not read"
            problems.append(Problem(Kind.OTHER_SOURCES, text, required.op))
        for folder in store.folders(required.op):
            verdict = _judge(folder, store, required)
            if problem := verdict if isinstance(verdict, Problem) else _flaw(verdict):
                problems.append(problem)
    return list(dict.fromkeys(problems))
