"""Formats the text and JSON output that several commands share."""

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
    from opbuild.prebuild.batch import PlannedEntry


def prepare_streams() -> None:
    """Point a closed stdout or stderr at /dev/null, and make both escape characters that they cannot encode."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            setattr(sys, name, open(number, "w", closefd=False))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _as_json(value: object) -> object:
    if isinstance(value, OpBuildError):
        return dict(zip(("summary", "needed", "found", "fix", "log"), value.args, strict=True))
    return str(value)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=_as_json))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr. DeepSpeed and users' builders print to stdout, which would spoil a JSON report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def plan_fields(planned: PlannedEntry, commands: Commands | None) -> dict[str, Any]:
    plan = planned.plan
    return {
        "op": plan.op,
        "target": plan.label,
        "reasons": [*planned.reasons, *plan.notes],
        "tools": plan.tools,
        "cxx_flags": plan.cxx_flags,
        "nvcc_flags": plan.nvcc_flags,
        "nvrtc_flags": plan.nvrtc_flags,
        "link_flags": plan.link_flags,
        "commands": commands.in_order if commands else [],
        "key": plan.key,
    }


def plan_rows(fields: dict[str, Any]) -> list[tuple[str, str]]:
    reasons = [("why", reason) for reason in fields["reasons"]]
    commands = [("run", shlex.join(command)) for command in fields["commands"]]
    return [*reasons, ("tools", fields["tools"]), ("nvrtc", shlex.join(fields["nvrtc_flags"])), *commands]


def print_rows(rows: Sequence[tuple[str, str]], indent: int = 2, width: int = 8) -> None:
    """Print (label, text) rows. Skip rows with no text, and leave out a label that repeats the previous label."""
    previous = None
    for label, text in rows:
        if text:
            print(f"{' ' * indent}{'' if label == previous else label:<{width}}{text}")
            previous = label


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print the rows in columns, each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
