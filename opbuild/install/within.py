"""Acts in the processes that `opbuild pip` starts: in pip itself, and in each build backend. sitecustomize calls it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from opbuild.errors import OpBuildError
from opbuild.install import channel


def start_pip() -> None:
    """Keep each package that pip is about to remove. Any installer must read its RECORD for that."""
    from opbuild.install import backup
    from opbuild.installed.packages import Package

    ours = channel.current()
    unread = dict(ours.order.installed)

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and str(details[0]).endswith(".dist-info/RECORD"):
            package = Package(Path(os.path.realpath(Path(details[0]).parent)))
            if unread.pop(str(package.folder), "") == backup.stamp(package):
                backup.Backup(ours.folder, package.name).keep(package)

    sys.addaudithook(on_event)


def start_backend(*, is_editable: bool) -> None:
    from opbuild.install import build_requirements

    try:
        build_requirements.provide(is_editable=is_editable)
    except OpBuildError as error:
        channel.current().fail(error)
        print(f"opbuild: {error.summary}", file=sys.stderr, flush=True)
        os._exit(1)  # Python would go on after an exception from sitecustomize
