"""Implements `opbuild pip install` and `opbuild pip wheel`, and each pip that `opbuild run` starts."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys

from opbuild.base import settings
from opbuild.base.system import garbage
from opbuild.errors import OpBuildError
from opbuild.packages import hooking, pip_seams
from opbuild.packages.gate import Gate, refuse_a_tool_environment


def main(arguments: argparse.Namespace) -> int:
    settings.refuse_misspelt_names()
    if not arguments.is_under_run:
        refuse_a_tool_environment()
    if not arguments.words:
        raise OpBuildError("pip needs a command", "install or wheel", fix="for example: opbuild pip install mmcv")
    if sys.path[0] in ("", os.getcwd()):  # `python -m` adds the working directory; hide it from pip
        del sys.path[0]
    variables = hooking.environment()
    garbage.collect_rarely()  # this makes up for opbuild's start-up time
    with contextlib.ExitStack() as stack:
        gate = Gate(stack)
        gate.finish(status := pip_seams.run(arguments.words, gate, is_under_run=arguments.is_under_run))
    if gate.checks_afterwards and not status:
        sys.stdout.flush()
        os.execve(
            sys.executable, hooking.call_in(sys.executable, "cli.main", "run", "doctor", "--installed"), variables
        )
    return status
