"""Sends a fixed list of commands through the launcher in parallel, starting with the longest."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

from opbuild.base.diagnostics import diagnose
from opbuild.base.system import children
from opbuild.cache.deps.recorder import Dependencies, Files
from opbuild.cache.deps.scanner import Scanner
from opbuild.cache.objects import costs
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.objects.server import Server, launcher_command

_AHEAD = 2  # commands that wait beyond those that can run, so that a core which falls idle is taken at once


def _launch(server: Server, command: Command) -> CommandResult | None:
    """Run the command, or return None if it was cancelled. The result lists only the package's own dependencies."""
    workspace = server.workspace
    output, status, _ = children.run_measured([*launcher_command(workspace.folder), *command.words], workspace.cwd)
    if not (result := server.results.pop(command.output, None)):  # the launcher has run the command itself
        problem = diagnose.from_output(output, workspace.cwd, otherwise=diagnose.ending(status)) if status else None
        return None if command.output in server.cancelled else CommandResult(command.words, output, status, problem)
    is_own = Files(Scanner(), workspace.owners, ()).is_own
    listed = result.dependencies.listed if result.dependencies else ()
    return result._replace(dependencies=Dependencies(set(filter(is_own, listed))))  # the full list is large


def run_all(server: Server) -> dict[Command, CommandResult]:
    """Run the workspace's commands. After a failure no further command starts, and skipped commands have no result."""
    workspace, results, has_failed = server.workspace, {}, threading.Event()
    commands = sorted(workspace.commands, key=lambda command: -costs.expected(workspace, command).seconds)

    def run(command: Command) -> None:
        if not has_failed.is_set() and (result := _launch(server, command)):
            results[command] = result
            if result.problem:
                has_failed.set()

    at_once = min(len(commands), job_count(workspace.toolchain.cxx) + _AHEAD)
    with server.serving(at_once), ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, commands))
    return results
