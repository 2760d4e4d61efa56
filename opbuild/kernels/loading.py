"""Loads our own ops by name."""

from __future__ import annotations

from opbuild import settings
from opbuild.kernels import definitions
from opbuild.library.op import LoadedOp, Op
from opbuild.loader.load import load_once


def loaded(name: str) -> LoadedOp:
    op = load_once(spec := definitions.named(name))
    if recording := settings.recording():
        from opbuild.recording import file

        file.note(recording, dict(spec.recorded_as))
    return op


def load(name: str) -> Op:
    """Load "cpu_adam", "fused_adam" or either with "_8bit", building it first if no stored entry serves.

    The result's `info` gives the library's `target`, `origin` and `path`. Raises OpBuildError with the cause and
    the fix if the op can be neither found nor built.
    """
    return loaded(name).public
