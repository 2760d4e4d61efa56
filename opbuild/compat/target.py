"""The CPU target that a builder's `cpu_arch` and `simd_width` answer for."""

from __future__ import annotations

import contextvars

from opbuild import settings
from opbuild.probe import cpu as cpu_probe
from opbuild.store import selection
from opbuild.targets.cpu import CpuTarget

# A builder's methods are asked once for each target, and cpu_arch() and simd_width() then answer for that one.
considered: contextvars.ContextVar[CpuTarget | None] = contextvars.ContextVar("considered", default=None)


def current_target() -> CpuTarget:
    """The target that a builder is being asked about, or else the best that this machine runs."""
    if target := considered.get():
        return target
    cpu = cpu_probe.probe()
    runnable, _ = selection.runnable_targets(cpu, settings.cpu_target(cpu.machine))
    return runnable[0]


def cpu_arch() -> str:
    return next(iter(current_target().flags), "")


def simd_width() -> str:
    return f"-D{current_target().simd_macro}"
