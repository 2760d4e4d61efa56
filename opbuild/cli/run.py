"""Implements `opbuild run`, which starts a command with opbuild's import hooks turned on."""

from __future__ import annotations

import argparse
import os
import signal

from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking


def main(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise OpBuildError("run needs a command", fix="for example: opbuild run -- deepspeed train.py")
    environment = hooking.environment(cpp_extension=arguments.cpp_extension)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # the command must not inherit Python's SIG_IGN for these
        signal.signal(number, signal.SIG_DFL)
    try:
        # Replace this process, so that the command gets signals directly and sets the exit code.
        os.execvpe(words[0], words, environment)
    except OSError as error:
        announce(f"cannot run {words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
