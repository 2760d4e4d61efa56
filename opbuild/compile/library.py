"""Builds a plan's library: reuses the objects that it can, runs the other commands, and explains a failure."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

from opbuild import diagnose, settings
from opbuild.compile.adapter.runner import Worker
from opbuild.compile.commands import Commands, Unit
from opbuild.compile.fast.shortcuts import Shortcuts, mention_the_switch
from opbuild.compile.objects import ObjectCache
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity
from opbuild.compile.tracking.recording import Evidence
from opbuild.compile.tracking.tracker import Tracker
from opbuild.errors import SourcesChanged
from opbuild.ops.freshness import Record
from opbuild.store import logs
from opbuild.store.layout import Store
from opbuild.store.ties import Ties

_SLOW = 8  # seconds


class Compiled(NamedTuple):
    """What a build left. The library lasts as long as the worker."""

    library: Path
    looked_for: tuple[Record, ...]
    ties: Ties
    log: str  # the commands, and all that the compilers printed


def build(
    plan: Plan, commands: Commands, worker: Worker, store: Store, activity: Activity, *, precompiles: bool
) -> Compiled:
    """Raises SourcesChanged if any input changes meanwhile, whether or not the commands succeed."""
    tracker = Tracker(plan, commands, worker.folder)
    objects = ObjectCache(plan, store, worker.folder, tracker)
    units = [unit for unit in commands.units if unit.source in plan.sources]  # any other is generated
    evidence: dict[Unit, Evidence] = {}
    for unit in units:
        if of_object := objects.reuse(unit):
            evidence[unit] = of_object

    shortcuts, trims = Shortcuts(plan, commands, tracker, store, worker.folder), settings.fast_build()
    if plan.definition.torch_headers and (trims or precompiles):
        worker.lay_out(commands)
        to_compile = [unit for unit in units if unit not in evidence]
        shortcuts.add_to_commands(to_compile, activity, trims=trims, precompiles=precompiles)
    started = time.monotonic()
    outcome = worker.run(plan, commands, {unit.output for unit in evidence}, activity)
    was_slow = time.monotonic() - started > _SLOW
    taken = shortcuts.judge(finished=outcome.finished, fell_back=outcome.fell_back)
    # After a failure too, so that mending one file recompiles no other.
    compiled = [unit for unit in units if unit.output in outcome.finished and unit not in evidence]
    library = worker.folder / commands.library
    has_succeeded = outcome.has_succeeded and library.is_file()
    try:
        for unit in compiled:
            as_if_whole = (taken[unit].listed, taken[unit].mentioned) if unit in taken else ()
            evidence[unit] = tracker.evidence_of(unit, *as_if_whole)
        to_keep = [] if store.origin.is_shipped else compiled
        of_objects = {unit: tracker.record_of_unit(unit, evidence[unit]) for unit in to_keep}
        looked_for = tracker.records_of_library(evidence.values(), outcome.linker_output) if has_succeeded else ()
        uses_torch = has_succeeded and plan.definition.is_built_with_torch
        ties = tracker.ties_of(library, evidence, outcome.linker_output) if uses_torch else Ties()
    finally:
        if changes := tracker.changes():  # which also explains any failure to read a file
            raise SourcesChanged.of(plan.op, *changes)
    for unit, record in of_objects.items():
        objects.keep(unit, record, evidence[unit])

    ending = f"the build process: {outcome.crash}" if outcome.crash else ""
    log = f"# {plan.op} for {plan.label} with {plan.tools}\n{outcome.transcript}{ending}"
    if has_succeeded:
        if was_slow and not trims:
            mention_the_switch(path for unit in compiled for path in evidence[unit].listed)
        return Compiled(library, looked_for, ties, log)
    printed = commands.real_paths(outcome.printed)
    problem = plan.true_cause(diagnose.of_output(printed, worker.folder.parent, otherwise=ending))
    found = [problem, *diagnose.own_line(printed, problem, tracker.is_own)]
    summary, kept = f"cannot build {plan.op} for {plan.label}", logs.keep(store, plan.op, log)
    raise problem.error(summary, found=found, log=kept, terms=plan.definition.terms)
