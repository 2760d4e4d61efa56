"""Tells whether a stored entry was built from an op's sources and flags as they are now. It needs no compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild import settings
from opbuild.deps import folders, freshness
from opbuild.deps.freshness import Leniency
from opbuild.deps.inputs import BuildInputs
from opbuild.deps.scanner import Scanner
from opbuild.errors import MissingFile, OpBuildError
from opbuild.flags import flag_paths
from opbuild.store import provenance
from opbuild.store.manifest import LIGHTER_HEADERS, Manifest
from opbuild.system import digest

if TYPE_CHECKING:
    from opbuild.store.released import EarlierSources


def _names_and_digests(sources: Iterable[Path]) -> list[tuple[str, str]]:
    return [(source.name, digest.for_file(source)) for source in sources]


def _contents(op: str, inputs: BuildInputs, *, cuda: bool) -> dict[str, object]:
    parts: dict[str, object] = {"simd": inputs.has_simd_macro, "cuda": cuda}
    try:
        parts["sources"] = _names_and_digests(inputs.sources)
        if inputs.nvrtc:  # one digest for both compilers, so that a load finds what either has built
            parts["nvrtc"] = [_names_and_digests(inputs.nvrtc.sources), inputs.nvrtc.flags, inputs.nvrtc.link_flags]
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else OpBuildError
        found = f"{error.filename}: {error.strerror}"
        raise kind(f"cannot read the sources of {op}", found=found, fix="correct the path") from None
    return parts


class Sources:
    """An op's files for one CPU target, as one load sees them."""

    def __init__(self, op: str, inputs: BuildInputs, *, cuda: bool, serves_any_toolchain: bool) -> None:
        self.inputs, self._cuda, self._serves_any_toolchain = inputs, cuda, serves_any_toolchain
        self._contents, self._scanner = _contents(op, inputs, cuda=cuda), Scanner()
        flags = list(map(flag_paths.without_folders, (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags)))
        others = {"flags": flags, "gpu_flags": inputs.gpu_flags, "torch_flags_removed": inputs.torch_flags_removed}
        # Stored entries are found by this. It holds no folder's path, and that of an unchanged op must never change.
        self.digest = digest.for_value(self._contents | others)

    @functools.cached_property
    def _earlier(self) -> EarlierSources:
        from opbuild.store.released import EarlierSources

        return EarlierSources(self.inputs, self._contents)

    @functools.cached_property
    def _selection(self) -> Mapping[str, str]:
        return provenance.selection_for(self.inputs, cuda=self._cuda)

    def why_other_sources(self, manifest: Manifest, leniency: Leniency) -> str:
        """Return nothing if the entry was built from these sources, but for the doubts that `leniency` allows."""
        if manifest.looked_for is None:
            return self._earlier.why_stale(manifest.source_digest, manifest.files_read, leniency)
        if manifest.source_digest != self.digest:
            return "it was built from other sources or flags"
        for record in manifest.looked_for:
            today = folders.for_search(record.kind, self.inputs)
            if change := freshness.why_changed(record, today, self._scanner, leniency):
                return f"it was built from other sources: {change}"
        return ""

    def why_other_toolchain(self, manifest: Manifest, leniency: Leniency) -> str:
        """Return nothing if today's tools and headers built the entry, or if `leniency` lets any have."""
        if LIGHTER_HEADERS in (manifest.shortcuts or ()) and leniency < Leniency.SHIPPED and not settings.fast_build():
            return "it was built with lighter headers, and OPBUILD_FAST_BUILD is not set"
        if self._serves_any_toolchain or leniency >= Leniency.CANNOT_BUILD:
            return ""
        if not manifest.provenance:
            return "" if leniency else "an earlier release built it, and did not record with what"
        return manifest.provenance.first_change(self._selection, self.inputs, has_build_failed=bool(leniency))
