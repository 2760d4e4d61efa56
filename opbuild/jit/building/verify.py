"""Checks a new library before it is published: the library must open, and pass any check that its op defines.

`in_a_child` uses a fresh process, so a crash, registered operators and CUDA's state cannot harm the user's process. A
library that this machine cannot run, such as a build for a higher CPU target, is published unchecked.
"""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import children, tools
from opbuild.cache.store.layout import Entry
from opbuild.errors import NotImportable, NotOpenable, OpBuildError, logger
from opbuild.jit.loading import opener, registration, selection
from opbuild.jit.spec import LoadResult, OpSpec
from opbuild.toolchain import cpu as cpu_probe

if TYPE_CHECKING:  # the child process imports this module, and needs no planner
    from opbuild.jit.building.plan import Plan


def _refusal(plan: Plan, entry: Entry, problem: Problem) -> OpBuildError:
    fault = "computes wrong values" if problem.kind is Kind.WRONG_VALUES else "cannot be loaded"
    shortened = problem._replace(text=problem.text.replace(f"{entry.folder}/", ""))
    summary = f"{plan.op} was built for {plan.label}, but {fault}"
    kind = NotOpenable if plan.spec.result is LoadResult.LIBRARY else NotImportable
    return plan.true_cause(shortened).error(summary, terms=plan.spec.terms, raised_as=kind)


def in_a_child(plan: Plan, entry: Entry, *, is_opened_here: bool) -> Entry:
    """Check the library in a fresh process. Return the entry, with the library's registrations in its manifest.

    `is_opened_here` means that this process opens the library next, so the child need not test that.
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
            unregistered = entry._replace(manifest=manifest._replace(registrations=()))
            problem = child.call(_open_and_verify, unregistered, plan.spec) if needs_a_verdict else None
    except children.ChildFailed as failure:
        raise _refusal(plan, entry, failure.problem.about("the process that tried it")) from None
    if problem and problem.kind is Kind.SYMBOL and plan.spec.opens_others_first:
        # For example, DeepSpeed's async_io takes symbols from its pin_memory op.
        logger.info("%s needs symbols that its builder's load() may supply: %s", plan.op, problem.text)
    elif problem:
        raise _refusal(plan, entry, problem)
    return entry._replace(manifest=manifest)


def by_opening(plan: Plan, entry: Entry) -> Any:
    """Open a new library in this process, and return its module or its handle."""
    try:
        return opener.open_entry(entry, plan.spec)
    except (OSError, ImportError) as error:
        raise _refusal(plan, entry, _why_unopenable(error, entry.library)) from None


def _why_unopenable(error: Exception, library: Path) -> Problem:
    """Convert an error from opening the library into a Problem."""
    if isinstance(error, opener.NothingToLoad):
        return Problem(Kind.NO_MODULE if isinstance(error, opener.OnlyOperators) else Kind.MODULE, str(error))
    return diagnose.from_output(str(error), library.parent)


def _open_and_verify(entry: Entry, spec: OpSpec) -> Problem | None:
    """Return why the library does not open or fails its op's check, or None. This runs in the fresh process."""
    manifest = entry.manifest
    try:
        library = opener.link(entry, spec)
        if not manifest.cuda_archs:  # initialising a CUDA module may need a GPU, and a build must work without a GPU
            opener.open_entry(entry, spec)
    except (OSError, ImportError) as error:
        problem = _why_unopenable(error, entry.library)
        needs_the_driver = problem.kind is Kind.SHARED_LIBRARY and problem.subject.startswith("libcuda.so")
        return None if needs_the_driver else problem
    if not spec.verify:
        return None
    found: Problem | None = pkgutil.resolve_name(spec.verify)(library, manifest.cuda_archs, manifest.cuda_version)
    return found
