"""opbuild run"""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path

from opbuild import settings
from opbuild.errors import OpBuildError, announce

_SITE = str(Path(__file__).parent.parent / "system" / "site")


def main(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise OpBuildError("run needs a command", fix="for example: opbuild run -- deepspeed train.py")
    if os.pathsep in _SITE:
        raise OpBuildError(
            "PYTHONPATH cannot hold opbuild's folder", "a path without a colon", _SITE, "install it elsewhere"
        )
    environment = settings.environment()
    existing = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    ours = [_SITE, os.path.join(_SITE, "cpp-extension")] if arguments.cpp_extension else [_SITE]
    environment["PYTHONPATH"] = os.pathsep.join([*ours, *(entry for entry in existing if entry not in ours)])
    if recording := settings.recording():
        environment["OPBUILD_RECORD"] = str(recording)  # the job may change its working directory
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, so signals and the exit code are its own.
        os.execvpe(words[0], words, environment)
    except OSError as error:
        announce(f"cannot run {words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
