"""Acts in the processes that `opbuild pip` starts: in pip itself, and in each build backend. sitecustomize calls it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from opbuild.errors import OpBuildError
from opbuild.install import channel


def start_pip() -> None:
    """Keep each package that pip is about to remove. Any installer must first read the list of its files."""
    from opbuild.install import backup
    from opbuild.installed.packages import Package, name_in

    ours = channel.current()
    unread = dict(ours.order.installed)
    holders = tuple({f"{os.path.dirname(folder)}/" for folder in unread})

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.remove"):
            return
        name = str(details[0])
        if name.endswith((".dist-info/RECORD", ".egg-info/installed-files.txt")):
            package = Package(Path(os.path.realpath(os.path.dirname(name))))
            if unread.pop(str(package.folder), "") == backup.stamp(package):
                backup.Backup(ours.folder, package.name).keep(package)
        elif name.endswith(".egg-link") and unread.setdefault(name, None) is None:  # of `setup.py develop`
            unread[name], old = "kept", backup.Backup(ours.folder, name_in(Path(name).stem.replace("-", "_")))
            for path in (Path(name), Path(name).with_name("easy-install.pth")):
                old.keep_file(path, is_rewritten=True)
        elif event == "os.remove" and os.path.isabs(name) and (real := os.path.realpath(name)).startswith(holders):
            backup.Backup(ours.folder, backup.OVERWRITTEN).keep_file(Path(real))

    sys.addaudithook(on_event)


def start_backend(hook: str) -> None:
    """Give the backend its requirements. `hook` holds the name of the function that is about to be called."""
    from opbuild.install import build_requirements

    try:
        build_requirements.provide(next((kind for kind in ("editable", "wheel") if f"build_{kind}" in hook), ""))
    except OpBuildError as error:
        channel.current().fail(error)
        print(f"opbuild: {error.summary}", file=sys.stderr, flush=True)
        os._exit(1)  # Python would go on after an exception from sitecustomize
    for name in list(sys.modules):  # the project may have a build.py, or require another packaging
        if name.partition(".")[0] in ("build", "packaging", "pyproject_hooks"):
            del sys.modules[name]
