"""Catches the commands that torch and setuptools are about to run, whoever has written them."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.base import settings
from opbuild.base.system import children, tools
from opbuild.cache.deps.inputs import Words
from opbuild.toolchain import torch_build


class Step(NamedTuple):
    """One command, and where it would run."""

    words: Words
    cwd: Path


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give an object, a class or a module this attribute for a while."""
    had_it, old = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_it:
            setattr(owner, name, old)
        else:
            delattr(owner, name)


def _steps_of_ninja(folder: Path) -> list[Step]:
    """Ask ninja for the commands of the build file in this folder, in an order in which they can run."""
    answer = children.run([tools.ninja(), "-t", "commands"], settings.environment(), cwd=folder)
    if answer.problem:
        raise answer.problem.error("ninja cannot read the build file that torch has written")
    return [Step(tuple(shlex.split(line)), folder) for line in answer.output.splitlines()]


@contextlib.contextmanager
def handed_to(take: Callable[[Step], None], compiler: Any) -> Iterator[None]:
    """Give `take` each command of ninja's and of setuptools' compiler, and run none."""

    def in_place_of_ninja(build_directory: str, *_: object, **__: object) -> None:
        for step in _steps_of_ninja(Path(build_directory).absolute()):
            take(step)

    def in_place_of_setuptools(_: object, command: Sequence[Any], **__: object) -> None:
        take(Step(tuple(map(os.fsdecode, command)), Path.cwd()))

    runs_commands = "call" if hasattr(compiler, "call") else "spawn"  # setuptools has renamed it
    with (
        replaced(sys.modules[torch_build.CPP_EXTENSION], "_run_ninja_build", in_place_of_ninja),
        replaced(type(compiler), runs_commands, in_place_of_setuptools),
    ):
        yield
