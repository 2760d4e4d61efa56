"""Finds programs without running any. A warm load comes here, so it imports little."""

from __future__ import annotations

import os
import shutil

from opbuild.base import settings

USUAL_COMPILERS = ("c++", "g++", "clang++")


def locate(word: str) -> str | None:
    found = shutil.which(os.path.expanduser(word))
    return os.path.abspath(found) if found else None


def located(words: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the command with an absolute path for each program, as builds run elsewhere. None if it is missing."""
    if not words or not (program := locate(words[0])):
        return None
    return (program, *((locate(word) or word) if "/" in word else word for word in words[1:]))


def cxx() -> tuple[str, ...] | None:
    """Return the command of the C++ compiler that CXX names, or else of the usual one."""
    if chosen := settings.words("CXX"):
        return located(chosen)
    return next((command for name in USUAL_COMPILERS if (command := located((name,)))), None)
