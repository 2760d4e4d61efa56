"""Checks a new library before it is published: it must open, and pass its op's own check if that has one.

What this machine cannot run, such as a higher CPU target, is published untried.
"""

from __future__ import annotations

from typing import Any

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import children, tools
from opbuild.cache.store.layout import Entry
from opbuild.errors import NotImportable, NotOpenable, OpBuildError, logger
from opbuild.jit.building import trial
from opbuild.jit.building.plan import Plan
from opbuild.jit.loading import opening, registration, selection
from opbuild.jit.spec import Result
from opbuild.toolchain import cpu as cpu_probe


def _refusal(plan: Plan, entry: Entry, problem: Problem) -> OpBuildError:
    fault = "computes wrong values" if problem.kind is Kind.WRONG_VALUES else "cannot be loaded"
    shortened = problem._replace(text=problem.text.replace(f"{entry.folder}/", ""))
    summary = f"{plan.op} was built for {plan.label}, but {fault}"
    kind = NotOpenable if plan.spec.result is Result.LIBRARY else NotImportable
    return plan.true_cause(shortened).error(summary, terms=plan.spec.terms, raised_as=kind)


def _open_and_verify_in(child: children.Python, plan: Plan, entry: Entry) -> None:
    spec = plan.spec
    problem = child.call(trial.open_and_verify, entry, spec)
    if problem and problem.kind is Kind.SYMBOL and spec.opens_others_first:
        # As DeepSpeed's async_io does, which takes these from pin_memory.
        logger.info("%s needs symbols that its builder's load() may supply: %s", plan.op, problem.text)
    elif problem:
        raise _refusal(plan, entry, problem)


def in_a_child(plan: Plan, entry: Entry, *, is_opened_here: bool) -> Entry:
    """Do all that needs a fresh process, and return the entry with what that has learnt.

    With `is_opened_here`, this process is about to find out for itself whether the library opens.
    """
    manifest = entry.manifest
    registers = bool(manifest.library_facts and manifest.library_facts.registers)
    needs_a_verdict = bool(plan.spec.verify) or not is_opened_here
    if not (registers or needs_a_verdict):
        return entry
    if reason := selection.why_not_here(manifest, cpu_probe.probe(), gpus=None):
        logger.info("%s for %s is not tried here: %s", plan.op, plan.label, reason)
        return entry
    try:
        with tools.python_for_a_trial() as child:
            if registers:
                found = registration.found_in(child, plan.op, entry.library, all_of_torch=needs_a_verdict)
                manifest = manifest._replace(registrations=found)
            if needs_a_verdict:
                _open_and_verify_in(child, plan, entry._replace(manifest=manifest._replace(registrations=())))
    except children.ChildFailed as failure:
        raise _refusal(plan, entry, failure.problem.about("the process that tried it")) from None
    return entry._replace(manifest=manifest)


def by_opening(plan: Plan, entry: Entry) -> Any:
    """Open a new library in this process, and return what that gives."""
    try:
        return opening.open_entry(entry, plan.spec)
    except (OSError, ImportError) as error:
        raise _refusal(plan, entry, trial.problem_in(error, entry.library)) from None
