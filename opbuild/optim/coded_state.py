"""The state of a parameter that has 8-bit moments: its tensors, and which elements share a block."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.kernels import codes
from opbuild.kernels.table import Codes
from opbuild.optim import sharding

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


def order_of(tensor: Tensor) -> int:
    """0 for a contiguous tensor. Otherwise its digits are the dimensions, from the outermost in memory."""
    if tensor.is_contiguous() or tensor.dim() > _MOST_ORDERED_DIMS:
        return 0
    dims = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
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


def new(param: Tensor) -> dict[str, Any]:
    """The entries for moments of zero."""
    words = torch.zeros_like(param, dtype=torch.int16, requires_grad=False)
    order = order_of(words)
    blocks = _blocks_of(param, order)
    scales = sharding.zeros_by_rows(param, blocks.scales_shape, blocks.local_scales_shape)
    return dict(zip(KEYS, (words, scales, codes.VERSION, order, blocks.cuts), strict=True))


def _flaw(state: Mapping[str, Any], param: Tensor) -> str:
    words, scales, version, order, cuts = map(state.get, KEYS)
    if type(version) is not int or version != codes.VERSION:
        return f"has code_version {version!r}, and this opbuild reads {codes.VERSION}; upgrade opbuild"
    if type(order) is not int or order < 0 or sorted(dims_in(order, param.dim())) != list(range(param.dim())):
        return f"has block_order {order!r}, which is no order of {param.dim()} dimensions"
    blocks = _blocks_of(param, order)
    if type(cuts) is not int or cuts != blocks.cuts:
        fix = "load it with the sharding that it had, into an optimizer with optim_bits=32, and save that"
        return f"was made under another sharding, which cuts its blocks elsewhere; {fix}"
    for name, tensor, dtype, shape in (
        ("moment_codes", words, torch.int16, tuple(param.shape)),
        ("moment_scales", scales, torch.float32, blocks.scales_shape),
    ):
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
            return f"needs {name} in {dtype} of shape {shape}; got {found}"
    if not sharding.is_by_rows(scales, param):
        return "has moment_scales that are not sharded over the parameter's ranks"
    return ""


def local(where: str, state: Mapping[str, Any], param: Tensor, error: type[Exception] = RuntimeError) -> Codes:
    """This rank's part of a state. Raises unless it is one that `param` can have."""
    if flaw := _flaw(state, param):
        raise error(f"{where}: the 8-bit state {flaw}")
    words = sharding.local(where, "moment_codes", state["moment_codes"], param)
    return Codes(words, sharding.shard_of(state["moment_scales"]), dims_in(state["block_order"], param.dim()))
