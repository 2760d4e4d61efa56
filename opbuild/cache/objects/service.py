"""Runs a build's commands in a child process, and shows their progress and their log messages in this process.

This is the one way to compile. A *driver* starts the commands there, each behind the launcher: ninja for a run-time
build, and `batch.run_all` for a setup.py.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from opbuild.base.system import children
from opbuild.cache.objects import progress
from opbuild.cache.objects.progress import Activity, Progress
from opbuild.cache.objects.server import Server
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import logger

_Outcome = TypeVar("_Outcome")


def _drive(workspace: Workspace, driver: Callable[[Server], _Outcome]) -> _Outcome:
    progress.send_the_log_to_the_parent()
    return driver(Server(workspace))


def run(
    child: children.Python,
    workspace: Workspace,
    driver: Callable[[Server], _Outcome],
    shown: Progress,
    activity: Activity | None = None,
    log: Callable[[int, str], None] = logger.log,
) -> _Outcome:
    """Return what the driver returns. The child must work in the workspace's folder."""
    events, activity = progress.Events(workspace.folder), activity or Activity()

    def relay(_: bytes = b"") -> None:
        done_before = events.compiled + events.reused
        for level, message in events.read_new_messages():
            if level >= logging.WARNING:
                shown.clear()
            log(level, message)
        if events.compiled + events.reused != done_before:
            activity.note_a_sign()
        shown.update(events.compiled, events.reused)

    activity.watch(child.pid)
    child.watch(relay)
    try:
        return child.call(_drive, workspace, driver)
    finally:
        child.watch(lambda _: None)
        relay()
        activity.watch(None)
        shown.clear()
