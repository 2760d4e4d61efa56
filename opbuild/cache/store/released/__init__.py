"""Reads the entries of the first three formats. `Manifest.earlier` is the only caller.

Those entries hold digests that only this package can reproduce, so its results must never change.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.base.system import digest
from opbuild.cache.deps.folders import Folder
from opbuild.cache.deps.freshness import FolderSnapshot, Record
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.doubts import Difference, Doubt
from opbuild.cache.store.abi import AbiRequirements, VersionConstraint
from opbuild.cache.store.released import first, second
from opbuild.toolchain.flags import flag_words, resolving

_HOST_FEATURE = (
    r"-Xcompiler=-m(?:(?:avx|amx|apx|s?sse[34]|fma|bmi|sha|xsave|v?pclmul).*"
    r"|f16c|lzcnt|movbe|popcnt|cx16|v?aes|gfni|adx|xop|tbm)"
)


class EarlierEntry(NamedTuple):
    """The fields of an earlier format's manifest that today's manifests lack, or use with another meaning."""

    source_digest: str
    abi: str
    ties: AbiRequirements | None  # from the third format on
    looked_for: tuple[Record, ...] | None  # from the third format on
    files_read: Sequence[Any] | None  # only in the second format

    @property
    def runs_on(self) -> AbiRequirements:
        """Return the entry's ABI requirements. Without `ties`, only the torch and the Python that built it will do."""
        if not self.ties:
            torch, _, python = self.abi.removeprefix("torch ").rpartition(", ")
            exactly = (VersionConstraint(each, because="an earlier release's build") for each in (torch, python))
            return AbiRequirements(*exactly) if self.abi else AbiRequirements()
        # With the headers of Python 3.12 or later, Py_RETURN_NONE needs 3.12, even if `ties` allows an older Python.
        built_by, python_needs = re.search(r"cpython-3([0-9]+)", self.abi), self.ties.python
        if python_needs.oldest and built_by and int(built_by[1]) >= 12:
            return self.ties._replace(python=python_needs._replace(oldest=max(python_needs.oldest, (3, 12))))
        return self.ties

    @property
    def records(self) -> list[Record]:
        """Return the third format's records, converted for today's freshness check."""
        return list(map(_with_each_linked_file_once, self.looked_for or ()))

    def differences(self, inputs: BuildInputs, contents: Mapping[str, object]) -> Iterator[Difference]:
        """Yield the doubts about an entry of the first two formats. `contents` is `Sources._contents`."""
        inputs = _with_earlier_flag_rules(inputs)
        # The first two releases ignored a program's edits of torch's nvcc flags, so their entries lack those edits.
        if self.source_digest != self._digest_today(inputs, contents) or inputs.torch_flags_removed:
            yield Difference(Doubt.OTHER_SOURCES, "it was built from other sources or flags")
        folders = second.SearchFolders(inputs)
        for kind, name, copies in self.files_read or ():
            for doubt, may_be_absent in ((Doubt.MISSING_BUILD_FILES, False), (Doubt.OTHER_SOURCES, True)):
                if change := folders.why_changed(kind, name, copies, may_be_absent=may_be_absent):
                    yield Difference(doubt, f"it was built from other sources: {change}")
        text = "an earlier release built it, and recorded too little to be sure of its sources"
        yield Difference(Doubt.EARLIER_RELEASE, text)

    def _digest_today(self, inputs: BuildInputs, contents: Mapping[str, object]) -> str | None:
        if self.files_read is not None:
            each_tools_flags = (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags)
            return digest.for_value({**contents, "flags": list(map(second.without_folders, each_tools_flags))})
        try:
            return first.digest_with_headers(inputs)
        except OSError:  # the first format's digest reads files that may be missing here
            return None


def _linked_file_of(snapshot: FolderSnapshot) -> str:
    return Folder(snapshot.role, "", is_searched=snapshot.role.count(" ") < 2).linked_file


def _with_each_linked_file_once(record: Record) -> Record:
    """Keep a linked file only under the role that names it. Format 3 lists it under each linked file in its folder."""
    linked, holdings = set(map(_linked_file_of, record.holdings)), []
    for snapshot in record.holdings:
        siblings = linked - {own} if (own := _linked_file_of(snapshot)) else set()
        files = {name: contents for name, contents in snapshot.files.items() if name not in siblings}
        holdings.append(snapshot._replace(files=files))
    return record._replace(holdings=tuple(holdings))


def _without_expanding_response_files(inputs: BuildInputs) -> BuildInputs:
    folder = inputs.build_directory
    for_cxx, for_nvcc, for_link = (
        flag_words.starting_at(folder, words) if folder else words for words in inputs.flags_as_given
    )
    cxx, link = resolving.resolve_cxx("", for_cxx).flags, resolving.resolve_link("", for_link)
    link += tuple(flag for flag in cxx if flag.startswith("-fopenmp") and flag not in link)
    return inputs._replace(cxx_flags=cxx, nvcc_flags=resolving.resolve_nvcc("", for_nvcc).flags, link_flags=link)


def _with_earlier_flag_rules(inputs: BuildInputs) -> BuildInputs:
    """Return the inputs as the first two releases saw them.

    Those releases moved each -I folder to `include_paths`. They dropped a -std that was too old for torch, and the -m
    feature flags for nvcc's host compiler.
    """
    inputs = _without_expanding_response_files(inputs) if inputs.flags_as_given else inputs
    folders = list(inputs.include_paths)

    def is_too_old(flag: str) -> bool:
        year = re.fullmatch(r"-std=(?:c|gnu)\+\+([0-2][0-9])", flag)
        return bool(year and int(year[1]) < inputs.oldest_standard)

    def kept(flags: Iterable[str]) -> Iterator[str]:
        words = iter(flags)
        for word in words:
            if word == "-I":
                folders.append(Path(next(words)))
            elif not (re.fullmatch(_HOST_FEATURE, word) or is_too_old(word)):
                yield word

    cxx_flags, nvcc_flags = tuple(kept(inputs.cxx_flags)), tuple(kept(inputs.nvcc_flags))
    return inputs._replace(cxx_flags=cxx_flags, nvcc_flags=nvcc_flags, include_paths=tuple(dict.fromkeys(folders)))
