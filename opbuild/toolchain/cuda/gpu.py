"""Finds the visible GPUs, in a child process unless torch already uses CUDA: initialising CUDA breaks it in forks."""

from __future__ import annotations

import sys

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.base.targets.gpu import Gpus
from opbuild.toolchain.cuda import driver_query


def probe() -> Gpus:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return probe_in_this_process()
    try:
        with children.Python(settings.environment(), timeout=children.TIMEOUT, with_site=False) as child:
            return Gpus(*child.call(driver_query.query))
    except children.ChildFailed as failure:
        return Gpus(problem=f"the driver query {failure.problem}")


def probe_in_this_process() -> Gpus:
    """Find the GPUs by initialising CUDA in this process. Call this only if the process will use a GPU anyway."""
    return Gpus(*driver_query.query())
