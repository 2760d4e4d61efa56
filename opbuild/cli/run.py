"""Implements `opbuild run`, which starts a command with opbuild's import hooks turned on."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Mapping, Sequence

from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, named_gpus


def become(words: Sequence[str], variables: Mapping[str, str]) -> int:
    """Replace this process, so that the command gets signals directly and sets the exit code. Return on failure."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # the command must not inherit Python's SIG_IGN for these
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), variables)
    except OSError as error:
        announce(f"cannot run {words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def main(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise OpBuildError("run needs a command", fix="for example: opbuild run -- deepspeed train.py")
    named_gpus.parse(arguments.cuda_arch)
    if (arguments.cuda_arch or arguments.no_check) and not arguments.cpp_extension:
        raise OpBuildError("--no-cpp-extension leaves packages alone", fix="leave out --cuda-arch and --no-check")
    options = hooking.Options(arguments.cuda_arch, arguments.no_check)
    return become(words, hooking.for_run(options, cpp_extension=arguments.cpp_extension))
