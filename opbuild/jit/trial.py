"""Tries a new library in a fresh process, where it can crash, register operators or start CUDA and do no harm."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild import children, diagnose, settings
from opbuild.jit import opening
from opbuild.problems import Kind, Problem
from opbuild.store.layout import Entry

if TYPE_CHECKING:
    from opbuild.ops.definition import Verifier

_PATIENCE = 600  # seconds; the child may have to import torch


def fresh_process() -> children.Python:
    # A sanitizer's runtime would otherwise refuse to start in a Python that was not linked to it.
    variables = {"ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0"} | settings.environment()
    return children.Python(variables, patience=_PATIENCE)


def problem_in(error: Exception, library: Path) -> Problem:
    """Why a library would not open."""
    if isinstance(error, opening.NothingToLoad):
        return Problem(Kind.MODULE, str(error))
    return diagnose.of_output(str(error), library.parent)


def open_and_verify(entry: Entry, options: opening.OpenOptions, verify: Verifier | None) -> Problem | None:
    """It runs in the fresh process. None if the library opens and passes its op's own check."""
    manifest = entry.manifest
    try:
        library = opening.link(entry, options)
        if not manifest.cuda_archs:  # the initialiser of a CUDA module may want a GPU, and a build needs none
            opening.open_entry(entry, options)
    except (OSError, ImportError) as error:
        problem = problem_in(error, entry.library)
        needs_the_driver = problem.kind is Kind.SHARED_LIBRARY and problem.subject.startswith("libcuda.so")
        return None if needs_the_driver else problem
    return verify(library, manifest.cuda_archs, manifest.cuda_version) if verify else None
