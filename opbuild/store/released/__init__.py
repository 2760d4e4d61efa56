"""Judges the entries of the first two releases, which recorded too little to be sure of. It runs only for those.

Such an entry holds a digest that only this code gives, so none of it may change.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from opbuild.deps.freshness import Leniency
from opbuild.deps.inputs import BuildInputs
from opbuild.store.released import first, flags, second
from opbuild.system import digest


class EarlierSources:
    """An op's files as those releases saw them. `contents` is the part of the source digest that has not changed."""

    def __init__(self, inputs: BuildInputs, contents: Mapping[str, object]) -> None:
        self._inputs, self._contents = flags.as_they_were(inputs), contents

    @functools.cached_property
    def _second_digest(self) -> str:
        each_tools_flags = (self._inputs.cxx_flags, self._inputs.nvcc_flags, self._inputs.link_flags)
        return digest.for_value({**self._contents, "flags": list(map(flags.without_folders, each_tools_flags))})

    @functools.cached_property
    def _first_digest(self) -> str | None:
        try:
            return first.digest_with_headers(self._inputs)
        except OSError:  # it needs files that are now allowed to be absent
            return None

    def why_stale(self, source_digest: str, files_read: Sequence[Any] | None, leniency: Leniency) -> str:
        """Return nothing if an entry may serve. One of the first release has no `files_read`."""
        expected = self._first_digest if files_read is None else self._second_digest
        if source_digest != expected or self._inputs.torch_flags_removed:  # those releases ignored such an edit
            return "it was built from other sources or flags"
        folders = second.SearchFolders(self._inputs)
        for dependency in map(second.Dependency.from_json, files_read or ()):
            if change := folders.why_changed(dependency, may_be_absent=leniency is Leniency.SHIPPED):
                return f"it was built from other sources: {change}"
        return "" if leniency else "an earlier release built it, and recorded too little to be sure of its sources"
