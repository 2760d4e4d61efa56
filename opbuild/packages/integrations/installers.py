"""Finds the installer that has started this build backend, by looking at the parent process."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import psutil


class Parent(NamedTuple):
    """Describes the process that has started this one."""

    program: str
    words: list[str]  # with the program's name
    variables: dict[str, str]
    cwd: str
    standard_error: str  # a path that leads to it

    @property
    def poetry(self) -> list[str]:
        """Return the words that start poetry, or [] if the parent is another program."""
        places = (place for place, word in enumerate(self.words[:4]) if Path(word).name == "poetry")
        return next((self.words[: place + 1] for place in places), [])


def parent() -> Parent:
    process = psutil.Process(os.getppid())
    return Parent(process.exe(), process.cmdline(), process.environ(), process.cwd(), f"/proc/{process.pid}/fd/2")
