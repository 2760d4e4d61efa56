"""Calls in which all tensors share one step and one set of hyper-parameters, as DeepSpeed makes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opbuild.optim.kernels import abi, hyperparameters
from opbuild.optim.kernels.library import Kernel
from opbuild.optim.kernels.table import Table
from opbuild.optim.kernels.tensors import check_tensor


def _shaped_like(tensor: Any, param: Any) -> Any:
    """DeepSpeed pairs flat buffers with shaped tensors."""
    tensors = isinstance(tensor, Tensor) and isinstance(param, Tensor)
    if tensors and tensor.shape != param.shape and tensor.numel() == param.numel() and not tensor.is_sparse:
        return tensor.detach().view(param.shape)
    return tensor


def table_of(
    rows: Sequence[Sequence[Any]],
    group: abi.Group,
    *,
    where: str,
    step: Any,
    entry: str,
    state: dict[str, Any] | None = None,
    options: int = 0,
) -> Table:
    """Each row is a parameter, its gradient, its two moments and perhaps a 16-bit copy. `state` gets the count."""
    step = hyperparameters.whole_number("step", step, 1)
    if entry == "undo":
        hyperparameters.check_reversible(group)
    table = Table(len(rows), [group])
    for index, row in enumerate(rows):
        name = f"{where}, tensor {index}" if len(rows) > 1 else where
        if len(row) > 4:  # `put` would take None for "no copy"
            check_tensor(name, "the copy", _shaped_like(row[4], row[0]), row[0])
        param, grad, exp_avg, exp_avg_sq, *copy = (_shaped_like(tensor, row[0]) for tensor in row)
        table.put(index, name, param, grad, (exp_avg, exp_avg_sq), *copy, step=step, counter=state, options=options)
    return table


def run(
    kernel_for: Callable[[int], Kernel],
    rows: Sequence[Sequence[Any]],
    group: abi.Group,
    *,
    where: str,
    step: Any,
    entry: str = "step",
    scale: Any = 1.0,
) -> None:
    table = table_of(rows, group, where=where, step=step, entry=entry)
    table.run({device: kernel_for(device) for device in table.devices}, entry, hyperparameters.checked_scale(scale))
