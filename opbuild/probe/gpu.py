"""Finds the visible GPUs without initialising CUDA here, which would break it in forked children."""

from __future__ import annotations

import json
import sys
from typing import Any

from opbuild.probe import driver_query, tools
from opbuild.targets.gpu import Gpus


def probe() -> Gpus:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return probe_in_this_process()
    answer = tools.ask([sys.executable, "-I", "-S", driver_query.__file__])
    _, marker, rest = answer.output.rpartition("\nGPUS ")
    if answer.problem or not marker:
        return Gpus(problem=f"the driver query {answer.problem or 'printed nothing'}")
    return _from_report(json.loads(rest.splitlines()[0]))


def probe_in_this_process() -> Gpus:
    """Starts CUDA here, so it is for a process that uses a GPU anyway."""
    return _from_report(driver_query.query())


def _from_report(found: dict[str, Any]) -> Gpus:
    devices = tuple((name, (major, minor)) for name, (major, minor) in found["devices"])
    version = found["driver"]
    return Gpus(devices, (version // 1000, version % 1000 // 10) if version else None, found["problem"])
