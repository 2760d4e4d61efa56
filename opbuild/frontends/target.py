"""Keeps the CPU target that a builder's `cpu_arch` and `simd_width` answer for."""

from __future__ import annotations

import contextvars

from opbuild.base.targets.cpu import CpuTarget
from opbuild.jit.loading import requirements


class Question:
    """One asking of a builder's methods, during which cpu_arch() and simd_width() answer for one target."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.answers: set[str] = set()  # the flags that those two have given


considered: contextvars.ContextVar[Question | None] = contextvars.ContextVar("considered", default=None)


def current_target() -> CpuTarget:
    """Return the target that a builder is being asked about, or else the best that this machine runs."""
    return question.target if (question := considered.get()) else requirements.best_level()


def _answer(flag: str) -> str:
    if question := considered.get():
        question.answers.add(flag)
    return flag


def cpu_arch() -> str:
    return _answer(next(iter(current_target().flags), ""))


def simd_width() -> str:
    return _answer(f"-D{current_target().simd_macro}")
