"""Finds programs without running them. A warm load imports this module, so its imports must stay few."""

from __future__ import annotations

import os
import shutil

from opbuild.base import settings

USUAL_COMPILERS = ("c++", "g++", "clang++")


def locate(word: str) -> str | None:
    found = shutil.which(os.path.expanduser(word))
    return os.path.abspath(found) if found else None


def located(words: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the command with absolute program paths, as builds run elsewhere, or None if its program is missing."""
    if not words or not (program := locate(words[0])):
        return None
    return (program, *((locate(word) or word) if "/" in word else word for word in words[1:]))


def cxx() -> tuple[str, ...] | None:
    """Return the command that CXX names, or else the first of USUAL_COMPILERS on PATH. Return None if not found."""
    if chosen := settings.words("CXX"):
        return located(chosen)
    return next((command for name in USUAL_COMPILERS if (command := located((name,)))), None)
