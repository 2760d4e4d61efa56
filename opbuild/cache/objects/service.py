"""Runs a build's commands in a child process, and shows their progress and their log messages in this process.

Every compile goes through this module. In the child, a *driver* starts each command behind the launcher. The driver is
ninja for a run-time build, and `batch.run_all` for a setup.py.
"""

from __future__ import annotations

import json
import logging
import os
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
    meanwhile: Callable[[], object] = lambda: None,
) -> _Outcome:
    """Call the driver in the child and return its result. The child's working directory must be `workspace.folder`.

    `meanwhile` is called once in this process, while the child works.
    """
    done, activity = 0, activity or Activity()

    def relay(_: bytes = b"") -> None:
        nonlocal done
        while (line := events.readline()).endswith(b"\n"):
            kind, value = json.loads(line)
            if isinstance(kind, int):
                if kind >= logging.WARNING:
                    shown.clear()
                log(kind, value)
                continue
            activity.note_a_sign()
            if kind == progress.DONE:
                done += 1
            else:
                shown.note(kind, progress.Compile(*value))
        events.seek(-len(line), os.SEEK_CUR)  # a half-written line is read again next time
        shown.update(done)

    with open(workspace.folder / progress.EVENTS, "w+b") as events:
        activity.watch(child.pid)
        child.watch(relay)
        try:
            result = child.begin(_drive, workspace, driver)
            meanwhile()
            return result()
        finally:
            child.watch(lambda _: None)
            relay()
            activity.watch(None)
            shown.clear()
