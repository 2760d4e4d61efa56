"""Digests an op's sources, the headers that they include and its flags, with no compiler and no paths."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.ops.definition import BuildInputs

# Every #include is followed, whatever #if surrounds it. That can only cause a needless rebuild.
_INCLUDE = re.compile(rb'#[ \t]*include(?:_next)?[ \t]*(?:/\*.*?\*/[ \t]*)?(?:"([^"\n]+)"|<([^>\n]+)>|([A-Z_\\]))')
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp", ".def")


def of_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _all_headers(folders: list[str]) -> Iterator[str]:
    for folder in folders:
        for parent, children, names in os.walk(folder):
            children[:] = sorted(child for child in children if not child.startswith("."))
            yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(_HEADERS))


def _contents(roots: list[str], folders: list[str]) -> Iterator[tuple[str, str]]:
    queue, met, seen, computed = list(roots), set(roots), set(), False
    for path in queue:  # it grows on the way
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if (identity := (status.st_dev, status.st_ino or path)) in seen:
                continue
            seen.add(identity)
            text = file.read()
        yield os.path.basename(path), hashlib.sha256(text).hexdigest()
        here, found = os.path.dirname(path), []
        for quoted, angled, by_macro in _INCLUDE.findall(text):
            if not by_macro:
                name = os.fsdecode(quoted or angled)
                found += [os.path.join(folder, name) for folder in ([here, *folders] if quoted else folders)]
            elif not computed:
                # Only a preprocessor could name this file, so every header in reach counts.
                computed = True
                found += _all_headers([here, *folders])
        for header in found:
            if header not in met and os.path.isfile(header):
                queue.append(header)
            met.add(header)


def of_inputs(name: str, inputs: BuildInputs) -> str:
    """The source digest. Stored entries are found by it, so that of an unchanged op must never change."""
    pairs = list(itertools.pairwise((*inputs.cxx_flags, *inputs.nvcc_flags)))
    searched = [path for flag, path in pairs if flag in ("-isystem", "-iquote", "-idirafter")]
    forced = [path for flag, path in pairs if flag == "-include"]
    # The system's own headers differ from node to node, and are the compiler's business.
    folders = [folder for folder in (*map(str, inputs.include_dirs), *searched) if folder != "/usr/include"]
    places = (os.path.join(folder, header) for header in forced for folder in ("/", *folders))
    roots = [*map(str, inputs.sources), *dict.fromkeys(filter(os.path.isfile, places))]
    paths = {*searched, *filter(os.path.isabs, forced)}
    flags = [[flag for flag in kind if flag not in paths] for kind in (inputs.cxx_flags, inputs.nvcc_flags)]
    if inputs.nvrtc:  # one digest for both compilers, so that a load finds what either has built
        roots += map(str, (inputs.nvrtc.device_source, *inputs.nvrtc.host_sources))
        flags += [list(inputs.nvrtc.flags), list(inputs.nvrtc.link_flags)]
    try:
        files = list(_contents(roots, folders))
        link = [of_file(Path(flag)) if _is_linked_file(flag) else flag for flag in inputs.link_flags]
    except OSError as error:
        found = f"{error.filename}: {error.strerror}"
        raise OpBuildError(f"cannot read the sources of {name}", found=found, fix="correct the path") from None
    return of_value([files, flags, link, inputs.wants_simd_macro])


def _is_linked_file(flag: str) -> bool:
    return flag.endswith((".a", ".o")) and os.path.isabs(flag)
