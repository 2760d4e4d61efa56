"""Formats that the commands share."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opbuild.errors import OpBuildError

if TYPE_CHECKING:
    from opbuild.jit.building.commands import Commands
    from opbuild.prebuild.entries import PlannedEntry


def prepare_streams() -> None:
    """Let any path be printed, and give a closed stream something to write to."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            setattr(sys, name, open(number, "w", closefd=False))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed and users' builders print and log to stdout, which would spoil a JSON report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def error_fields(error: OpBuildError) -> dict[str, Any]:
    return dict(zip(("summary", "needed", "found", "fix", "log"), error.args, strict=True))


def job_fields(job: PlannedEntry, commands: Commands | None) -> dict[str, Any]:
    plan = job.plan
    return {
        "op": plan.op,
        "target": plan.label,
        "reasons": [*job.reasons, *plan.notes],
        "tools": plan.tools,
        "cxx_flags": plan.cxx_flags,
        "nvcc_flags": plan.nvcc_flags,
        "nvrtc_flags": plan.nvrtc_flags,
        "link_flags": plan.link_flags,
        "commands": commands.in_order if commands else [],
        "key": plan.key,
    }


def job_rows(fields: dict[str, Any]) -> list[tuple[str, str]]:
    reasons = [("why", reason) for reason in fields["reasons"]]
    commands = [("run", shlex.join(command)) for command in fields["commands"]]
    return [*reasons, ("tools", fields["tools"]), ("nvrtc", shlex.join(fields["nvrtc_flags"])), *commands]


def print_rows(rows: Sequence[tuple[str, str]], indent: int = 2, width: int = 8) -> None:
    """A label that repeats the one above is left blank."""
    previous = None
    for label, text in rows:
        if text:
            print(f"{' ' * indent}{'' if label == previous else label:<{width}}{text}")
            previous = label


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """In columns, each as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
