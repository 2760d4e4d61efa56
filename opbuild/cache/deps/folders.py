"""Lists the folders in which a build may look for files today, each with the part that it plays."""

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

KINDS = HEADER, LIBRARY = "header", "library"  # of search

_VARIABLES = {HEADER: ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH"), LIBRARY: ("LIBRARY_PATH",)}
_BESIDE_A_LIBRARY_PATH = (f"{os.uname().machine}-linux-gnu", "../lib64", "../lib")  # gcc tries these before it
_LOCAL = {HEADER: "/usr/local/include", LIBRARY: "/usr/local/lib"}
# The compiler's and the system's own files. They belong to the toolchain, and are stamped by their paths.
_OF_THE_SYSTEM = re.compile(
    r"^/usr/include/|^/(?:usr/)?lib(?:32|64)?/(?:[\w-]+-linux-\w+/)?[^/]*$|^/usr/[\w-]+-linux-\w+/"
    r"|/lib(?:64)?/(?:gcc|gcc-cross|clang)/|/include/c\+\+/|/sysroot/|/libstdc\+\+[^/]*$"
)


def is_of_the_system(path: str) -> bool:
    return bool(_OF_THE_SYSTEM.search(os.path.normpath(path)))


class Folder(NamedTuple):
    """One folder in one part."""

    role: str  # all that decides when a tool looks there, such as "c++ -isystem". It holds no folder's path.
    path: str
    # Or else only the files that lie in it reach into it, as a source does with #include "x.h".
    is_searched: bool
    place: int | None = None  # among the folders that the op names; None for one of this machine's

    @property
    def mark(self) -> str:
        """Return a digest by which the path is known again."""
        return digest.for_value(self.path)[:12]

    @property
    def linked_file(self) -> str:
        """Return the name of the file here that a flag for the link names, if that is this folder's part."""
        return self.role.split(" ", 2)[2] if self.role.startswith("link ") and not self.is_searched else ""


def _named_in(tool: str, flags: Iterable[str]) -> Iterator[Folder]:
    for path in flag_paths.paths_in(flags):
        role = f"{tool} {path.route}{path.option}"
        if path.is_folder:
            yield Folder(role, str(path), is_searched=True)
        elif os.path.isabs(path):
            yield Folder(f"{role} {os.path.basename(path)}", os.path.dirname(path), is_searched=False)


def _beside(sources: Sequence[Path]) -> Iterator[Folder]:
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(sources):
        numbers.setdefault(os.path.dirname(source), []).append(str(number))
    for path, of_sources in numbers.items():
        yield Folder(f"source {' '.join(of_sources)}", path, is_searched=False)


def _on_this_machine(kind: str, inputs: BuildInputs) -> Iterator[Folder]:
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
    """Return the folders of one kind of search.

    Folders of one role stand in the order in which they were given. Nothing here knows the order of the roles.
    """
    if kind == HEADER:
        named = [
            *_beside(inputs.all_sources),
            *(Folder("-I", str(path), is_searched=True) for path in inputs.include_paths),
            *_named_in("c++", inputs.cxx_flags),
            *_named_in("nvcc", inputs.nvcc_flags),
        ]
    else:
        named = list(_named_in("link", inputs.link_flags))
    every = [*(folder._replace(place=place) for place, folder in enumerate(named)), *_on_this_machine(kind, inputs)]
    return [folder for folder in every if not (folder.is_searched and flag_paths.is_system_folder(folder.path))]
