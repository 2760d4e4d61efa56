"""DTensor parameters: their local shards, and the global gradient norm across them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.kernels.library import Kernel, torch_device
from opbuild.kernels.table import Table

# A mesh, and those of its dimensions along which ranks hold different elements. None is a plain tensor.
ShardedDims = tuple[Any, tuple[int, ...]] | None


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # no DTensor exists before that is imported
    return module is not None and isinstance(tensor, module.DTensor)


def shard_of(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


class Split(NamedTuple):
    """How one dimension of a mesh splits a tensor."""

    dim: int
    ranks: int
    stripes: int  # separate stretches that each rank holds. FSDP2 over tensor parallelism makes several.


def splits_of(param: Any) -> list[Split]:
    placements = zip(param.placements, param.device_mesh.shape, strict=True) if is_sharded(param) else ()
    return [
        Split(how.dim, ranks, int(getattr(how, "split_factor", 1)))
        for how, ranks in placements
        if not how.is_replicate() and ranks > 1
    ]


def placements_of(tensor: Any) -> tuple[Any, ...]:
    """Empty for a plain tensor."""
    return tuple(tensor.placements) if is_sharded(tensor) else ()


def by_rows(param: Any) -> tuple[Any, ...]:
    """The placements of a tensor whose rows are split among the ranks that split the parameter."""
    if not is_sharded(param):
        return ()
    from torch.distributed.tensor import Shard

    return tuple(how if how.is_replicate() else Shard(0) for how in param.placements)


def zeros_beside(param: Any, whole: Tensor, part: Tensor, placements: tuple[Any, ...]) -> Tensor:
    """Zeros on the parameter's device and mesh. Two meta tensors outline all of it, and this rank's part."""
    if is_sharded(param):
        from torch.distributed.tensor import DTensor

        # from_local would move real memory to the mesh's device, and an offloaded parameter is not there.
        part = DTensor.from_local(part, param.device_mesh, placements, shape=whole.shape, stride=whole.stride())
    return torch.zeros_like(part, device=param.device)


class Buckets:
    """Numbers the sets of gradients whose squares are summed across the same ranks. Plain tensors are in bucket 0."""

    def __init__(self) -> None:
        self._numbers: dict[ShardedDims, int] = {None: 0}
        self._first_rows = {0: -1}

    def number_of(self, param: Any, row: int) -> int:
        """-1 for a partial sum, which cannot be a parameter."""
        if not is_sharded(param):
            return 0
        if any(how.is_partial() for how in param.placements):
            return -1
        dims = tuple(dim for dim, how in enumerate(param.placements) if not how.is_replicate())
        number = self._numbers.setdefault((param.device_mesh, dims), len(self._numbers))
        self._first_rows[number] = min(row, self._first_rows.get(number, row))
        return number

    def in_order(self) -> list[tuple[ShardedDims, int]]:
        """By their first parameters. All ranks must reduce in one order, whichever rows each gathered natively."""
        return sorted(self._numbers.items(), key=lambda item: self._first_rows[item[1]])


def local(where: str, role: str, tensor: Any, param: Any) -> Any:
    """This rank's part of `tensor`, which must be the same part as it has of `param`."""
    if not isinstance(tensor, Tensor) or not (is_sharded(param) or is_sharded(tensor)):
        return tensor
    shard: Any = tensor
    if not (is_sharded(param) and is_sharded(shard)) or shard.device_mesh != param.device_mesh:
        raise RuntimeError(f"{where}: {role} and the parameter must both be DTensors, on one mesh")
    if any(how.is_partial() for how in param.placements):
        raise RuntimeError(f"{where}: a parameter cannot be a partial sum; got {param.placements}")
    if shard.placements != param.placements:
        if role != "grad":
            raise RuntimeError(f"{where}: {role} is placed {shard.placements}, but the parameter {param.placements}")
        shard = shard.redistribute(placements=param.placements)  # such as tensor parallelism's partial sums
    return shard.to_local()


def gradient_norm(table: Table, kernels: Mapping[int, Kernel], buckets: Buckets, scale: float) -> Tensor:
    """One read of the gradients. The float64 result stays on a GPU if any of them is on one."""
    home = torch_device(max(table.devices))
    total = torch.zeros((), dtype=torch.float64, device=home)
    for sharded_dims, bucket in buckets.in_order():
        part = torch.zeros_like(total)
        for device in sorted(table.devices):
            sums = torch.zeros(kernels[device].sum_slots, dtype=torch.float64, device=torch_device(device))
            kernels[device].sum_squares(table.call(device, scale), bucket, sums)
            part += sums.sum().to(home)
        if sharded_dims:
            mesh, dims = sharded_dims
            part = part.to(mesh.device_type)
            for dim in dims:
                torch.distributed.all_reduce(part, group=mesh.get_group(dim))
        total += part.to(home)
    return total.sqrt()
