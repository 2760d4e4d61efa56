"""Whether a stored entry was built from an op's sources and flags as they are now. It needs no compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.ops import digest, flag_paths
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.ops.dependencies import SearchFolders


def _names_and_digests(sources: Iterable[Path]) -> list[tuple[str, str]]:
    return [(source.name, digest.of_file(source)) for source in sources]


def source_digest(definition: OpDefinition, inputs: BuildInputs) -> str:
    """A digest of the sources and the flags, with no paths. That of an unchanged op must never change.

    Stored entries are found by it. Each lists the other files that its build read.
    """
    each_tools_flags = (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags)
    parts: dict[str, object] = {
        "flags": list(map(flag_paths.without_folders, each_tools_flags)),
        "simd": inputs.wants_simd_macro,
        "cuda": definition.cuda,
    }
    try:
        parts["sources"] = _names_and_digests(inputs.sources)
        if inputs.nvrtc:  # one digest for both compilers, so that a load finds what either has built
            parts["nvrtc"] = [_names_and_digests(inputs.nvrtc.sources), inputs.nvrtc.flags, inputs.nvrtc.link_flags]
    except OSError as error:
        found = f"{error.filename}: {error.strerror}"
        summary = f"cannot read the sources of {definition.name}"
        raise OpBuildError(summary, found=found, fix="correct the path") from None
    return digest.of_value(parts)


class Sources:
    """An op's files for one CPU target, as one load sees them."""

    def __init__(self, definition: OpDefinition, inputs: BuildInputs) -> None:
        self._inputs = inputs
        self.digest = source_digest(definition, inputs)
        self.folders = SearchFolders(inputs)

    @functools.cached_property
    def earlier_digest(self) -> str | None:
        """The source digest that these sources have in an entry that does not list what its build read."""
        from opbuild.ops import includes

        try:
            return includes.digest_with_headers(self._inputs)
        except OSError:  # it needs files that are now allowed to be absent
            return None
