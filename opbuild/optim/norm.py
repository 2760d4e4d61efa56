"""Computes the norm of the whole model's gradients, across the ranks that hold different parts of the model.

Plain tensors count as replicated, as under DDP. The norm is summed over the sharded dimensions of each DTensor's mesh,
over the process group of each of FSDP1's sharded units, and over the process group of a ZeroRedundancyOptimizer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding
from opbuild.optim.kernels import abi
from opbuild.optim.kernels.device_kernel import Kernel, torch_device
from opbuild.optim.kernels.table import Table


class Ranks(NamedTuple):
    """The process groups across which a value is summed, one group after another, and the device that they use."""

    groups: tuple[Any, ...] = ()
    device: torch.device | str = "cpu"

    def summed(self, part: Tensor) -> Tensor:
        if not self.groups:
            return part
        total = part.to(self.device)
        for group in self.groups:
            torch.distributed.all_reduce(total, group=group)
        return total.to(part.device)


ALONE = Ranks()


class Reductions:
    """The all-reduces that the norm needs, numbered. A table row keeps its reduction's number in its `bucket` field.

    Gradients that are sharded over the same ranks share a reduction. Number 0 is for unsharded gradients.
    """

    def __init__(self) -> None:
        self._numbers = {ALONE: 0}
        self._first_rows = {0: -1}
        self._of_meshes: dict[tuple[Any, tuple[int, ...]], Ranks] = {}

    def number_for(self, ranks: Ranks, row: int) -> int:
        """Return the number of the reduction across `ranks`, and record that the table's `row` takes part."""
        number = self._numbers.setdefault(ranks, len(self._numbers))
        self._first_rows[number] = min(row, self._first_rows.get(number, row))
        return number

    def number_of(self, param: Any, row: int) -> int:
        """Return the number of a parameter's reduction, or -1 for a Partial DTensor, which is no valid parameter."""
        if not sharding.is_sharded(param):
            return 0
        if any(how.is_partial() for how in param.placements):
            return -1
        mesh, dims = param.device_mesh, tuple(dim for dim, how in enumerate(param.placements) if not how.is_replicate())
        if (mesh, dims) not in self._of_meshes:
            self._of_meshes[mesh, dims] = Ranks(tuple(map(mesh.get_group, dims)), mesh.device_type)
        return self.number_for(self._of_meshes[mesh, dims], row)

    @property
    def needs_other_ranks(self) -> bool:
        return len(self._numbers) > 1

    def in_order(self) -> list[tuple[Ranks, int]]:
        """Return the reductions sorted by their first table row, which gives every rank the same order."""
        return sorted(self._numbers.items(), key=lambda item: self._first_rows[item[1]])


def device_for(devices: Iterable[int]) -> torch.device:
    """Return the device that holds the norm: a GPU if there is any among `devices`, and else the CPU."""
    return torch_device(max(devices, default=abi.CPU))


def sum_of_squares(
    table: Table, reductions: Reductions, kernels: Mapping[int, Kernel], torch_params: Mapping[int, Any], scale: float
) -> Tensor:
    """Return the sum of the squares of all ranks' scaled gradients, in float64. Each gradient is read once.

    `torch_params` holds, by table row, the parameters that torch will step, whose gradients the kernels cannot read.
    """
    torch_grads = {}
    for row, param in torch_params.items():
        torch_grads[row] = sharding.local("a parameter", "grad", param.grad, param).detach()
        table.rows[row].bucket = reductions.number_of(param, row)
    devices = table.devices | {grad.get_device() for grad in torch_grads.values()}
    total = torch.zeros((), dtype=torch.float64, device=device_for(devices or kernels))
    for ranks, number in reductions.in_order():
        part = torch.zeros_like(total)
        for device in sorted(table.devices):
            call = table.call(device, range(len(table.rows)), scale)
            part += kernels[device].norm(call, number, math.inf).squares.to(total.device)
        for row, grad in torch_grads.items():
            if table.rows[row].bucket == number:
                wide = torch.promote_types(grad.dtype, torch.float64)
                part += (torch.linalg.vector_norm(grad, dtype=wide) * scale).square().to(total.device)
        total += ranks.summed(part)
    return total
