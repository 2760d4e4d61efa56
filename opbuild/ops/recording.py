"""Turns a tool's list of the files that it read into the dependencies that an entry keeps."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from opbuild.ops import flag_paths
from opbuild.ops.dependencies import LIBRARY, Copy, Dependency, SearchFolders, is_shared_library

# The compiler's and the system's own files. They differ from node to node, and no op is stale on their account.
_OF_THE_SYSTEM = re.compile(
    r"^/usr/include/|^/(?:usr/)?lib(?:32|64)?/(?:[\w-]+-linux-\w+/)?[^/]+$|^/usr/[\w-]+-linux-\w+/"
    r"|/lib(?:64)?/(?:gcc|gcc-cross|clang)/|/include/c\+\+/|/sysroot/|/libstdc\+\+[^/]*$"
)
_MENTION = re.compile(rb'(#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*["<]([^">\n]+)[">]')


def _counts(folders: SearchFolders, kind: str, path: str) -> bool:
    for folder in folders.own[kind]:
        if path.startswith(f"{folder}/") and not flag_paths.is_system_folder(folder):
            return True
    return not (is_shared_library(path) or _OF_THE_SYSTEM.search(os.path.normpath(path)))


def _shortest_name(folders: SearchFolders, kind: str, path: str) -> str:
    names = [path.removeprefix(f"{folder}/") for folder in folders.all[kind] if path.startswith(f"{folder}/")]
    return min(names, key=len, default=path)


def _dependency(folders: SearchFolders, kind: str, name: str, path: str) -> Dependency:
    """The file at `path`, and those that a search for `name` meets before it."""
    if not folders.digest_of(path):
        raise FileNotFoundError(2, "the build read this file, and now it cannot be read", path)
    copies = []
    for found in folders.search(folders.all[kind], name):
        folder = found.path.removesuffix(f"/{name}")
        marks = folders.marks_of(folder) if folder in folders.own[kind] else []
        copies.append(Copy(found.digest, " ".join(marks)))
        if found.path == path:
            break
    return Dependency(kind, name, tuple(copies))


def _alternatives(dependency: Dependency, path: str) -> Iterator[tuple[str, bool]]:
    """Names that would change the build if files of those names appeared, and whether each is only tested for."""
    if dependency.kind == LIBRARY:
        if dependency.name.endswith(".a"):
            yield f"{dependency.name.removesuffix('.a')}.so", False  # the linker would prefer that
        return
    with open(path, "rb") as file:
        mentions = _MENTION.findall(file.read())
    for directive, mentioned in mentions:
        name = os.fsdecode(mentioned)
        beside_the_includer = os.path.join(os.path.dirname(dependency.name), name)
        for spelling in {name, beside_the_includer}:
            yield spelling, directive.startswith(b"__has")


def record(folders: SearchFolders, kind: str, paths: Iterable[str]) -> tuple[Dependency, ...]:
    """The dependencies for the files at `paths`. Those of the system are left out."""
    read = [path for path in dict.fromkeys(paths) if _counts(folders, kind, path)]
    recorded = [_dependency(folders, kind, _shortest_name(folders, kind, path), path) for path in read]

    is_tested_for: dict[str, bool] = {}  # each name that was looked for, and whether any file only asks if it exists
    for dependency, path in zip(recorded, read, strict=True):
        for name, is_test in _alternatives(dependency, path):
            is_tested_for[name] = is_tested_for.get(name, False) or is_test

    was_read = set(map(os.path.normpath, read))
    for name, is_test in is_tested_for.items():
        existing = [found.path for found in folders.search(folders.own[kind], name)]
        used = [path for path in existing if os.path.normpath(path) in was_read]
        if not existing:
            recorded.append(Dependency(kind, name))
        elif used:  # a file can be hidden under each name by which it is reached
            recorded.append(_dependency(folders, kind, name, used[-1]))
        elif is_test:
            recorded.append(_dependency(folders, kind, name, existing[0]))

    recorded.sort(key=lambda dependency: len(dependency.copies))
    fullest = {dependency.name: dependency for dependency in recorded}
    return tuple(sorted(fullest.values()))
