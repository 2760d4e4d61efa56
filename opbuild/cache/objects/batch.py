"""Makes the objects of commands that are all known at the start, with no ninja in between."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.cache.deps.folders import is_of_the_system
from opbuild.cache.deps.recorder import Dependencies, is_under
from opbuild.cache.objects import progress
from opbuild.cache.objects.command import Command, Result, Workspace
from opbuild.cache.objects.core import Core
from opbuild.cache.objects.scheduler import Cancelled, job_count
from opbuild.errors import OpBuildError, Unsupported, logger


def _likely_cost(command: Command) -> tuple[bool, int]:
    return command.is_cuda, command.source.stat().st_size if command.source.exists() else 0


def _make(core: Core, workspace: Workspace, command: Command) -> Result:
    try:
        result, is_supplied = core.make(command), is_under([*workspace.owners.versioned, *workspace.owners.stamped])
        listed = result.dependencies.listed if result.dependencies else ()
        own = {path for path in listed if not (is_of_the_system(path) or is_supplied(os.path.dirname(path)))}
        return result._replace(dependencies=Dependencies(own))  # the caller needs no more, and the rest is large
    except Unsupported as refusal:
        logger.warning("opbuild: %s: %s is not cached, which needs %s", workspace.label, command.input, refusal.needed)
        return core.run(command.words)
    except OSError as error:
        return Result(command.words, problem=diagnose.from_os_error(error, workspace.folder.parent))


def make_all(workspace: Workspace) -> dict[Command, Result | OpBuildError]:
    """Run the workspace's commands, longest first. None starts after a failure, and those have no result.

    It must run in a process of ours, whose working directory is the workspace's folder.
    """
    core, results = Core(workspace), dict[Command, Result | OpBuildError]()
    commands, jobs = sorted(workspace.commands, key=_likely_cost, reverse=True), job_count(workspace.host)
    # These would have a last round to themselves and leave cores idle, so they share the cores with the round before.
    left_over = [] if settings.max_jobs() else commands[max(jobs, len(commands) - len(commands) % jobs) :]

    def make(command: Command) -> None:
        if command in left_over:
            core.scheduler.allow_one_more()
        try:
            results[command] = result = _make(core, workspace, command)
        except Cancelled:
            return
        except OpBuildError as error:
            results[command] = error
        else:
            progress.note_one_done(was_reused=result.was_reused)
            if not result.problem:
                return
        core.scheduler.cancel()

    with ThreadPoolExecutor(jobs + len(left_over)) as pool:
        list(pool.map(make, commands))
    return results
