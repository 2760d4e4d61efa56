"""Builds a plan's library: reuses the objects that it can, runs the other commands, and explains a failure."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from opbuild import diagnose
from opbuild.compile.adapter.runner import LINKED, Worker
from opbuild.compile.commands import Commands
from opbuild.compile.files_read import FilesRead
from opbuild.compile.objects import ObjectCache
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity
from opbuild.ops.dependencies import Dependency
from opbuild.store import logs
from opbuild.store.layout import Store


class Compiled(NamedTuple):
    """What a build left. The library lasts as long as the worker."""

    library: Path
    files_read: tuple[Dependency, ...]
    log: str  # the commands, and all that the compilers printed


def build(plan: Plan, commands: Commands, worker: Worker, store: Store, activity: Activity) -> Compiled:
    folder = worker.folder
    files_read, objects = FilesRead(plan, commands, folder), ObjectCache(plan, store, folder)
    units = [unit for unit in commands.units if unit.source in plan.sources]  # any other is generated
    dependencies: set[Dependency] = set()
    reused = set()
    for unit in units:
        read = objects.reuse(unit, files_read.source_digests[unit.source])
        if read is not None:
            dependencies.update(read)
            reused.add(unit.output)

    outcome = worker.run(plan, commands, reused, activity)
    for unit in units:  # after a failure too, so that mending one file recompiles no other
        if unit.output in outcome.finished - reused:
            read = files_read.by_compiler(unit)
            dependencies.update(read)
            objects.keep(unit, files_read.source_digests[unit.source], read)

    ending = f"the build process: {outcome.crash}" if outcome.crash else ""
    log = f"# {plan.op} for {plan.label} with {plan.tools}\n{outcome.transcript}{ending}"
    library = folder / commands.library
    if outcome.has_succeeded and library.is_file():
        dependencies.update(files_read.by_nvrtc(), files_read.by_linker(folder / LINKED))
        return Compiled(library, tuple(sorted(dependencies)), log)
    problem = diagnose.of_output(commands.real_paths(outcome.printed), folder.parent, otherwise=ending)
    summary = f"cannot build {plan.op} for {plan.label}"
    raise plan.true_cause(problem).error(summary, log=logs.keep(store, plan.op, log))
