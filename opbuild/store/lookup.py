"""The one path from a need to the stored variants that meet it, or to the reasons why none does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opbuild import selection
from opbuild.errors import logger
from opbuild.manifest import Unreadable
from opbuild.selection import Need
from opbuild.store.layout import Entry, Store, children, read_entry


def usable(stores: Sequence[Store], need: Need) -> Iterator[Entry]:
    """Verified entries, best first; among equals the earlier store, then the newer entry."""
    for target in need.targets:
        accepted = []
        for place, store in enumerate(stores):
            for folder in children(store.shelf(need.op, target.name, need.digests[target.name])):
                try:
                    entry = read_entry(folder, store.origin)
                    if reason := selection.rejection(entry.manifest, need):
                        raise Unreadable(reason)
                    accepted.append(((selection.preference(entry.manifest, need), place, -entry.published), entry))
                except Unreadable as reason_:
                    logger.info("passed over %s: %s", folder, reason_)
        for _, entry in sorted(accepted, key=lambda pair: pair[0]):
            try:
                entry.verify()
            except Unreadable as damage:
                logger.info("passed over %s: %s", entry.folder, damage)
            else:
                yield entry


def rejections(stores: Sequence[Store], need: Need) -> list[str]:
    """Why each stored variant of the op does not serve. This reads them all, so it is for misses only."""
    reasons = []
    for store in stores:
        reasons += [f"{folder}: a format that this opbuild does not read" for folder in store.other_formats()]
        for folder in store.folders(need.op):
            name = folder.parent.parent.name
            try:
                entry = read_entry(folder, store.origin)
                name = entry.manifest.target
                if reason := selection.rejection(entry.manifest, need):
                    raise Unreadable(reason)
                entry.verify()
            except Unreadable as rejection:
                reasons.append(f"{name} in {store.root}: {rejection}")
    return list(dict.fromkeys(reasons))
