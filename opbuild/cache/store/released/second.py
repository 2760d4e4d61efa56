"""Checks the second release's `files_read`, by looking each name up in one flat list of folders.

If several folders hold headers of the same name, this check can miss a change.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import digest
from opbuild.cache.deps.folders import HEADER, LIBRARY
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.deps.scanner import is_shared_library, library_name_digest

_DIGEST_LENGTH, _MARK_LENGTH = 32, 12
_HEADER_OPTIONS = ("-iquote", "-isystem", "-idirafter")  # in the order of the search, where -I comes second
_PATH_FOLLOWS = ("-I", "-L", "-include", *_HEADER_OPTIONS)
_PATH_ATTACHED = r"(-iquote|-idirafter|-include|-L|-Wl,-L,?|)(/[^,]*)"
_LINKED_FILES = (".a", ".o")


def _paths_in(flags: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (option, path) for each flag that names a search folder or an input file, and (flag, "") for the rest."""
    words = iter(flags)
    for word in words:
        if word in _PATH_FOLLOWS:
            yield word, next(words, "")
        elif "/" in word and (attached := re.fullmatch(_PATH_ATTACHED, word)):
            option, path = attached.groups()
            yield "-L" if "-L" in option else option, path
        else:
            yield word, ""


def without_folders(flags: Iterable[str]) -> list[str]:
    """Return the flags without the paths that change when the op is moved.

    Search folders are dropped, and a file that is checked by content keeps only its base name. Any other path stays,
    such as a shared library's, because the built op may contain that path.
    """
    kept = []
    for option, path in _paths_in(flags):
        is_checked = option == "-include" or path.endswith(_LINKED_FILES)
        if option == "-iquote":  # keep the option: unlike the others, -iquote applies only to #include "x.h"
            kept.append(option)
        elif option not in ("-L", *_HEADER_OPTIONS):
            kept.append(option + (os.path.basename(path) if is_checked else path))
    return kept


def _header_folders(flags: Iterable[str], include_dirs: Iterable[Path]) -> list[str]:
    """Return the folders of the -include files, and then the compiler's search folders in search order."""
    found = list(_paths_in(flags))

    def given_to(wanted: str) -> list[str]:
        return [path for option, path in found if option == wanted]

    forced = [os.path.dirname(path) for path in given_to("-include") if os.path.isabs(path)]
    folders = [*forced, *given_to("-iquote"), *map(str, include_dirs), *given_to("-isystem"), *given_to("-idirafter")]
    return list(map(os.path.normpath, folders))


def _library_folders(flags: Iterable[str]) -> list[str]:
    """Return the folders of the files that are linked by path, and then the linker's search folders."""
    found = list(_paths_in(flags))
    of_files = [os.path.dirname(path) for option, path in found if not option and path.endswith(_LINKED_FILES)]
    searched = [path for option, path in found if option == "-L"]
    return list(map(os.path.normpath, [*of_files, *searched]))


def _digest_of(path: str) -> str:
    """Return the file's digest, or "" if the file is missing or unreadable."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            return (library_name_digest(path) if is_shared_library(path) else digest.for_file(path))[:_DIGEST_LENGTH]
    return ""


class SearchFolders:
    """The folders in which a build of these inputs would look for files today. File digests are cached."""

    def __init__(self, inputs: BuildInputs) -> None:
        self._beside_sources = [str(source.parent) for source in inputs.sources]
        in_flags = _header_folders((*inputs.cxx_flags, *inputs.nvcc_flags), inputs.include_paths)
        # `own` has the op's own folders for each kind of search. `all` appends the machine's and the environment's.
        self.own = {HEADER: [*self._beside_sources, *in_flags], LIBRARY: _library_folders(inputs.link_flags)}
        site_headers = [*inputs.site_include_dirs, *settings.search_folders("CPATH", "CPLUS_INCLUDE_PATH")]
        site_libraries = [*inputs.site_library_dirs, *settings.search_folders("LIBRARY_PATH")]
        self.all = {
            HEADER: [*self.own[HEADER], *site_headers, "/usr/local/include"],
            LIBRARY: [*self.own[LIBRARY], *site_libraries, "/usr/local/lib"],
        }
        self._digest_of = functools.cache(_digest_of)

    def _search(self, folders: Iterable[str], name: str) -> Iterator[str]:
        """Yield the path of each readable file of this name, in the order of the folders."""
        paths = [name] if os.path.isabs(name) else [f"{folder}/{name}" for folder in folders]
        return filter(self._digest_of, dict.fromkeys(paths))

    def _marks_of(self, folder: str) -> list[str]:
        """Return the marks of one of the op's own folders: short digests by which a stored row recognises the folder.

        The relative path's mark survives a move of the whole project. The absolute path's mark survives a move of the
        sources alone. A source's folder gets only the relative mark, so that two checkouts give equal builds.
        """
        relative = os.path.relpath(folder, self._beside_sources[0])
        paths = [relative] if folder in self._beside_sources else [folder, relative]
        return [digest.for_value(path)[:_MARK_LENGTH] for path in paths]

    def _has_no_folder_here(self, kind: str, name: str, marks: str) -> bool:
        """Return whether the file's folder is merely absent here. A folder removed from the op's flags is an edit."""
        if os.path.isabs(name):
            return not os.path.isdir(os.path.dirname(name))
        if not marks:
            return True
        missing = [folder for folder in self.own[kind] if not os.path.isdir(folder)]
        return any(mark in marks for folder in missing for mark in self._marks_of(folder))

    def why_changed(self, kind: str, name: str, copies: list[list[str]], *, may_be_absent: bool) -> str:
        """Return how a search for `name` would end differently today, or "". The arguments are a row of `files_read`.

        `copies` has a digest and the folder's marks for each file of that name, in search order, up to the file that
        was read. The marks are empty for a folder from the environment. A missing copy is no change if its folder is
        missing too or came from the environment, or if `may_be_absent` is set.
        """
        if not copies:  # the op's own folders had no such file
            appeared = next(self._search(self.own[kind], name), None)
            return f"{appeared} is new" if appeared else ""
        today = self._search(self.all[kind], name)
        unmatched = None  # today's next file, as long as no recorded copy has matched it
        for recorded_digest, marks in copies:
            unmatched = unmatched or next(today, None)
            if unmatched and self._digest_of(unmatched) == recorded_digest:
                unmatched = None
            elif not (may_be_absent or self._has_no_folder_here(kind, name, marks)):
                return f"{unmatched} has changed" if unmatched else f"{name} is no longer found where it was"
        return f"{unmatched} has changed" if unmatched else ""
