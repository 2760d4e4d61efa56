"""Lists the doubts about a stored entry, and says in one table which doubts each situation accepts."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.doubts import Difference, Doubt
from opbuild.cache.store.layout import Origin
from opbuild.cache.store.manifest import NEED_FAST_BUILD, Manifest
from opbuild.cache.store.sources import Sources


class Situation(enum.Enum):
    """The circumstances of a load. The fewer ways there are to replace an entry, the more doubts are accepted."""

    CAN_BUILD = "the entry lies in a cache, and this machine can build it again"
    BUILD_FAILED = "the entry lies in a cache, and the compilers have just failed to build it again"
    CANNOT_BUILD = "the entry lies in a cache, and this machine has no tools or may not use them"
    SHIPPED = "the entry lies in a wheel or in a prebuilt store, which was made for other machines"

    def for_store(self, origin: Origin) -> Situation:
        """Return SHIPPED for a shipped store, and this situation for a cache."""
        return Situation.SHIPPED if origin.is_shipped else self

    def accepts(self, doubt: Doubt) -> bool:
        return self in _ACCEPTED_IN[doubt]


_ACCEPTED_IN: dict[Doubt, tuple[Situation, ...]] = {
    Doubt.OTHER_SOURCES: (),
    Doubt.LIGHTER_HEADERS: (Situation.SHIPPED,),
    Doubt.MISSING_BUILD_FILES: (Situation.SHIPPED,),
    Doubt.OTHER_TOOLCHAIN: (Situation.SHIPPED, Situation.CANNOT_BUILD),
    Doubt.OTHER_FOLDERS: (Situation.SHIPPED, Situation.CANNOT_BUILD, Situation.BUILD_FAILED),
    Doubt.MISSING_SYSTEM_FILES: (Situation.SHIPPED, Situation.CANNOT_BUILD, Situation.BUILD_FAILED),
    Doubt.EARLIER_RELEASE: (Situation.SHIPPED, Situation.CANNOT_BUILD, Situation.BUILD_FAILED),
}


def _toolchain_differences(manifest: Manifest, sources: Sources, situation: Situation) -> Iterator[Difference]:
    shortcuts = NEED_FAST_BUILD.intersection(manifest.shortcuts or ())
    if shortcuts and not situation.accepts(Doubt.LIGHTER_HEADERS):
        text = f"it was built with {min(shortcuts)}, and OPBUILD_FAST_BUILD is not set"
        yield from () if settings.fast_build() else [Difference(Doubt.LIGHTER_HEADERS, text)]
    # Checking the toolchain takes most of a warm load's time, so skip the check if any toolchain is accepted.
    if sources.serves_any_toolchain or situation.accepts(Doubt.OTHER_TOOLCHAIN):
        return
    if manifest.provenance:
        yield from manifest.provenance.differences(sources.selection, sources.inputs)
    else:
        yield Difference(Doubt.EARLIER_RELEASE, "an earlier release built it, and did not record with what")


def objection(manifest: Manifest, sources: Sources, situation: Situation) -> Problem | None:
    """Return the first doubt about the entry that this situation does not accept, or None."""
    questions = {
        Kind.OTHER_SOURCES: sources.differences(manifest),
        Kind.OTHER_TOOLS: _toolchain_differences(manifest, sources, situation),
    }
    for kind, differences in questions.items():
        for doubt, text in differences:
            if not situation.accepts(doubt):
                return Problem(kind, text)
    return None
