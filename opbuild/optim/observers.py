"""Bypasses torch's wrapper around `step` while no hook or profiler observes the step.

The wrapper runs the hooks and labels the step for the profiler. It creates the label even when no profiler is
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
    except AttributeError:  # this torch keeps its hooks or its profiler's flag elsewhere
        return True


def wrap(func: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `step` method so that it goes through torch's wrapper only while it is observed."""
    observed = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        return (observed if _is_observed(self) else func)(self, *arguments, **named)

    return wrapper
