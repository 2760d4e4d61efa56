"""Tells whether a stored entry was built from an op's sources and flags as they are now. It needs no compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from opbuild.base.system import digest
from opbuild.cache.deps import folders, freshness
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.deps.scanner import Scanner
from opbuild.cache.doubts import Difference, Doubt
from opbuild.cache.store import provenance
from opbuild.cache.store.manifest import Manifest
from opbuild.errors import MissingFile, OpBuildError
from opbuild.toolchain.flags import flag_paths


def _names_and_digests(sources: Iterable[Path]) -> list[tuple[str, str]]:
    return [(source.name, digest.for_file(source)) for source in sources]


def _contents(op: str, inputs: BuildInputs, *, cuda: bool) -> dict[str, object]:
    parts: dict[str, object] = {"simd": inputs.has_simd_macro, "cuda": cuda}
    try:
        parts["sources"] = _names_and_digests(inputs.sources)
        if inputs.nvrtc:  # nvcc and NVRTC builds share one digest, so that a load finds the entries of both
            parts["nvrtc"] = [_names_and_digests(inputs.nvrtc.sources), inputs.nvrtc.flags, inputs.nvrtc.link_flags]
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else OpBuildError
        found = f"{error.filename}: {error.strerror}"
        raise kind(f"cannot read the sources of {op}", found=found, fix="correct the path") from None
    return parts


class Sources:
    """An op's source files and flags for one CPU target, as they are during one load."""

    def __init__(self, op: str, inputs: BuildInputs, *, cuda: bool, serves_any_toolchain: bool) -> None:
        self.inputs, self._cuda, self.serves_any_toolchain = inputs, cuda, serves_any_toolchain
        self._contents, self._scanner = _contents(op, inputs, cuda=cuda), Scanner()
        flags = list(map(flag_paths.without_folders, (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags)))
        others = {"flags": flags, "gpu_flags": inputs.gpu_flags, "torch_flags_removed": inputs.torch_flags_removed}
        # Stored entries are found by this digest, so its formula must never change. It depends on no folder's path.
        self.digest = digest.for_value(self._contents | others)

    @functools.cached_property
    def selection(self) -> Mapping[str, str]:
        """Return digests of the settings that decide which toolchain would build the op today."""
        return provenance.selection_for(self.inputs, cuda=self._cuda)

    def differences(self, manifest: Manifest) -> Iterator[Difference]:
        """Yield each doubt about whether the entry was built from these files."""
        earlier = manifest.earlier
        if earlier and manifest.looked_for is None:
            yield from earlier.differences(self.inputs, self._contents)
        elif manifest.source_digest != self.digest:
            yield Difference(Doubt.OTHER_SOURCES, "it was built from other sources or flags")
        for record in earlier.records if earlier else manifest.looked_for or ():
            today = folders.for_search(record.kind, self.inputs)
            for doubt, change in freshness.differences(record, today, self._scanner):
                yield Difference(doubt, f"it was built from other sources: {change}")
