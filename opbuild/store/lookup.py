"""The one path from load requirements to the entries that meet them, or to the reasons why none does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from opbuild.errors import logger
from opbuild.problems import Kind, Problem
from opbuild.store import selection
from opbuild.store.layout import Entry, Origin, Store, children, read_entry
from opbuild.store.manifest import Unreadable
from opbuild.store.selection import LoadRequirements


def _judge(folder: Path, store: Store, required: LoadRequirements) -> Entry | Problem:
    """By the manifest alone, which is much cheaper than reading the library."""
    try:
        entry = read_entry(folder, store.origin)
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), required.op).about(f"{folder.parent.parent.name} in {store.root}")
    problem = selection.rejection(entry.manifest, required, is_shipped=store.origin.is_shipped)
    return problem.about(f"{entry.manifest.target} in {store.root}") if problem else entry


def _flaw(entry: Entry) -> Problem | None:
    try:
        entry.verify()
    except Unreadable as damage:
        return Problem(Kind.DAMAGED, str(damage), entry.manifest.op).about(f"{entry.manifest.target} in {entry.folder}")
    return None


def _abi_of(folder: Path) -> str | None:
    try:
        return read_entry(folder, Origin.CACHE).manifest.abi
    except Unreadable:
        return None


def _on_shelves(stores: Sequence[Store], op: str, target: str, source_digest: str) -> list[tuple[Store, Path]]:
    return [(store, folder) for store in stores for folder in children(store.shelf(op, target, source_digest))]


def _has_a_tracked_entry(stores: Sequence[Store], required: LoadRequirements) -> bool:
    """Whether these sources have an entry that lists what it read, for this torch and Python and any target."""
    for target, sources in required.sources.items():
        for _, folder in _on_shelves(stores, required.op, target, sources.digest):
            if _abi_of(folder) == required.abi:
                return True
    return False


def _folders(stores: Sequence[Store], required: LoadRequirements, target: str) -> list[tuple[Store, Path]]:
    sources = required.sources[target]
    folders = _on_shelves(stores, required.op, target, sources.digest)
    # An entry with no such list cannot always tell when a header has changed. So it serves only until one with a
    # list exists. Without torch's headers that one is simply on this shelf, which saves reading its manifest twice.
    if (folders and not required.abi) or _has_a_tracked_entry(stores, required):
        return folders
    return _on_shelves(stores, required.op, target, sources.earlier_digest) if sources.earlier_digest else []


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
