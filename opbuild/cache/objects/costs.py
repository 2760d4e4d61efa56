"""Remembers the time and the memory that each source last took to compile, and guesses them for a new source."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import digest, records, stamps
from opbuild.cache.objects.command import Command
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store.layout import SHORT, Store

# For a guess, in seconds. Only the order of the guesses matters much.
_FOR_TORCHS_HEADERS, _FOR_EACH_KILOBYTE, _CUDA_FACTOR = 20, 1, 3


class Cost(NamedTuple):
    """The cost of one compile on one core."""

    seconds: float
    peak: int | None  # bytes; None if the seconds are only a guess


def _note(store: Store, workspace: Workspace, command: Command) -> Path:
    """Return the note's path. It depends on no text, flag or tool, so that it outlasts edits and upgrades."""
    root = workspace.checkout
    name = os.path.relpath(command.source, root) if root else command.source.name
    key = digest.for_value([name, command.is_cuda, bool(workspace.lighter_headers)])
    return store.home / "costs" / f"{workspace.label}-{key[:SHORT]}.json"


def expected(workspace: Workspace, command: Command) -> Cost:
    for store in workspace.stores:
        note = records.read(_note(store, workspace, command))
        seconds, peak = note.get("seconds"), note.get("peak")
        if isinstance(seconds, int | float) and isinstance(peak, int) and 0 < seconds < 1e6:
            return Cost(seconds * command.architectures, peak)
    status = stamps.status_of(str(command.source))
    kilobytes = status.st_size / 1000 if status else 0
    seconds = (_FOR_TORCHS_HEADERS if workspace.torch_folders else 1) + _FOR_EACH_KILOBYTE * kilobytes
    return Cost(seconds * (_CUDA_FACTOR * command.architectures if command.is_cuda else 1), None)


def remember(workspace: Workspace, command: Command, cost: Cost) -> None:
    """Save the cost. The seconds are saved for one GPU architecture, as the next build may name other GPUs."""
    note = {"source": command.source.name, "seconds": cost.seconds / command.architectures, "peak": cost.peak}
    records.write(_note(workspace.cache, workspace, command), note)
