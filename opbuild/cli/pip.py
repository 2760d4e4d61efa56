"""opbuild pip install and opbuild pip wheel"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys

from opbuild.base import settings
from opbuild.errors import OpBuildError
from opbuild.packages import gate, pip_seams
from opbuild.toolchain import torch_build


def main(arguments: argparse.Namespace) -> int:
    settings.refuse_misspelt_names()
    gate.refuse_a_tools_environment()
    if not arguments.words:
        raise OpBuildError("pip needs a command", "install or wheel", fix="for example: opbuild pip install mmcv")
    if sys.path[0] in ("", os.getcwd()):  # `python -m` has added it, and pip must not see what lies there
        del sys.path[0]
    try:
        torch_build.probe()
    except OpBuildError as error:
        fix = "install torch first, with pip itself: packages are built for the torch that is installed"
        raise OpBuildError(error.summary, error.needed, error.found, fix) from None
    variables = settings.environment()
    gc.set_threshold(100_000)  # collecting less often wins back the time that opbuild's own start takes
    with contextlib.ExitStack() as stack:
        ours = gate.Gate(stack)
        ours.finish(status := pip_seams.run(arguments.words, ours))
    gc.freeze()  # or Python would go through all of pip's objects at its exit
    if ours.checks_afterwards and not status:
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, "-m", "opbuild", "doctor", "--installed"], variables)
    return status
