"""Finds the search folders and the input files that an op's flags name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable

from opbuild.toolchain.flags.options import Trait, flags_that_may_read, having

_FOLDER_OPTIONS = having(Trait.FOLDER)
_OPTIONS = frozenset({*_FOLDER_OPTIONS, *having(Trait.FILE)})
_ATTACHED = r"(--[a-z-]+=|-I|-L|-iquote|-isystem|-idirafter|-include|-imacros|-T(?=[./]))([^-=].*)"
_LISTS, _FORWARDERS = having(Trait.LIST), having(Trait.FORWARDS)
_LINKED_FILES = (".a", ".o")


class NamedPath(str):
    """A path that a flag names, together with that flag's option."""

    option: str  # such as -I; empty for a file that is linked
    route: str  # such as "-Wp,", if the option goes through the driver to another tool

    @property
    def is_folder(self) -> bool:
        return self.option in _FOLDER_OPTIONS


def rewritten(flags: Iterable[str], replace: Callable[[NamedPath], str]) -> list[str]:
    """Return the flags, with `replace` applied to each path of a search folder or of an input."""
    words, awaited, route = [], "", ""

    def replaced(option: str, text: str) -> str:
        path = NamedPath(text)
        path.option, path.route = option, route
        return replace(path)

    def rewritten_flag(flag: str) -> str:
        nonlocal awaited
        option, awaited = awaited, ""
        if option:
            return replaced(option, flag)
        attached = re.fullmatch(_ATTACHED, flag) if flag.startswith(("-I", "-L", "-i", "-T", "--")) else None
        if flag in _OPTIONS:
            awaited = flag
        elif attached and attached[1].rstrip("=") in _OPTIONS:
            return attached[1] + replaced(attached[1].rstrip("="), attached[2])
        elif flag.endswith(_LINKED_FILES) and not flag.startswith("-"):
            return replaced("", flag)
        return flag

    for word in flags:
        if word in _FORWARDERS:
            route = word
            words.append(word)
        elif word.startswith(_LISTS):
            route = next(filter(word.startswith, _LISTS))
            words.append(route + ",".join(map(rewritten_flag, word.removeprefix(route).split(","))))
            route = ""
        else:
            words.append(rewritten_flag(word))
            route = ""
    return words


def paths_in(flags: Iterable[str]) -> list[NamedPath]:
    found: list[NamedPath] = []

    def note(path: NamedPath) -> str:
        found.append(path)
        return path

    rewritten(flags, note)
    return found


def absolute(path: str) -> str:
    """Return the absolute path. Unlike os.path.abspath, follow a symlink before `..`, as a compiler does."""
    if ".." in path and os.path.realpath(path) != os.path.realpath(os.path.abspath(path)):
        return os.path.realpath(path)
    return os.path.abspath(path)


def made_absolute(flags: Iterable[str]) -> tuple[str, ...]:
    """Make the flags' paths absolute, since builds run in another folder.

    A file name that does not exist in the working directory stays relative, so that the tool searches for the file.
    """

    def resolve(path: NamedPath) -> str:
        return absolute(path) if path.is_folder or os.path.isfile(path) else path

    return tuple(rewritten(flags, resolve))


def without_folders(flags: tuple[str, ...]) -> list[str]:
    """Drop the search folders and cut input files to their base names, so that a moved op has the same flags.

    The folders' contents are checked separately. Other paths stay, such as the path of a shared library, because the
    built op may record that path.
    """
    if "-I-" in flags:  # the position of -I- among the folders changes the search
        return list(flags)
    gone = "\0"

    def remains(path: NamedPath) -> str:
        if path.is_folder:
            return gone
        return os.path.basename(path) if os.path.isabs(path) else path

    only_a_folder = {gone, *_FOLDER_OPTIONS, *(option + gone for option in _FOLDER_OPTIONS)}
    return [word for word in rewritten(flags, remains) if word not in only_a_folder]


def is_system_folder(folder: str) -> bool:
    return bool(re.fullmatch(r"/usr/include|/(?:usr/)?lib(?:32|64)?(?:/[\w-]+-linux-\w+)?", folder))


def other_files_in(flags: Iterable[str]) -> list[str]:
    """Return the files in the flags that `paths_in` misses, such as plugins and profiles. No depfile lists them."""
    paths = []
    for word in flags_that_may_read(rewritten(flags, lambda _: "")):
        if not word.startswith("-D"):
            paths += re.findall(r"(?:^@?|[=,]@?)(/[^,]+)", word)
    return list(filter(os.path.isfile, paths))
