"""The record beside each stored library: what it was built from, and what it requires of a process."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opbuild.errors import OpBuildError
from opbuild.ops import digest
from opbuild.ops.freshness import Record
from opbuild.probe.elf import LibraryFacts
from opbuild.store.ties import Ties
from opbuild.targets import gpu

if TYPE_CHECKING:
    from opbuild.ops.earlier.second import Dependency

FORMAT = 1
FILE_NAME = "manifest.json"
LARGEST = 16 << 20  # an op that includes all of a large template library lists thousands of files


class Unreadable(ValueError):
    """A manifest or its library is damaged."""


class Foreign(Unreadable):
    """A manifest has a format that this release does not know. Its entry must be left alone."""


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
    abi: str  # the torch and the Python that built it, if it was built with their headers
    library_sha256: str
    library_size: int
    built_with: dict[str, Any]  # the inputs of `key`, so that a person can see why two keys differ
    # Entries of earlier releases may lack the rest.
    looked_for: tuple[Record, ...] | None = None  # all that the build looked for, and what it found
    files_read: tuple[Dependency, ...] | None = None  # what the second release kept in place of that
    library_facts: LibraryFacts | None = None
    # What opening the library registers with torch. Also None if the machine that built it could not open it.
    registrations: tuple[str, ...] | None = None
    ties: Ties | None = None  # which others it serves
    code_sha256: str | None = None  # by which a wheel's library is known after auditwheel has changed it

    @property
    def runs_on(self) -> Ties:
        return self.ties or Ties.of_earlier_release(self.abi)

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
    text = json.dumps(fields | {"checksum": digest.of_value(fields)}, sort_keys=True) + "\n"
    if len(text) > LARGEST:
        raise OpBuildError(f"cannot record all that {manifest.op} read", f"a manifest of at most {LARGEST} bytes")
    return text


def _field(fields: dict[str, Any], name: str, kind: type, items: type | None = None) -> Any:
    value: Any = fields.get(name)
    if type(value) is not kind or (items and set(map(type, fields[name])) - {items}):
        raise Unreadable(f"its manifest has no valid {name}")
    return value


def _rows(fields: dict[str, Any], name: str, from_json: Callable[[Any], Any]) -> tuple[Any, ...]:
    rows = _field(fields, name, list)
    try:
        return tuple(map(from_json, rows))
    except (TypeError, ValueError):
        raise Unreadable(f"its manifest has no valid {name}") from None


def _library_facts(fields: dict[str, Any]) -> LibraryFacts:
    return LibraryFacts(
        modules=tuple(_field(fields, "modules", list, str)),
        stands_alone=_field(fields, "stands_alone", bool),
        registers=_field(fields, "registers", bool),
        blocks=tuple(_field(fields, "blocks", list, str)),
        has_c_functions=fields.get("has_c_functions") is True,
    )


def _optional_fields(fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "files_read" in fields:
        from opbuild.ops.earlier.second import Dependency

        found["files_read"] = _rows(fields, "files_read", Dependency.from_json)
    if "looked_for" in fields:
        found["looked_for"] = _rows(fields, "looked_for", Record.from_json)
    if "library_facts" in fields:
        found["library_facts"] = _library_facts(_field(fields, "library_facts", dict))
    if "registrations" in fields:
        found["registrations"] = tuple(_field(fields, "registrations", list, str))
    if "ties" in fields:
        [found["ties"]] = _rows({"ties": [fields["ties"]]}, "ties", Ties.from_json)
    if "code_sha256" in fields:
        found["code_sha256"] = _field(fields, "code_sha256", str)
    return found


def loads(data: bytes) -> Manifest:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise Unreadable("its manifest is not JSON") from None
    if not isinstance(fields, dict):
        raise Unreadable("its manifest is not a JSON object")
    if _field(fields, "format", int) != FORMAT:
        raise Foreign(f"its format is {fields['format']}, and this opbuild reads {FORMAT}")
    try:
        if fields.pop("checksum", None) != digest.of_value(fields):
            raise Unreadable("its manifest does not match its checksum")
        major, minor = _field(fields, "cuda_version", list, int)
        archs = gpu.from_manifest(_field(fields, "cuda_archs", str))
    except Unreadable:
        raise
    except (ValueError, RecursionError, OpBuildError):
        raise Unreadable("its manifest has an invalid field") from None
    texts = ("op", "key", "source_digest", "machine", "cpu_target", "abi", "library_sha256")
    return Manifest(
        **{name: _field(fields, name, str) for name in texts},
        cpu_features=frozenset(_field(fields, "cpu_features", list, str)),
        cuda_archs=archs,
        cuda_version=(major, minor),
        glibc=tuple(_field(fields, "glibc", list, int)),
        library_size=_field(fields, "library_size", int),
        built_with=_field(fields, "built_with", dict),
        **_optional_fields(fields),
    )


def read_small(path: Path) -> bytes:
    """A record's bytes. A pipe or a huge file in its place is refused at once."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST:
            raise Unreadable(f"its {path.name} is not a file of at most {LARGEST} bytes")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def read(folder: Path) -> Manifest:
    try:
        return loads(read_small(folder / FILE_NAME))
    except OSError as error:
        raise Unreadable(f"its manifest cannot be read: {error.strerror}") from None
