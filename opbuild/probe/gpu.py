"""Finds the visible GPUs without initialising CUDA here, which would break it in forked children."""

from __future__ import annotations

import sys

from opbuild import children, settings
from opbuild.probe import driver_query
from opbuild.targets.gpu import Gpus


def probe() -> Gpus:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return probe_in_this_process()
    try:
        with children.Python(settings.environment(), patience=children.PATIENCE, with_site=False) as child:
            return Gpus(*child.call(driver_query.query))
    except children.ChildFailed as failure:
        return Gpus(problem=f"the driver query {failure.problem}")


def probe_in_this_process() -> Gpus:
    """The same, for a process that uses a GPU anyway: it starts CUDA here."""
    return Gpus(*driver_query.query())
