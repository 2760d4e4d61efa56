"""Reads and writes manifest.json, which says what a library was built from and what it requires of a process."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opbuild.base.system import digest, records
from opbuild.base.system.elf import LibraryFacts
from opbuild.base.system.records import LARGEST
from opbuild.base.targets import gpu
from opbuild.cache.deps.freshness import Record
from opbuild.cache.store.abi import AbiRequirements
from opbuild.cache.store.provenance import Provenance
from opbuild.errors import OpBuildError

if TYPE_CHECKING:
    from opbuild.cache.store.released import EarlierEntry

FORMAT = 1
FILE_NAME = "manifest.json"
# The shortcuts that a compile can take. Those in NEED_FAST_BUILD rest on tests, and not on a proof.
PRECOMPILED_HEADER, LIGHTER_HEADERS, SPLIT_COMPILE = "precompiled header", "lighter headers", "nvcc's --split-compile"
NEED_FAST_BUILD = frozenset({LIGHTER_HEADERS, SPLIT_COMPILE})


class Unreadable(ValueError):
    """An entry whose manifest or library is damaged."""


class Foreign(Unreadable):
    """An entry whose manifest has a format that this release does not know. Such an entry must be left alone."""


class Manifest(NamedTuple):
    """The fields of manifest.json. Their names are part of the store's format."""

    op: str
    key: str
    source_digest: str
    machine: str
    cpu_target: str
    cpu_features: frozenset[str]
    cuda_archs: tuple[gpu.CudaArch, ...]
    cuda_version: gpu.Version
    glibc: tuple[int, ...]
    abi: str  # the versions of torch and Python whose headers the build used; empty if it used none
    library_sha256: str
    library_size: int
    built_with: dict[str, Any]  # the inputs of `key`, so that a person can see why two keys differ
    # Entries of earlier releases may lack the fields below.
    looked_for: tuple[Record, ...] | None = None  # the names that the build looked for, and the files that it found
    files_read: Sequence[Any] | None = None  # the second release's forerunner of `looked_for`
    library_facts: LibraryFacts | None = None
    # What opening the library registers with torch. None if that was not found out during the build.
    registrations: tuple[str, ...] | None = None
    ties: AbiRequirements | None = None  # the versions of torch, Python and CUDA that the entry works with
    code_sha256: str | None = None  # identifies a wheel's library even after auditwheel has edited the file
    provenance: Provenance | None = None  # not stored if the op accepts an entry from any toolchain
    shortcuts: tuple[str, ...] | None = None  # the shortcuts that any of the entry's compiles took

    @property
    def earlier(self) -> EarlierEntry | None:
        """Return the reader for an entry of an earlier format, or None if the entry has today's format."""
        if self.shortcuts is not None:
            return None
        from opbuild.cache.store.released import EarlierEntry

        return EarlierEntry(self.source_digest, self.abi, self.ties, self.looked_for, self.files_read)

    @property
    def runs_on(self) -> AbiRequirements:
        return earlier.runs_on if (earlier := self.earlier) else self.ties or AbiRequirements()

    @property
    def target(self) -> str:
        return gpu.label(self.cuda_archs) or self.cpu_target

    @property
    def cuda_compiler(self) -> str:
        return "nvrtc" if self.built_with.get("nvrtc") else "nvcc"


def dumps(manifest: Manifest) -> str:
    fields = manifest._asdict() | {
        "format": FORMAT,
        "cpu_features": sorted(manifest.cpu_features),
        "cuda_archs": " ".join(map(str, manifest.cuda_archs)),
        "library_facts": manifest.library_facts and manifest.library_facts._asdict(),
    }
    fields = {name: value for name, value in fields.items() if value is not None}
    text = json.dumps(fields | {"checksum": digest.for_value(fields)}, sort_keys=True) + "\n"
    if len(text) > LARGEST:
        raise OpBuildError(f"cannot record all that {manifest.op} read", f"a manifest of at most {LARGEST} bytes")
    return text


# Converters from JSON, for the fields whose types JSON lacks.
_READERS: dict[str, Callable[[Any], Any]] = {
    "cpu_features": frozenset,
    "cuda_archs": gpu.from_manifest,
    "cuda_version": tuple,
    "glibc": tuple,
    "registrations": tuple,
    "shortcuts": tuple,
    "looked_for": lambda rows: tuple(map(Record.from_json, rows)),
    "library_facts": LibraryFacts.from_json,
    "ties": AbiRequirements.from_json,
    "provenance": lambda values: records.known_fields(Provenance, values),
}


def loads(data: bytes) -> Manifest:
    """Parse a manifest. A valid checksum vouches for the fields' types. Fields from a later release are ignored."""
    try:
        fields = dict(json.loads(data))
        if (version := fields.get("format")) != FORMAT and type(version) is int:
            raise Foreign(f"its format is {version}, and this opbuild reads {FORMAT}")
        if fields.pop("checksum", None) != digest.for_value(fields):
            raise Unreadable("its manifest does not match its checksum")
        known = {name: fields[name] for name in Manifest._fields if name in fields}
        return Manifest(**known | {name: read(known[name]) for name, read in _READERS.items() if name in known})
    except Unreadable:
        raise
    except (ValueError, TypeError, RecursionError, OpBuildError):
        raise Unreadable("its manifest is not a JSON object that this opbuild can read") from None


def read(folder: Path) -> Manifest:
    try:
        return loads(records.read_small(folder / FILE_NAME))
    except OSError as error:
        raise Unreadable(f"its manifest cannot be read: {error.strerror}") from None
