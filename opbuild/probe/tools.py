"""Runs a tool to ask it a question, and identifies a tool without running it."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild import settings
from opbuild.probe import diagnose, scratch
from opbuild.problems import Kind, Problem

PATIENCE = 120  # seconds; a first start from a cold network file system is slow

# A program that ignores SIGCHLD, or reaps its own children, would see every tool succeed. So a shell reports.
_STATUS = "\nopbuild-status "
_REPORTING_SHELL = ("/bin/sh", "-c", f'"$@"; printf "{_STATUS}%s\n" $?', "sh")


class Answer(NamedTuple):
    """All that a tool printed, and why it failed if it did."""

    output: str
    problem: Problem | None = None


def environment() -> dict[str, str]:
    """For compilers and for the processes that run them."""
    temporary = scratch.for_tools()
    return settings.child_environment() | ({"TMPDIR": str(temporary)} if temporary else {})


def ask(
    command: Sequence[str],
    *,
    stdin: str = "",
    cwd: Path | None = None,
    variables: Mapping[str, str] | None = None,
    patience: float = PATIENCE,
) -> Answer:
    """Run a command to its end. `variables` replaces the environment that compilers get."""
    if not locate(command[0]):
        return Answer("", Problem(Kind.NO_PROGRAM, "is not a program", command[0]))
    variables = environment() if variables is None else variables
    place = cwd or variables.get("TMPDIR", "/tmp")
    try:
        printed = _run([*_REPORTING_SHELL, *command], stdin, cwd, variables, patience)
    except subprocess.TimeoutExpired:
        return Answer("", Problem(Kind.NO_ANSWER, f"gave no answer in {patience:g} s"))
    except OSError as error:
        return Answer("", diagnose.of_os_error(error, place).about("cannot be run"))
    output, reported, rest = printed.rpartition(_STATUS)
    status, _, late = rest.partition("\n")  # a wrapper's background job may print after the wrapper has ended
    output += late
    if not reported:
        return Answer(printed, diagnose.of_output(printed, place, otherwise="its shell was stopped"))
    if status == "0":
        return Answer(output)
    return Answer(output, diagnose.of_output(output, place, otherwise=diagnose.ending(int(status))))


def _run(command: Sequence[str], stdin: str, cwd: Path | None, variables: Mapping[str, str], patience: float) -> str:
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=variables,
        cwd=cwd,
        start_new_session=True,
    ) as shell:
        try:
            return shell.communicate(stdin, timeout=patience)[0]
        except BaseException:
            with contextlib.suppress(OSError):
                os.killpg(shell.pid, signal.SIGKILL)
            raise


def python_command(module: str, *arguments: str) -> list[str]:
    """The command for a Python that finds what this one finds, and calls `main(*arguments)` in `module`."""
    options = {"-I": sys.flags.isolated, "-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    options |= {"-S": sys.flags.no_site, "-B": sys.dont_write_bytecode}
    folders = []
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # a relative entry, and the working directory is gone
            folders.append(os.path.abspath(entry))
    code = f"import sys; sys.path[:] = {folders!a}; import {module}; {module}.main(*sys.argv[1:])"
    return [sys.executable, *(option for option, is_set in options.items() if is_set), "-c", code, *arguments]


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
            identity.append([os.path.realpath(path), status.st_size, status.st_mtime_ns])
        else:
            identity.append(word)
    return identity


def write_script(path: Path, command: Sequence[str], *, first: str = "") -> None:
    """Make one program of a command of several words. `first` is shell text that runs before it."""
    path.write_bytes(os.fsencode(f'#!/bin/sh\n{first}\nexec {shlex.join(command)} "$@"\n'))
    path.chmod(0o755)
