"""Calls in which all tensors share one step and one set of hyper-parameters, as DeepSpeed makes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opbuild.kernels import abi
from opbuild.kernels.library import Kernel
from opbuild.kernels.table import Table, check_tensor


def whole_number(name: str, value: Any, least: int) -> int:
    """torch keeps step counts as float tensors, and checkpoints bring them along."""
    number = abi.number(name, value, 2.0**63)
    if number != int(number) or number < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return value if type(value) is int else int(number)


def checked_scale(value: Any) -> float:
    if math.isnan(scale := float(value)):
        raise ValueError("grad_scale is NaN")
    return scale


def check_reversible(group: abi.Group) -> None:
    if not group.beta1 or not group.beta2 or (group.decoupled and group.lr * group.weight_decay == 1):
        raise ValueError("a step with a beta of 0, or with lr * weight_decay = 1, cannot be rolled back")


def _shaped_like(tensor: Any, param: Any) -> Any:
    """DeepSpeed pairs flat buffers with shaped tensors."""
    tensors = isinstance(tensor, Tensor) and isinstance(param, Tensor)
    if tensors and tensor.shape != param.shape and tensor.numel() == param.numel() and not tensor.is_sparse:
        return tensor.detach().view(param.shape)
    return tensor


def run(
    kernel_for: Callable[[int], Kernel],
    where: str,
    entry: str,
    group: abi.Group,
    step: Any,
    scale: Any,
    rows: Sequence[Sequence[Any]],
) -> None:
    """Each row is a parameter, its gradient, its two moments and perhaps a 16-bit copy."""
    step, scale = whole_number("step", step, 1), checked_scale(scale)
    if entry == "undo":
        check_reversible(group)
    table = Table(len(rows), [group])
    for index, row in enumerate(rows):
        name = f"{where}, tensor {index}" if len(rows) > 1 else where
        if len(row) > 4:  # `put` would take None for "no copy"
            check_tensor(name, "the copy", _shaped_like(row[4], row[0]), row[0])
        table.put(index, name, *(_shaped_like(tensor, row[0]) for tensor in row), step=step)
    table.run({device: kernel_for(device) for device in table.devices}, entry, scale)
