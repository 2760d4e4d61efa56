"""Runs compilers and other tools in a controlled environment, and writes wrapper scripts for commands."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import children, programs, scratch
from opbuild.base.system.children import Answer
from opbuild.errors import OpBuildError

_FOR_COMPILER_CACHES = {
    # Turn off the direct mode of ccache and sccache: it misses a new header that shadows an old header.
    "CCACHE_NODIRECT": "1",
    "CCACHE_NODEPEND": "1",
    "SCCACHE_DIRECT": "false",
    "CCACHE_BASEDIR": "",  # otherwise ccache rewrites the paths in the compiler's depfile
}


def environment() -> dict[str, str]:
    """Return the environment for compilers, and for the processes that run compilers."""
    temporary = scratch.for_tools()
    return settings.child_environment() | _FOR_COMPILER_CACHES | ({"TMPDIR": str(temporary)} if temporary else {})


def ask(command: Sequence[str], *, stdin: str = "", cwd: Path | None = None, timeout: float | None = None) -> Answer:
    """Run a tool to its end, with the variables that compilers get."""
    if not programs.locate(command[0]):
        return Answer("", Problem(Kind.NO_PROGRAM, "is not a program", command[0]))
    return children.run(command, environment(), stdin=stdin, cwd=cwd, timeout=timeout or children.TIMEOUT)


def ninja() -> str:
    """Return ninja's path. Prefer the ninja package's program, which is not on PATH unless the venv is activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if program := programs.locate(os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    if program := programs.locate("ninja"):
        return program
    raise OpBuildError("cannot build", "ninja", "none in this Python or on PATH", "pip install --force-reinstall ninja")


def python_for_a_trial(variables: Mapping[str, str] | None = None) -> children.Python:
    """Start a child Python for test-loading a new library. Importing torch can be slow, so calls get ten minutes."""
    # Without these options, a library built with ASan refuses to load into a Python that was built without ASan.
    for_sanitizers = {"ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0"}
    return children.Python({**for_sanitizers, **(variables or settings.environment())}, timeout=600)


def file_identity(command: Sequence[str]) -> list[object]:
    """Return a value that changes when any program in the command is replaced or edited."""
    identity: list[object] = []
    for word in command:
        path = word if os.path.isfile(word) else programs.locate(word)
        if path:
            status = os.stat(path)
            identity.append([os.path.realpath(path), status.st_size, status.st_mtime_ns])
        else:
            identity.append(word)
    return identity


def script_for(command: Sequence[str]) -> str:
    """Return a shell script that runs `command` with the script's arguments appended."""
    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'


def write_program(path: Path, script: str) -> None:
    path.write_bytes(os.fsencode(script))
    path.chmod(0o755)
