"""Tells how DTensor parameters are split, and finds this rank's shards of a parameter and of its state."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # no DTensor exists before this module is imported
    return module is not None and isinstance(tensor, module.DTensor)


def shard_of(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """Return `shard`, as a DTensor that is placed like `like` if that is one. from_local would move it to the GPU."""
    return type(like)(shard, like._spec, requires_grad=False) if is_sharded(like) else shard


class Split(NamedTuple):
    """The way in which one dimension of a device mesh splits a tensor."""

    dim: int
    ranks: int
    stripes: int  # how many separate slices each rank holds: more than 1 for FSDP2 over tensor parallelism


def splits_of(param: Any) -> list[Split]:
    placements = zip(param.placements, param.device_mesh.shape, strict=True) if is_sharded(param) else ()
    return [
        Split(how.dim, ranks, int(getattr(how, "split_factor", 1)))
        for how, ranks in placements
        if not how.is_replicate() and ranks > 1
    ]


def placements_of(tensor: Any) -> tuple[Any, ...]:
    """Return a DTensor's placements, or () for a plain tensor."""
    return tuple(tensor.placements) if is_sharded(tensor) else ()


def placements_on_dim_0(param: Any) -> tuple[Any, ...]:
    """Return the placements that shard a tensor's dimension 0 over the same ranks that shard the parameter."""
    if not is_sharded(param):
        return ()
    from torch.distributed.tensor import Shard

    return tuple(how if how.is_replicate() else Shard(0) for how in param.placements)


def zeros_sharded_like(param: Any, whole: Tensor, part: Tensor, placements: tuple[Any, ...]) -> Tensor:
    """Return zeros on the parameter's device and mesh. The meta tensors give the global and the local layout."""
    if is_sharded(param):
        from torch.distributed.tensor import DTensor

        # Wrap the meta tensor: from_local would move real memory to the mesh's GPU, even for an offloaded parameter.
        part = DTensor.from_local(part, param.device_mesh, placements, shape=whole.shape, stride=whole.stride())
    return torch.zeros_like(part, device=param.device)


def local(where: str, role: str, tensor: Any, param: Any) -> Any:
    """Return this rank's shard of `tensor`. Raise unless `tensor` is sharded as `param` is, or is its gradient."""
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
        shard = shard.redistribute(placements=param.placements)  # tensor parallelism leaves partial gradients
    return shard.to_local()
