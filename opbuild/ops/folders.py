"""The folders in which a build of an op may look for files today, each with the part that it plays."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild import settings
from opbuild.ops import digest, flag_paths
from opbuild.ops.definition import BuildInputs

KINDS = HEADER, LIBRARY = "header", "library"  # of search

_VARIABLES = {HEADER: ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH"), LIBRARY: ("LIBRARY_PATH",)}
_LOCAL = {HEADER: "/usr/local/include", LIBRARY: "/usr/local/lib"}


class Folder(NamedTuple):
    """One folder in one part."""

    role: str  # all that decides when a tool looks there, such as "c++ -isystem". It holds no folder's path.
    path: str
    # Or else only the files that lie in it reach into it, as a source does with #include "x.h".
    is_searched: bool
    place: int | None = None  # among the folders that the op names; None for one of this machine's

    @property
    def mark(self) -> str:
        """A digest by which the path is known again."""
        return digest.of_value(self.path)[:12]


def _named_in(tool: str, flags: Iterable[str]) -> Iterator[Folder]:
    for path in flag_paths.paths_in(flags):
        role = f"{tool} {path.route}{path.option}"
        if path.option in flag_paths.FOLDER_OPTIONS:
            yield Folder(role, str(path), is_searched=True)
        elif os.path.isabs(path):
            yield Folder(f"{role} {os.path.basename(path)}", os.path.dirname(path), is_searched=False)


def _beside(sources: Sequence[Path]) -> Iterator[Folder]:
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(sources):
        numbers.setdefault(os.path.dirname(source), []).append(str(number))
    for path, of_sources in numbers.items():
        yield Folder(f"source {' '.join(of_sources)}", path, is_searched=False)


def _of_the_machine(kind: str, inputs: BuildInputs) -> Iterator[Folder]:
    for path in inputs.site_include_dirs if kind == HEADER else inputs.site_library_dirs:
        yield Folder("site", path, is_searched=True)
    for variable in _VARIABLES[kind]:
        for path in settings.search_folders(variable):
            yield Folder(variable, path, is_searched=True)
    yield Folder("local", _LOCAL[kind], is_searched=True)


def of(kind: str, inputs: BuildInputs) -> list[Folder]:
    """Folders of one role stand in the order in which they were given. Nothing here knows the order of the roles."""
    if kind == HEADER:
        named = [
            *_beside((*inputs.sources, *(inputs.nvrtc.sources if inputs.nvrtc else ()))),
            *(Folder("-I", str(path), is_searched=True) for path in inputs.include_dirs),
            *_named_in("c++", inputs.cxx_flags),
            *_named_in("nvcc", inputs.nvcc_flags),
        ]
    else:
        named = list(_named_in("link", inputs.link_flags))
    every = [*(folder._replace(place=place) for place, folder in enumerate(named)), *_of_the_machine(kind, inputs)]
    return [folder for folder in every if not (folder.is_searched and flag_paths.is_system_folder(folder.path))]
