"""DTensor parameters: how they are split, and this rank's shards of them and of their state."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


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
