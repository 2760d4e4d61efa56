"""Lists the folders in which a build would look for files today, each with its role in the search."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.system import digest
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.toolchain.flags import flag_paths

KINDS = HEADER, LIBRARY = "header", "library"  # the two kinds of search: the compiler's and the linker's

_VARIABLES = {HEADER: ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH"), LIBRARY: ("LIBRARY_PATH",)}
_BESIDE_A_LIBRARY_PATH = (f"{os.uname().machine}-linux-gnu", "../lib64", "../lib")  # gcc tries these subpaths first
_LOCAL = {HEADER: "/usr/local/include", LIBRARY: "/usr/local/lib"}
# Matches the files of the compiler and of the system. Such files count as part of the toolchain, not of the op.
_SYSTEM_PATH = re.compile(
    r"^/usr/include/|^/(?:usr/)?lib(?:32|64)?/(?:[\w-]+-linux-\w+/)?[^/]*$|^/usr/[\w-]+-linux-\w+/"
    r"|/lib(?:64)?/(?:gcc|gcc-cross|clang)/|/include/c\+\+/|/sysroot/|/libstdc\+\+[^/]*$"
)


def is_of_the_system(path: str) -> bool:
    return bool(_SYSTEM_PATH.search(os.path.normpath(path)))


class Folder(NamedTuple):
    """One folder in one role. A folder that is named in two ways, such as -I and -isystem, has two roles."""

    role: str  # how the folder was named, such as "c++ -isystem". A role never contains a folder's path.
    path: str
    # False if the folder is on no search path, and is reached only from a file in it, as by #include "x.h".
    is_searched: bool
    place: int | None = None  # the index among the op's own folders; None for a folder from the machine or environment

    @property
    def mark(self) -> str:
        """Return a short digest of the path, by which a record recognises this folder."""
        return digest.for_value(self.path)[:12]

    @property
    def linked_file(self) -> str:
        """Return the name of the file in this folder that a link flag names, or "" if the folder has another role."""
        return self.role.split(" ", 2)[2] if self.role.startswith("link ") and not self.is_searched else ""


def _folders_in_flags(tool: str, flags: Iterable[str]) -> Iterator[Folder]:
    for path in flag_paths.paths_in(flags):
        role = f"{tool} {path.route}{path.option}"
        if path.is_folder:
            yield Folder(role, str(path), is_searched=True)
        elif os.path.isabs(path):
            yield Folder(f"{role} {os.path.basename(path)}", os.path.dirname(path), is_searched=False)


def _folders_of_sources(sources: Sequence[Path]) -> Iterator[Folder]:
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(sources):
        numbers.setdefault(os.path.dirname(source), []).append(str(number))
    for path, of_sources in numbers.items():
        yield Folder(f"source {' '.join(of_sources)}", path, is_searched=False)


def _folders_of_this_machine(kind: str, inputs: BuildInputs) -> Iterator[Folder]:
    for path in inputs.site_include_dirs if kind == HEADER else inputs.site_library_dirs:
        yield Folder("site", path, is_searched=True)
    for variable in _VARIABLES[kind]:
        for path in settings.search_folders(variable):
            for part in _BESIDE_A_LIBRARY_PATH if kind == LIBRARY else ():
                if os.path.realpath(f"{path}/{part}") != os.path.realpath(path):
                    yield Folder(f"{variable}/{part}", f"{path}/{part}", is_searched=True)
            yield Folder(variable, path, is_searched=True)
    yield Folder("local", _LOCAL[kind], is_searched=True)


def for_search(kind: str, inputs: BuildInputs) -> list[Folder]:
    """Return the folders of the header search or of the library search.

    Folders with the same role keep the order in which they were given. The order between roles is arbitrary.
    """
    if kind == HEADER:
        named = [
            *_folders_of_sources(inputs.all_sources),
            *(Folder("-I", str(path), is_searched=True) for path in inputs.include_paths),
            *_folders_in_flags("c++", inputs.cxx_flags),
            *_folders_in_flags("nvcc", inputs.nvcc_flags),
        ]
    else:
        named = list(_folders_in_flags("link", inputs.link_flags))
    every = [
        *(folder._replace(place=place) for place, folder in enumerate(named)),
        *_folders_of_this_machine(kind, inputs),
    ]
    return [folder for folder in every if not (folder.is_searched and flag_paths.is_system_folder(folder.path))]
