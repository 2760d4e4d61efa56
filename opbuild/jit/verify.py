"""Checks a new library before it is published: it must open, and one of our kernels must give known values.

What this machine cannot run, such as a higher CPU target or code for an absent GPU, is checked on its first use.
"""

from __future__ import annotations

import json
from typing import Any

from opbuild import settings
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError, logger
from opbuild.jit import trial
from opbuild.ops import known_values, opening
from opbuild.ops.adam_library import AdamLibrary
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import tools
from opbuild.problems import Kind, Problem
from opbuild.store import selection
from opbuild.store.layout import Entry

_PATIENCE = 600  # seconds; the child may have to import torch


def _refusal(plan: Plan, entry: Entry, problem: Problem) -> OpBuildError:
    fault = "computes wrong values" if problem.kind is Kind.WRONG_VALUES else "cannot be loaded"
    shortened = problem._replace(text=problem.text.replace(f"{entry.folder}/", ""))
    return plan.true_cause(shortened).error(f"{plan.op} was built for {plan.label}, but {fault}")


def in_a_child(plan: Plan, entry: Entry) -> None:
    """There the library can crash, register operators or start CUDA, and this process is none the worse."""
    if reason := selection.why_not_here(entry.manifest, cpu_probe.probe(), gpus=None):
        logger.info("%s for %s is not tried here: %s", plan.op, plan.label, reason)
        return
    definition = plan.definition
    request = trial.Request(
        op=plan.op,
        result=definition.result.name,
        library=str(entry.library),
        links_torch=definition.links_torch,
        has_known_values=definition.has_known_values,
        cuda_archs=" ".join(map(str, plan.archs)),
        cuda_version=plan.cuda_version,
    )
    # A sanitizer's runtime would otherwise refuse to start in a Python that was not linked to it.
    variables = {"ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0"} | settings.environment()
    command = tools.python_command(trial.__name__, json.dumps(request._asdict()))
    answer = tools.ask(command, variables=variables, patience=_PATIENCE)
    if answer.problem:
        raise _refusal(plan, entry, answer.problem.about("the process that tried it"))
    if not (reported := json.loads(answer.output.rpartition(trial.RESULT)[2].splitlines()[0])):
        return
    problem = Problem(Kind[reported[0]], *reported[1:])
    if problem.kind is not Kind.SYMBOL or not definition.own_load:
        raise _refusal(plan, entry, problem)
    # As DeepSpeed's async_io does, which takes these from pin_memory.
    logger.info("%s needs symbols that its builder's load() may supply: %s", plan.op, problem.text)


def and_open(plan: Plan, entry: Entry) -> Any:
    """Verify a library that this process is about to use, and return it open."""
    definition = plan.definition
    if definition.has_known_values and definition.cuda:
        in_a_child(plan, entry)  # starting CUDA here would break it in the children that this process forks
    try:
        handle = opening.open_library(entry.library, opening.Wanted.of(definition))
    except (OSError, ImportError) as error:
        raise _refusal(plan, entry, trial.problem_in(error, entry.library)) from None
    runs_here = definition.has_known_values and not definition.cuda
    if runs_here and (problem := known_values.check(AdamLibrary(handle, plan.op))):
        raise _refusal(plan, entry, problem)
    return handle
