"""Tracks which CPU target a builder's `cpu_arch()` and `simd_width()` return flags for."""

from __future__ import annotations

import contextvars

from opbuild.base.targets.cpu import CpuTarget
from opbuild.jit.loading import requirements


class FlagQuery:
    """One round of calls to a builder's flag methods, such as `cxx_args`, for one CPU target."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.flags_returned: set[str] = set()  # what cpu_arch() and simd_width() have returned during the round


# The query in progress, or None while opbuild is not calling a builder's flag methods.
query_in_progress: contextvars.ContextVar[FlagQuery | None] = contextvars.ContextVar("query_in_progress", default=None)


def current_target() -> CpuTarget:
    """Return the target of the query in progress, or else the best portable level that this machine can run."""
    return query.target if (query := query_in_progress.get()) else requirements.best_level()


def _noted(flag: str) -> str:
    if query := query_in_progress.get():
        query.flags_returned.add(flag)
    return flag


def cpu_arch() -> str:
    return _noted(next(iter(current_target().flags), ""))


def simd_width() -> str:
    return _noted(f"-D{current_target().simd_macro}")
