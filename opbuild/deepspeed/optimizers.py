"""Patches methods of DeepSpeed's two Adam classes. Subclasses would not do, as DeepSpeed compares types exactly."""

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

_CHUNK_SIZE = 65536  # the value that DeepSpeed's own step passes
_COUNT_OF_GROUP = "initial_step"
_while_patching = threading.RLock()


def _repair_counts(optimizer: Any, group: dict[str, Any]) -> None:
    """Repair the step counts that the unpatched FusedAdam saved. Remove the group's `step`, so this runs only once."""
    states = {place: state for place, param in enumerate(group["params"]) if (state := optimizer.state.get(param))}
    for place, count in checkpoint.step_counts(group, {"params": group["params"]}, states).items():
        states[place]["step"] = count
    if count := group.pop("step"):
        group[_COUNT_OF_GROUP] = count  # for states that ZeRO 3 swaps in later, one subgroup at a time


def fused_adam_step(
    self: Any,
    closure: Callable[[], Any] | None = None,
    grads: None = None,
    output_params: None = None,
    scale: None = None,
    grad_norms: None = None,
    grad_scaler: Any = None,
) -> Any:
    """Take one step of DeepSpeed's FusedAdam, counting the steps of each parameter separately."""
    if any(value is not None for value in (grads, output_params, scale, grad_norms)):
        raise RuntimeError("FusedAdam.step reads each `.grad`, and takes no gradients or scale as arguments")
    loss = closure() if closure else None
    for group in self.param_groups:
        if "step" in group:
            _repair_counts(self, group)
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


def _cpu_vendor_info() -> dict[str, str]:
    """Replace py-cpuinfo's slow `get_cpu_info` with the only field that DeepSpeedCPUAdam reads: the CPU's vendor."""
    found = re.search(r"^vendor_id\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    return {"vendor_id_raw": found[1]} if found else {}


def patched_cpu_adam_init(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap DeepSpeedCPUAdam's constructor to keep the weight decay mode of an optimizer that Accelerate replaces.

    The new constructor also avoids py-cpuinfo, which takes a second to find the CPU's vendor.
    """
    own_module = sys.modules[init.__module__]

    @functools.wraps(init)
    def mended(*arguments: Any, **named: Any) -> None:
        named |= accelerate_swap.decay_mode_to_keep()
        # Older releases import `get_cpu_info` at the top of their module, and newer releases in the constructor.
        home = own_module if hasattr(own_module, "get_cpu_info") else importlib.import_module("cpuinfo")
        with _while_patching, mock.patch.object(home, "get_cpu_info", _cpu_vendor_info):
            init(*arguments, **named)

    return mended
