"""The norm of the whole model's gradients, summed across the ranks that hold different parts of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding
from opbuild.optim.kernels import abi
from opbuild.optim.kernels.library import Kernel, torch_device
from opbuild.optim.kernels.table import Table


class Ranks(NamedTuple):
    """The process groups across which a sum is taken, one after the other, and the device that they need it on."""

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


class Buckets:
    """Numbers the sets of gradients whose squares are summed across the same ranks. Whole tensors are in bucket 0."""

    def __init__(self) -> None:
        self._numbers = {ALONE: 0}
        self._first_rows = {0: -1}
        self._of_meshes: dict[tuple[Any, tuple[int, ...]], Ranks] = {}

    def number_for(self, ranks: Ranks, row: int) -> int:
        number = self._numbers.setdefault(ranks, len(self._numbers))
        self._first_rows[number] = min(row, self._first_rows.get(number, row))
        return number

    def number_of(self, param: Any, row: int) -> int:
        """-1 for a partial sum, which cannot be a parameter."""
        if not sharding.is_sharded(param):
            return 0
        if any(how.is_partial() for how in param.placements):
            return -1
        mesh, dims = param.device_mesh, tuple(dim for dim, how in enumerate(param.placements) if not how.is_replicate())
        if (mesh, dims) not in self._of_meshes:
            self._of_meshes[mesh, dims] = Ranks(tuple(map(mesh.get_group, dims)), mesh.device_type)
        return self.number_for(self._of_meshes[mesh, dims], row)

    def in_order(self) -> list[tuple[Ranks, int]]:
        """By their first parameters. All ranks must reduce in one order, whichever rows each gathered natively."""
        return sorted(self._numbers.items(), key=lambda item: self._first_rows[item[1]])


def device_for(devices: Iterable[int]) -> torch.device:
    """Return the device that holds the norm: a GPU if there is any among `devices`, and else the CPU."""
    return torch_device(max(devices, default=abi.CPU))


def sum_of_squares(
    table: Table, buckets: Buckets, kernels: Mapping[int, Kernel], torch_params: Mapping[int, Any], scale: float
) -> Tensor:
    """Return the sum of the squares of all ranks' scaled gradients, in float64. Each gradient is read once.

    `torch_params` holds, by table row, the parameters that torch will step, whose gradients the kernels cannot read.
    """
    torch_grads = {}
    for row, param in torch_params.items():
        torch_grads[row] = sharding.local("a parameter", "grad", param.grad, param).detach()
        table.rows[row].bucket = buckets.number_of(param, row)
    devices = table.devices | {grad.get_device() for grad in torch_grads.values()}
    total = torch.zeros((), dtype=torch.float64, device=device_for(devices or kernels))
    for ranks, number in buckets.in_order():
        part = torch.zeros_like(total)
        for device in sorted(table.devices):
            sums = torch.zeros(kernels[device].sum_slots, dtype=torch.float64, device=torch_device(device))
            kernels[device].sum_squares(table.call(device, range(len(table.rows)), scale), number, sums)
            part += sums.sum().to(total.device)
        for row, grad in torch_grads.items():
            if table.rows[row].bucket == number:
                wide = torch.promote_types(grad.dtype, torch.float64)
                part += (torch.linalg.vector_norm(grad, dtype=wide) * scale).square().to(total.device)
        total += ranks.summed(part)
    return total
