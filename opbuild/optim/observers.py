"""Leaves out torch's wrapper around `step` while nothing observes the step.

That wrapper runs the hooks and labels the step for the profiler. It makes the label even with no profiler
running, which slows a short step.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_TORCH = importlib.import_module("torch.optim.optimizer")


def _is_observed(optimizer: Any) -> bool:
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _TORCH._global_optimizer_pre_hooks
            or _TORCH._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
            or torch._C._autograd._profiler_enabled()
        )
    except AttributeError:  # a torch that keeps them elsewhere
        return True


def wrap(func: Callable[..., Any]) -> Callable[..., Any]:
    observed = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        return (observed if _is_observed(self) else func)(self, *arguments, **named)

    return wrapper
