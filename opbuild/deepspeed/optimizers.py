"""Mends the Python side of DeepSpeed's two Adam classes. They must stay its own, as it compares their types exactly."""

from __future__ import annotations

import collections
import functools
import importlib
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opbuild.optim import checkpoint
from opbuild.optim.integrations import accelerate_swap

_CHUNK_SIZE = 65536  # DeepSpeed's own
_COUNT_OF_GROUP = "initial_step"
_while_patching = threading.RLock()


def _take_over_counts(optimizer: Any, group: dict[str, Any]) -> None:
    """Repair the counts that the stock step has left in a checkpoint. The group's `step` marks those, so it goes."""
    states = {place: state for place, param in enumerate(group["params"]) if (state := optimizer.state.get(param))}
    for place, count in checkpoint.step_counts(group, {"params": group["params"]}, states).items():
        states[place]["step"] = count
    if count := group.pop("step"):
        group[_COUNT_OF_GROUP] = count  # for the states that ZeRO 3 shows only later, one subgroup at a time


def fused_adam_step(
    self: Any,
    closure: Callable[[], Any] | None = None,
    grads: None = None,
    output_params: None = None,
    scale: None = None,
    grad_norms: None = None,
    grad_scaler: Any = None,
) -> Any:
    """Take one step of DeepSpeed's FusedAdam, with a true count for each parameter."""
    if any(value is not None for value in (grads, output_params, scale, grad_norms)):
        raise RuntimeError("FusedAdam.step reads each `.grad`, and takes no gradients or scale as arguments")
    loss = closure() if closure else None
    for group in self.param_groups:
        if "step" in group:
            _take_over_counts(self, group)
        alike = collections.defaultdict(list)
        for param in group["params"]:
            if param.grad is None:
                continue
            if not (state := self.state[param]):
                state.update(step=0, exp_avg=torch.zeros_like(param.data), exp_avg_sq=torch.zeros_like(param.data))
            done = state.get("step", group.get(_COUNT_OF_GROUP, 0))
            alike[int(done) + 1, param.dtype].append((param, state))
        for (count, _), pairs in alike.items():
            rows = ((param.grad, param, state["exp_avg"], state["exp_avg_sq"]) for param, state in pairs)
            lists = [list(column) for column in zip(*rows, strict=True)]
            numbers = (group["lr"], *group["betas"], group["eps"], count)
            modes = (self.adam_w_mode, int(group["bias_correction"]), group["weight_decay"])
            self.multi_tensor_adam(_CHUNK_SIZE, self._dummy_overflow_buf, lists, *numbers, *modes)
            for _, state in pairs:
                state["step"] = count
    return loss


def _vendor_alone() -> dict[str, str]:
    found = re.search(r"^vendor_id\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    return {"vendor_id_raw": found[1]} if found else {}


def mended_cpu_adam_init(init: Callable[..., None]) -> Callable[..., None]:
    """Return a constructor for DeepSpeedCPUAdam that keeps the kind of decay in Accelerate's swap.

    It is also spared the second that py-cpuinfo takes to tell it the CPU's vendor.
    """
    own_module = sys.modules[init.__module__]

    @functools.wraps(init)
    def mended(*arguments: Any, **named: Any) -> None:
        named |= accelerate_swap.decay_mode_to_keep()
        # Older releases import the function with their module, and newer ones in the constructor.
        home = own_module if hasattr(own_module, "get_cpu_info") else importlib.import_module("cpuinfo")
        with _while_patching, mock.patch.object(home, "get_cpu_info", _vendor_alone):
            init(*arguments, **named)

    return mended
