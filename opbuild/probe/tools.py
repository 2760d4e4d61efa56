"""Runs a tool to ask it a question, and identifies a tool without running it."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opbuild import settings
from opbuild.errors import shorten

PATIENCE = 120  # seconds; a first start from a cold network file system is slow


@dataclass(frozen=True)
class Answer:
    output: str
    problem: str  # empty on success


def ending(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with status {code}"


def first_error(output: str) -> str:
    """The first line that reports a cause, and not an echo of one."""
    causes = ("error", "fatal", "undefined ", "cannot ", "no space left", "killed", "quota", "not found")
    echoes = ("ninja:", "FAILED:", "[", "collect2", "In file included", "Error building extension", " ")
    lines = [line for line in output.splitlines() if line.strip()]
    for line in lines:
        lower = line.lower()
        if not line.startswith(echoes) and "warning:" not in lower and "note:" not in lower:
            # A command line that ninja repeats may hold -Werror or a file named errors.cpp.
            words = " ".join(word for word in lower.split() if not word.startswith("-") and "/" not in word)
            if any(cause in words for cause in causes):
                return shorten(line.strip())
    return shorten(lines[-1].strip()) if lines else ""


def ask(command: Sequence[str], stdin: str = "", cwd: str | None = None) -> Answer:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=settings.child_environment() | ({"TMPDIR": "."} if cwd else {}),
            cwd=cwd,
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return Answer("", f"gave no answer in {PATIENCE} s")
    except OSError as error:
        return Answer("", f"cannot be run: {error.strerror}")
    if done.returncode == 0:
        return Answer(done.stdout, "")
    return Answer(done.stdout, (done.returncode > 0 and first_error(done.stdout)) or ending(done.returncode))


def locate(word: str) -> str | None:
    found = shutil.which(os.path.expanduser(word))
    return os.path.abspath(found) if found else None


def file_identity(command: Sequence[str]) -> list[object]:
    """Changes when any program in the command is replaced or edited."""
    identity: list[object] = []
    for word in command:
        path = word if os.path.isfile(word) else locate(word)
        if path:
            status = os.stat(path)
            identity.append((os.path.realpath(path), status.st_size, status.st_mtime_ns))
        else:
            identity.append(word)
    return identity


def write_script(path: Path, command: Sequence[str], without: str = "") -> None:
    """Make one program of a command of several words. It drops any argument equal to `without`."""
    drop = f'for a; do shift; [ "$a" = {shlex.quote(without)} ] || set -- "$@" "$a"; done\n' if without else ""
    path.write_bytes(os.fsencode(f'#!/bin/sh\n{drop}exec {shlex.join(command)} "$@"\n'))
    path.chmod(0o755)
