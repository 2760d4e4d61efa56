"""Implements `opbuild uv`, and each uv that `opbuild run` starts."""

from __future__ import annotations

import argparse
import contextlib
import os

from opbuild.base import settings
from opbuild.cli.run import become
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, named_gpus
from opbuild.packages.uv.command import OLDEST, UvCommand
from opbuild.packages.uv.session import Session


def main(arguments: argparse.Namespace) -> int:
    settings.refuse_misspelt_names()
    if not (arguments.words or arguments.is_under_run):
        raise OpBuildError("uv needs a command", fix="for example: opbuild uv sync")
    command = UvCommand(hooking.real_uv(), arguments.words, settings.environment(), os.getcwd())
    if not command.is_served:
        return become([command.program, *arguments.words], hooking.for_run(hooking.Options()))
    if old := command.why_too_old:
        needed = f"uv {'.'.join(map(str, OLDEST))} or later"
        if not arguments.is_under_run:
            raise OpBuildError("this uv is too old", needed, f"{old} ({command.program})", "upgrade it")
        announce(f"{old} runs by itself, as opbuild needs {needed}")
        return become([command.program, *arguments.words], command.variables)
    typed_archs = [each.value or "" for each in command.arguments if each.name == "--cuda-arch"]
    named_gpus.parse(typed_archs)
    options = hooking.Options(typed_archs, command.has("--no-check")).within_run()
    if not command.has("--help"):
        with contextlib.ExitStack() as stack:
            status = Session(command, options, stack).run()
        if status or command.name != "run":
            return status
    is_prepared = command.name == "run" and (command.project or (command.script and command.keeps_its_cache))
    done = ("--reinstall", "--reinstall-package") if is_prepared else ()
    return become(command.words(without=done), hooking.for_run(options))
