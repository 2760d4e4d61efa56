"""The state of a parameter that has 8-bit moments: its tensors, and which elements share a block."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding
from opbuild.optim.kernels import codes
from opbuild.optim.kernels.table import Codes
from opbuild.optim.kernels.tensors import dense_strides

KEYS = ("moment_codes", "moment_scales", "code_version", "block_order", "block_cuts")
LEAST_ELEMENTS = 4096  # of the whole parameter. Smaller ones are mostly biases and norms, and would save nothing.
_MOST_ORDERED_DIMS = 10  # an order has one digit for each


class _Blocks(NamedTuple):
    """How a parameter's blocks are spread over the ranks."""

    cuts: int  # 0 if they are those of the whole tensor, and else a checksum of the sharding that cuts them
    scales_shape: tuple[int, ...]
    local_scales_shape: tuple[int, ...]


def is_coded(state: Mapping[str, Any]) -> bool:
    return "moment_codes" in state


def order_of(param: Tensor) -> int:
    """0 for a contiguous tensor. Otherwise its digits are the dimensions, from the outermost in memory."""
    if param.is_contiguous() or param.dim() > _MOST_ORDERED_DIMS:
        return 0
    strides = dense_strides(param)
    dims = sorted(range(param.dim()), key=lambda dim: -strides[dim])
    return 0 if dims == sorted(dims) else int("".join(map(str, dims)))


def dims_in(order: int, count: int) -> list[int]:
    """The inverse of `order_of`."""
    return [int(digit) for digit in str(order).zfill(count)] if order else list(range(count))


def _blocks_of(param: Any, order: int) -> _Blocks:
    shape, own = param.shape, sharding.shard_of(param)
    splits = sharding.splits_of(param)
    ranks, row = math.prod(split.ranks for split in splits), math.prod(shape[1:])
    is_by_rows = all(split.dim == 0 and split.stripes == 1 for split in splits) and not order
    if is_by_rows and row % codes.BLOCK == 0:
        of_row = (row // codes.BLOCK, 2)
        return _Blocks(0, (shape[0], *of_row), (len(own), *of_row))
    if not splits or (is_by_rows and shape[0] % ranks == 0 and own.numel() % codes.BLOCK == 0):
        return _Blocks(0, (codes.blocks_for(param.numel()), 2), (codes.blocks_for(own.numel()), 2))

    # Each rank's blocks start at its own first element, and each has room for the largest shard's.
    largest = list(shape)
    for split in splits:
        largest[split.dim] = -(-largest[split.dim] // split.ranks)
    of_rank = (codes.blocks_for(math.prod(largest)), 2)
    checksum = zlib.crc32(" ".join(str(number) for split in splits for number in split).encode())
    return _Blocks(1 + checksum, (ranks, *of_rank), (1, *of_rank))


def _outline_of_codes(like: Tensor, order: int) -> Tensor:
    """An element's word is kept as two bytes, since neither NCCL nor gloo can send 16-bit integers."""
    dims = [*dims_in(order, like.dim()), like.dim()]
    return torch.empty_permuted((*like.shape, 2), dims, dtype=torch.uint8, device="meta")


def _zero_codes(param: Tensor, order: int) -> Tensor:
    whole, part = (_outline_of_codes(like, order) for like in (param, sharding.shard_of(param)))
    return sharding.zeros_beside(param, whole, part, sharding.placements_of(param))


def new(param: Tensor) -> dict[str, Any]:
    """The entries for moments of zero."""
    order = order_of(param)
    blocks = _blocks_of(param, order)
    shapes = (blocks.scales_shape, blocks.local_scales_shape)
    whole, part = (torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes)
    scales = sharding.zeros_beside(param, whole, part, sharding.by_rows(param))
    return dict(zip(KEYS, (_zero_codes(param, order), scales, codes.VERSION, order, blocks.cuts), strict=True))


def _flaw(state: Mapping[str, Any], param: Tensor) -> str:
    pairs, scales, version, order, cuts = map(state.get, KEYS)
    if type(version) is not int or version != codes.VERSION:
        return f"has code_version {version!r}, and this opbuild reads {codes.VERSION}; upgrade opbuild"
    if type(order) is not int or order < 0 or sorted(dims_in(order, param.dim())) != list(range(param.dim())):
        return f"has block_order {order!r}, which is no order of {param.dim()} dimensions"
    blocks = _blocks_of(param, order)
    if type(cuts) is not int or cuts != blocks.cuts:
        fix = "load it with the sharding that it had, into an optimizer with optim_bits=32, and save that"
        return f"was made under another sharding, which cuts its blocks elsewhere; {fix}"
    for name, tensor, dtype, shape, placements in (
        ("moment_codes", pairs, torch.uint8, (*param.shape, 2), sharding.placements_of(param)),
        ("moment_scales", scales, torch.float32, blocks.scales_shape, sharding.by_rows(param)),
    ):
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
            return f"needs {name} in {dtype} of shape {shape}; got {found}"
        meshes = [getattr(each, "device_mesh", None) for each in (tensor, param)]
        if sharding.placements_of(tensor) != placements or meshes[0] != meshes[1]:
            return f"has {name} that are not sharded over the ranks as the parameter is"
    return ""


def adopted(where: str, saved: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """A checkpoint's entries, on the parameter's device. They are copied only if they do not lie as they should."""
    if flaw := _flaw(saved, param):
        raise ValueError(f"{where}: the checkpoint's 8-bit state {flaw}")
    coded = {name: saved[name] for name in KEYS}
    pairs, scales, _, order, _ = coded.values()
    own = sharding.shard_of(pairs)
    is_in_order = own.storage_offset() % 2 == 0 and own.permute([*dims_in(order, param.dim()), -1]).is_contiguous()
    if is_in_order and scales.is_contiguous() and pairs.device == scales.device == param.device:
        return coded
    # Both, or a step would change one of the checkpoint's and not the other.
    coded["moment_codes"] = _zero_codes(param, order).copy_(pairs)
    coded["moment_scales"] = scales.to(param.device, memory_format=torch.contiguous_format, copy=True)
    return coded


def local(where: str, state: Mapping[str, Any], param: Tensor) -> Codes:
    """This rank's part of a state. Raises unless it is one that `param` can have."""
    if flaw := _flaw(state, param):
        raise RuntimeError(f"{where}: the 8-bit state {flaw}")
    try:
        words = sharding.shard_of(state["moment_codes"]).view(torch.int16).squeeze(-1)
    except RuntimeError as error:
        raise RuntimeError(f"{where}: moment_codes has had its memory freed, or its pairs of bytes parted") from error
    return Codes(words, sharding.shard_of(state["moment_scales"]), dims_in(state["block_order"], param.dim()))
