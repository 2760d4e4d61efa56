"""The norm of the whole model's gradients, summed across the ranks that hold different parts of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding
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


class Gradients:
    """The gradients of one step on this rank: those in the kernels' table, and those that torch will step."""

    def __init__(self, table: Table, buckets: Buckets, by_torch: Mapping[int, Any]) -> None:
        """`by_torch` holds parameters by their rows."""
        self._table, self._buckets, self._others = table, buckets, {}
        for row, param in by_torch.items():
            self._others[row] = sharding.local("a parameter", "grad", param.grad, param).detach()
            table.rows[row].bucket = buckets.number_of(param, row)
        self.devices = table.devices | {grad.get_device() for grad in self._others.values()}

    def spread(self, rows: Sequence[int], ranks: Ranks) -> None:
        """Count these rows as shards, of which each of the ranks has its own. A rank may have no gradient for any."""
        number = self._buckets.number_for(ranks, rows[0])
        for row in rows:
            self._table.rows[row].bucket = number

    def _squares(self, kernels: Mapping[int, Kernel], bucket: int, scale: float) -> Iterator[Tensor]:
        table = self._table
        for device in sorted(table.devices):
            sums = torch.zeros(kernels[device].sum_slots, dtype=torch.float64, device=torch_device(device))
            kernels[device].sum_squares(table.call(device, range(len(table.rows)), scale), bucket, sums)
            yield sums.sum()
        for row, grad in self._others.items():
            if table.rows[row].bucket == bucket:
                wide = torch.promote_types(grad.dtype, torch.float64)
                yield (torch.linalg.vector_norm(grad, dtype=wide) * scale).square()

    def sum_of_squares(self, kernels: Mapping[int, Kernel], scale: float, home: torch.device) -> Tensor:
        """Read the scaled gradients once, and return their sum in float64 on `home`."""
        total = torch.zeros((), dtype=torch.float64, device=home)
        for ranks, bucket in self._buckets.in_order():
            part = torch.zeros_like(total)
            for squares in self._squares(kernels, bucket, scale):
                part += squares.to(home)
            total += ranks.summed(part)
        return total
