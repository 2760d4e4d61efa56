"""Finds whether a header is missing because a git submodule has not been checked out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbuild.base.diagnostics.problems import Kind, Problem


def _empty_submodules_of(folder: Path) -> list[Path]:
    """Return the submodules that the folder's own .gitmodules lists, and that are empty or absent."""
    try:
        listing = os.fsdecode((folder / ".gitmodules").read_bytes())
        listed = [folder / path for path in re.findall(r'(?m)^\s*path\s*=\s*"?(.*?)"?\s*$', listing)]
        return [path for path in listed if not any(entry.name != ".git" for entry in path.glob("*"))]
    except OSError:
        return []


def blamed_for(problem: Problem, search_folders: Iterable[Path]) -> Problem:
    """Return the problem with advice on submodules, if its header was sought in an empty one. Or return it as it is."""
    for search_folder in search_folders if problem.kind is Kind.HEADER else ():
        holders = Path(os.path.realpath(search_folder / problem.subject)).parents
        for checkout in holders:
            if empty := next((path for path in _empty_submodules_of(checkout) if path in holders), None):
                kind = Kind.EMPTY_SUBMODULE if (checkout / ".git").exists() else Kind.ARCHIVE_WITHOUT_SUBMODULE
                return problem._replace(kind=kind, subject=str(empty.relative_to(checkout)))
    return problem
