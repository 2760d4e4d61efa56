"""Judges the entries of earlier releases, which recorded too little to be sure of.

Such an entry is found by a digest that only this code gives, so none of it may change.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from opbuild.ops.earlier import first, flags, second

if TYPE_CHECKING:
    from opbuild.ops.sources import Sources


class EarlierSources:
    """An op's files as the earlier releases saw them. A digest is None if no entry of that release can be right."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._inputs = flags.as_they_were(sources.inputs)

    @functools.cached_property
    def second_digest(self) -> str | None:
        """That of an entry with `files_read`."""
        if self._inputs.torch_flags_removed:  # those releases ignored such an edit
            return None
        each_tools_flags = (self._inputs.cxx_flags, self._inputs.nvcc_flags, self._inputs.link_flags)
        return self._sources.digest_with(flags=list(map(flags.without_folders, each_tools_flags)))

    @functools.cached_property
    def first_digest(self) -> str | None:
        """That of an entry with no list at all."""
        try:
            return None if self._inputs.torch_flags_removed else first.digest_with_headers(self._inputs)
        except OSError:  # it needs files that are now allowed to be absent
            return None

    def first_change(self, files_read: tuple[second.Dependency, ...], *, is_shipped: bool) -> str:
        folders = second.SearchFolders(self._inputs)
        changes = (folders.why_changed(dependency, may_be_absent=is_shipped) for dependency in files_read)
        return next(filter(None, changes), "")
