"""Digests an op's sources and flags, with no compiler and no paths. Stored entries are found by that digest."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.ops import flags as flag_rules
from opbuild.ops.definition import BuildInputs, OpDefinition

# Every #include is followed, whatever #if surrounds it. That can only cause a needless rebuild.
_INCLUDE = re.compile(rb'#[ \t]*include(?:_next)?[ \t]*(?:/\*.*?\*/[ \t]*)?(?:"([^"\n]+)"|<([^>\n]+)>|([A-Z_\\]))')
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp", ".def")


def of_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_file(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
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


def _unreadable(name: str, error: OSError) -> OpBuildError:
    found = f"{error.filename}: {error.strerror}"
    return OpBuildError(f"cannot read the sources of {name}", found=found, fix="correct the path")


def of_op(definition: OpDefinition, inputs: BuildInputs) -> str:
    """The source digest. That of an unchanged op must never change.

    For a user's op it covers only the sources and the flags. The entry lists every other file that the build read.
    Our own kernels include nothing but their own headers, by name, so their digest can cover those too.
    """
    if not definition.links_torch:
        return with_included_headers(definition.name, inputs)
    try:
        sources = [(source.name, of_file(source)) for source in inputs.sources]
    except OSError as error:
        raise _unreadable(definition.name, error) from None
    flags = map(flag_rules.without_folders, (inputs.cxx_flags, inputs.nvcc_flags, inputs.link_flags))
    return of_value(
        {"sources": sources, "flags": list(flags), "simd": inputs.wants_simd_macro, "cuda": definition.cuda}
    )


def with_included_headers(name: str, inputs: BuildInputs) -> str:
    """A digest that follows each #include in the text. The first release stored users' ops under it too."""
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
        link = [of_file(flag) if _is_linked_file(flag) else flag for flag in inputs.link_flags]
    except OSError as error:
        raise _unreadable(name, error) from None
    return of_value([files, flags, link, inputs.wants_simd_macro])


def _is_linked_file(flag: str) -> bool:
    return flag.endswith((".a", ".o")) and os.path.isabs(flag)
