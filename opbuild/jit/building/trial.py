"""Tries a new library in a fresh process, where it can crash, register operators or start CUDA and do no harm."""

from __future__ import annotations

import pkgutil
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.store.layout import Entry
from opbuild.jit.loading import opening
from opbuild.jit.spec import OpSpec


def problem_in(error: Exception, library: Path) -> Problem:
    """Return why a library would not open."""
    if isinstance(error, opening.NothingToLoad):
        return Problem(Kind.NO_MODULE if isinstance(error, opening.OnlyOperators) else Kind.MODULE, str(error))
    return diagnose.from_output(str(error), library.parent)


def open_and_verify(entry: Entry, spec: OpSpec) -> Problem | None:
    """Return why the library does not open or fails its op's own check, or None. It runs in the fresh process."""
    manifest = entry.manifest
    try:
        library = opening.link(entry, spec)
        if not manifest.cuda_archs:  # the initialiser of a CUDA module may want a GPU, and a build needs none
            opening.open_entry(entry, spec)
    except (OSError, ImportError) as error:
        problem = problem_in(error, entry.library)
        needs_the_driver = problem.kind is Kind.SHARED_LIBRARY and problem.subject.startswith("libcuda.so")
        return None if needs_the_driver else problem
    if not spec.verify:
        return None
    found: Problem | None = pkgutil.resolve_name(spec.verify)(library, manifest.cuda_archs, manifest.cuda_version)
    return found
