"""Loads opbuild's built-in ops by name."""

from __future__ import annotations

from opbuild.jit.loading.loader import load_once
from opbuild.jit.loading.op import LoadedOp, Op
from opbuild.optim.kernels import definitions


def loaded(name: str) -> LoadedOp:
    return load_once(definitions.named(name))


def load(name: str) -> Op:
    """Load "cpu_adam", "fused_adam" or either with "_8bit", building it first if no stored entry serves.

    The result's `info` gives the library's `target`, `origin` and `path`. Raises OpBuildError with the cause and
    the fix if the op can be neither found nor built.
    """
    return loaded(name).public
