"""An op's flags as the earlier releases sorted and read them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbuild.cache.deps.inputs import BuildInputs
from opbuild.toolchain.flags import flag_words, resolving

_HEADER_OPTIONS = ("-iquote", "-isystem", "-idirafter")  # in the order of the search, where -I comes second
_PATH_FOLLOWS = ("-I", "-L", "-include", *_HEADER_OPTIONS)
_PATH_ATTACHED = r"(-iquote|-idirafter|-include|-L|-Wl,-L,?|)(/[^,]*)"
_LINKED_FILES = (".a", ".o")
_HOST_FEATURE = (
    r"-Xcompiler=-m(?:(?:avx|amx|apx|s?sse[34]|fma|bmi|sha|xsave|v?pclmul).*"
    r"|f16c|lzcnt|movbe|popcnt|cx16|v?aes|gfni|adx|xop|tbm)"
)


def _with_response_files_unread(inputs: BuildInputs) -> BuildInputs:
    folder = inputs.build_directory
    for_cxx, for_nvcc, for_link = (
        flag_words.starting_at(folder, words) if folder else words for words in inputs.flags_as_given
    )
    cxx, link = resolving.resolve_cxx("", for_cxx).flags, resolving.resolve_link("", for_link)
    link += tuple(flag for flag in cxx if flag.startswith("-fopenmp") and flag not in link)
    return inputs._replace(cxx_flags=cxx, nvcc_flags=resolving.resolve_nvcc("", for_nvcc).flags, link_flags=link)


def as_they_were(inputs: BuildInputs) -> BuildInputs:
    """Each -I went to the include folders, and nvcc's host compiler lost the flags that turn a feature on."""
    inputs = _with_response_files_unread(inputs) if inputs.flags_as_given else inputs
    folders = list(inputs.include_paths)

    def is_too_old(flag: str) -> bool:
        year = re.fullmatch(r"-std=(?:c|gnu)\+\+([0-2][0-9])", flag)
        return bool(year and int(year[1]) < inputs.oldest_standard)

    def kept(flags: Iterable[str]) -> Iterator[str]:
        words = iter(flags)
        for word in words:
            if word == "-I":
                folders.append(Path(next(words)))
            elif not (re.fullmatch(_HOST_FEATURE, word) or is_too_old(word)):
                yield word

    cxx_flags, nvcc_flags = tuple(kept(inputs.cxx_flags)), tuple(kept(inputs.nvcc_flags))
    return inputs._replace(cxx_flags=cxx_flags, nvcc_flags=nvcc_flags, include_paths=tuple(dict.fromkeys(folders)))


def _paths_in(flags: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each flag as (option, path) if it names a search folder or an input by its path, and else as (flag, "")."""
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
    """What is left of the flags when the op is moved: the paths of files that are checked by content go.

    Any other path stays, such as a shared library's, which the op may hold on to.
    """
    kept = []
    for option, path in _paths_in(flags):
        is_checked = option == "-include" or path.endswith(_LINKED_FILES)
        if option == "-iquote":  # unlike the other folders, it serves only some of the #includes
            kept.append(option)
        elif option not in ("-L", *_HEADER_OPTIONS):
            kept.append(option + (os.path.basename(path) if is_checked else path))
    return kept


def header_folders(flags: Iterable[str], include_dirs: Iterable[Path]) -> list[str]:
    """The folders that the compiler searches, in its order, after those of the headers that -include names."""
    found = list(_paths_in(flags))

    def given_to(wanted: str) -> list[str]:
        return [path for option, path in found if option == wanted]

    forced = [os.path.dirname(path) for path in given_to("-include") if os.path.isabs(path)]
    folders = [*forced, *given_to("-iquote"), *map(str, include_dirs), *given_to("-isystem"), *given_to("-idirafter")]
    return list(map(os.path.normpath, folders))


def library_folders(flags: Iterable[str]) -> list[str]:
    """The folders of the files that are linked by their paths, and then those that the linker searches."""
    found = list(_paths_in(flags))
    of_files = [os.path.dirname(path) for option, path in found if not option and path.endswith(_LINKED_FILES)]
    searched = [path for option, path in found if option == "-L"]
    return list(map(os.path.normpath, [*of_files, *searched]))
