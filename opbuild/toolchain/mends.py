"""Mends compile and link commands that would fail as written. Each mend is a pure function from words to words.

Run-time builds and packages share these mends. The mends for GPU architectures are in `cuda/arch_mends.py`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from opbuild.toolchain.compiler import Words

_STANDARD = re.compile(r"(?:^|(?<=std=))(c|gnu)\+\+([0-9][0-9a-z])\b")
_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
_LIBRARY_FLAG = re.compile(r"(?<![^,])-l(\w+)(?![^,])")  # a whole word, or an item of a -Wl list


def with_standard(words: Sequence[str], oldest: int) -> tuple[Words, dict[str, str]]:
    """Raise each -std that is older than C++`oldest`. Return the new words, and a map from old to new standards."""
    raised: dict[str, str] = {}

    def new_enough(standard: re.Match[str]) -> str:
        dialect, year = standard.groups()
        if _YEARS.get(year, int(year) if year.isdigit() else oldest) >= oldest:
            return standard[0]
        return raised.setdefault(standard[0], f"{dialect}++{oldest}")

    def mended(before: str, word: str) -> str:
        names_a_standard = before in ("-std", "--std") or re.match(r"(?!-D).*-std=", word)
        return _STANDARD.sub(new_enough, word) if names_a_standard else word

    return tuple(map(mended, ("", *words), words)), raised


def libraries_in(words: Iterable[str]) -> set[str]:
    """Return the NAME of each -lNAME, in any spelling that `with_libraries` replaces."""
    return {name for word in words for name in _LIBRARY_FLAG.findall(word)}


def with_libraries(words: Iterable[str], paths: Mapping[str, str]) -> Words:
    """Replace each -lNAME by its path in `paths`. NVIDIA's wheels have only libNAME.so.13, which -l would miss."""
    return tuple(_LIBRARY_FLAG.sub(lambda flag: paths.get(flag[1], flag[0]), word) for word in words)


def as_system_folders(folders: Iterable[str]) -> Words:
    return tuple(word for folder in folders for word in ("-isystem", folder))
