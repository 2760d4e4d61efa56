"""Whether a stored entry was built from an op's sources and flags as they are now. It needs no compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.errors import OpBuildError
from opbuild.ops import digest, flag_paths, folders, freshness
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.ops.freshness import Leniency, Record
from opbuild.ops.scanner import Scanner

if TYPE_CHECKING:
    from opbuild.ops.earlier import EarlierSources


def _names_and_digests(sources: Iterable[Path]) -> list[tuple[str, str]]:
    return [(source.name, digest.of_file(source)) for source in sources]


def _contents(definition: OpDefinition, inputs: BuildInputs) -> dict[str, object]:
    parts: dict[str, object] = {"simd": inputs.wants_simd_macro, "cuda": definition.cuda}
    try:
        parts["sources"] = _names_and_digests(inputs.sources)
        if inputs.nvrtc:  # one digest for both compilers, so that a load finds what either has built
            parts["nvrtc"] = [_names_and_digests(inputs.nvrtc.sources), inputs.nvrtc.flags, inputs.nvrtc.link_flags]
    except OSError as error:
        found = f"{error.filename}: {error.strerror}"
        summary = f"cannot read the sources of {definition.name}"
        raise OpBuildError(summary, found=found, fix="correct the path") from None
    return parts


class Sources:
    """An op's files for one CPU target, as one load sees them."""

    def __init__(self, definition: OpDefinition, inputs: BuildInputs) -> None:
        self.inputs, self._contents, self._scanner = inputs, _contents(definition, inputs), Scanner()
        self.digest_of_file = freshness.digests_today(lambda kind: folders.of(kind, inputs), self._scanner)
        each_tools_flags = (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags)
        # Stored entries are found by this. It holds no folder's path, and that of an unchanged op must never change.
        self.digest = self.digest_with(
            flags=list(map(flag_paths.without_folders, each_tools_flags)),
            gpu_flags=inputs.gpu_options,
            torch_flags_removed=inputs.torch_flags_removed,
        )

    def digest_with(self, **flags: object) -> str:
        return digest.of_value(self._contents | flags)

    def first_change(self, records: Iterable[Record], leniency: Leniency) -> str:
        """Empty if all else that a build looked for is still the same."""
        for record in records:
            if change := freshness.why_changed(record, folders.of(record.kind, self.inputs), self._scanner, leniency):
                return change
        return ""

    @functools.cached_property
    def earlier(self) -> EarlierSources:
        from opbuild.ops.earlier import EarlierSources

        return EarlierSources(self)
