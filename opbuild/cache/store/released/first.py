"""Computes the source digest of the first release, which followed each #include in the text of the sources."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Iterator

from opbuild.base.system import digest
from opbuild.cache.deps.inputs import BuildInputs

# The groups are a name in quotes, a name in angle brackets, and the first letter of a macro.
_INCLUDE = re.compile(rb'#[ \t]*include(?:_next)?[ \t]*(?:/\*.*?\*/[ \t]*)?(?:"([^"\n]+)"|<([^>\n]+)>|([A-Z_\\]))')
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp", ".def")


def _all_headers(folders: list[str]) -> Iterator[str]:
    for folder in folders:
        for parent, children, names in os.walk(folder):
            children[:] = sorted(child for child in children if not child.startswith("."))
            yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(_HEADERS))


def _reached_from(roots: list[str], folders: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the text of each root, and of each file that a root includes at any depth, once each."""
    queue, queued_or_absent = list(roots), set(roots)
    identities_read = set()
    has_met_a_macro = False
    for path in queue:  # the loop appends to this list
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            identity = (status.st_dev, status.st_ino or path)
            if identity in identities_read:
                continue
            identities_read.add(identity)
            text = file.read()
        yield path, text
        beside_and_folders = [os.path.dirname(path), *folders]
        candidates: list[str] = []
        for quoted, angled, by_macro in _INCLUDE.findall(text):
            if not by_macro:
                name = os.fsdecode(quoted or angled)
                candidates += [os.path.join(folder, name) for folder in (beside_and_folders if quoted else folders)]
            elif not has_met_a_macro:
                has_met_a_macro = True  # a macro names the file, so count every header in the folders
                candidates += _all_headers(beside_and_folders)
        for header in candidates:
            if header not in queued_or_absent and os.path.isfile(header):
                queue.append(header)
            queued_or_absent.add(header)


def digest_with_headers(inputs: BuildInputs) -> str:
    """Return the source digest for a manifest without `files_read`. Raise OSError if a file cannot be read."""
    pairs = list(itertools.pairwise((*inputs.cxx_flags, *inputs.nvcc_flags)))
    searched = [path for flag, path in pairs if flag in ("-isystem", "-iquote", "-idirafter")]
    forced = [path for flag, path in pairs if flag == "-include"]
    folders = [folder for folder in (*map(str, inputs.include_paths), *searched) if folder != "/usr/include"]

    forced_places = (os.path.join(folder, header) for header in forced for folder in ("/", *folders))
    roots = [*map(str, inputs.sources), *dict.fromkeys(filter(os.path.isfile, forced_places))]
    paths = {*searched, *filter(os.path.isabs, forced)}
    flags = [[flag for flag in kind if flag not in paths] for kind in (inputs.cxx_flags, inputs.nvcc_flags)]
    if inputs.nvrtc:
        roots += map(str, inputs.nvrtc.sources)
        flags += [list(inputs.nvrtc.flags), list(inputs.nvrtc.link_flags)]

    files = [(os.path.basename(path), hashlib.sha256(text).hexdigest()) for path, text in _reached_from(roots, folders)]
    link = [digest.for_file(flag) if _is_linked_file(flag) else flag for flag in inputs.link_flags]
    return digest.for_value([files, flags, link, inputs.has_simd_macro])


def _is_linked_file(flag: str) -> bool:
    return flag.endswith((".a", ".o")) and os.path.isabs(flag)
