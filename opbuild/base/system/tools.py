"""Asks a compiler or another tool a question, and writes the scripts that stand for a command."""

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
    # One that skips the preprocessor misses a header that has come to hide another.
    "CCACHE_NODIRECT": "1",
    "CCACHE_NODEPEND": "1",
    "SCCACHE_DIRECT": "false",
    "CCACHE_BASEDIR": "",  # or it rewrites the paths in the compiler's list
}


def environment() -> dict[str, str]:
    """Return the variables for compilers, and for the processes that run them."""
    temporary = scratch.for_tools()
    return settings.child_environment() | _FOR_COMPILER_CACHES | ({"TMPDIR": str(temporary)} if temporary else {})


def ask(command: Sequence[str], *, stdin: str = "", cwd: Path | None = None, timeout: float | None = None) -> Answer:
    """Run a tool to its end, with the variables that compilers get."""
    if not programs.locate(command[0]):
        return Answer("", Problem(Kind.NO_PROGRAM, "is not a program", command[0]))
    return children.run(command, environment(), stdin=stdin, cwd=cwd, timeout=timeout or children.TIMEOUT)


def ninja() -> str:
    """Return ninja, and prefer the package's own: it is not on PATH when a venv has not been activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if program := programs.locate(os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    if program := programs.locate("ninja"):
        return program
    raise OpBuildError("cannot build", "ninja", "none in this Python or on PATH", "pip install --force-reinstall ninja")


def python_for_a_trial(variables: Mapping[str, str] | None = None) -> children.Python:
    """Start a Python in which to open a new library. It may have to import torch, so it gets ten minutes."""
    # A sanitizer's runtime would otherwise refuse to start in a Python that was not linked to it.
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
    """Return shell text that makes one program of a command of several words."""
    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'


def write_program(path: Path, script: str) -> None:
    path.write_bytes(os.fsencode(script))
    path.chmod(0o755)
