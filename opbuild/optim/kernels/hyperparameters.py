"""Checks hyper-parameters, step counts and boolean options, and raises ValueError for a bad value.

A linear OneCycleLR ends one step past its last value. So in a group that has that scheduler's keys, a rate down to
-max_lr is used as torch uses it, and a beta1 of 1 or more becomes max_momentum. A LambdaLR or a chain of schedulers
gets no such allowance.

The kernels set exp_avg below 2^-100 and exp_avg_sq below 2^-126 to zero, as some CPUs are slow on subnormal numbers.
With an eps below 1e-13 such moments can still matter, so the limits sink with eps, and the step may then be slower.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from opbuild.optim.kernels import abi

_LARGEST = 3.4e38  # the largest finite fp32, rounded down
_JUST_ABOVE_ONE = 1 + 2**-23  # the next fp32 after 1
_ROUNDING = 1e-13  # how far below 0 a schedule that ends at 0 may land


def boolean(name: str, value: Any) -> bool:
    if value not in (False, True):  # "false" from a config file would otherwise mean True
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def number(name: str, value: Any, below: float = _LARGEST, *, slack: float = 0.0) -> float:
    """Return `value` as a float with `-slack <= value < below`, or raise. Schedulers may pass one-element tensors."""
    try:
        result = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        result = math.nan
    if not -slack <= result < below:
        valid = "finite and 0 or more" if below == _LARGEST else f"0 or more and below {below:g}"
        valid = "finite" if slack == _LARGEST else valid
        raise ValueError(f"{name} must be a number, {valid}; got {value!r}")
    return result


def whole_number(name: str, value: Any, least: int) -> int:
    """Return `value` as an int of at least `least`, or raise. It may be a float tensor, as torch's step counts are."""
    result = number(name, value, 2.0**63)
    if result != int(result) or result < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return value if type(value) is int else int(result)


def checked_scale(value: Any) -> float:
    if math.isnan(scale := float(value)):
        raise ValueError("grad_scale is NaN")
    return scale


def native_group(
    lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any, *, decoupled: bool, bias_correction: bool
) -> abi.Group:
    """Check and return the hyper-parameters of a call to DeepSpeed's native functions, which has no parameter group.

    As in stock DeepSpeed, lr may be negative and beta1 above 1, because a linear OneCycleLR ends with such values. A
    beta1 of exactly 1 is refused: the bias correction would divide by zero.
    """
    rate = number("lr", lr, slack=_LARGEST)
    momentum = number("betas[0]", beta1, 2)
    if 1 <= momentum < _JUST_ABOVE_ONE:
        raise ValueError(f"betas[0] must not be 1; got {beta1!r}")
    rest = (number("betas[1]", beta2, 1), number("eps", eps), number("weight_decay", weight_decay))
    return abi.Group(rate, momentum, *rest, decoupled=decoupled, bias_correction=bias_correction)


def from_param_group(group: Mapping[str, Any], *, is_lr_on_gpu: bool = False) -> abi.Group:
    """Check and return the hyper-parameters of a parameter group. A rate on a GPU is not read, as that would wait."""
    decoupled = boolean("decoupled_weight_decay", group["decoupled_weight_decay"])
    bias_correction = boolean("bias_correction", group.get("bias_correction", True))
    maximize = boolean("maximize", group.get("maximize") or False)
    seed = whole_number("seed", group["rounding_seed"], 0) if "rounding_seed" in group else 0
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers; got {group['betas']!r}") from None
    slack = _ROUNDING
    if "max_lr" in group and "min_lr" in group:
        # OneCycleLR adds these keys. Its last values lie one step past the end of the schedule, so linear annealing
        # gives an lr below 0, and can give a beta1 of 1 or more.
        slack = max(slack, float(group["max_lr"]))
        if "max_momentum" in group and number("betas[0]", beta1, 2) >= 1:
            beta1 = group["max_momentum"]
    lr = 0.0 if is_lr_on_gpu else number("lr", group["lr"], slack=slack)
    rates = (lr, number("betas[0]", beta1, 1), number("betas[1]", beta2, 1))
    decay = number("weight_decay", group["weight_decay"])
    return abi.Group(*rates, number("eps", group["eps"]), decay, seed, decoupled, bias_correction, maximize)


def check_reversible(group: abi.Group) -> None:
    if not group.beta1 or not group.beta2 or (group.decoupled and group.lr * group.weight_decay == 1):
        raise ValueError("a step with a beta of 0, or with lr * weight_decay = 1, cannot be rolled back")
