"""Creates, checks and converts the state of a parameter whose moments are 8-bit codes.

The elements are taken in their order in memory and cut into blocks. Each block has one scale for each moment.
A state keeps its order if the parameter's order changes. Sharding always cuts the blocks of a parameter that is not
contiguous.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding
from opbuild.optim.kernels import codes
from opbuild.optim.kernels.table import Codes
from opbuild.optim.kernels.tensors import dense_strides

KEYS = ("moment_codes", "moment_scales", "code_version", "block_order", "block_cuts")
LEAST_ELEMENTS = 4096  # smaller parameters keep float moments: they are mostly biases and norms, and save little
_MOST_ORDERED_DIMS = 10  # `block_order` has one decimal digit for each dimension
_CHUNK = 1024 * codes.BLOCK  # elements that are converted at a time, to keep the temporary tensors small


class _Blocks(NamedTuple):
    """A description of how a parameter's blocks are spread over the ranks."""

    cuts: int  # 0 if the blocks are the same as without sharding, and else a checksum of the sharding
    scales_shape: tuple[int, ...]
    local_scales_shape: tuple[int, ...]


def is_coded(state: Mapping[str, Any]) -> bool:
    return "moment_codes" in state


def order_of(param: Tensor) -> int:
    """Return the `block_order`: 0 if contiguous, else a number whose digits list the dimensions, outermost first."""
    if param.is_contiguous() or param.dim() > _MOST_ORDERED_DIMS:
        return 0
    strides = dense_strides(param)
    dims = sorted(range(param.dim()), key=lambda dim: -strides[dim])
    return 0 if dims == sorted(dims) else int("".join(map(str, dims)))


def dims_in(order: int, count: int) -> list[int]:
    """Return the `count` dimensions that a `block_order` lists, outermost first."""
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

    # Each rank's blocks start at its shard's first element. Every rank gets as many scales as the largest shard needs.
    largest = list(shape)
    for split in splits:
        largest[split.dim] = -(-largest[split.dim] // split.ranks)
    of_rank = (codes.blocks_for(math.prod(largest)), 2)
    checksum = zlib.crc32(" ".join(str(number) for split in splits for number in split).encode())
    return _Blocks(1 + checksum, (ranks, *of_rank), (1, *of_rank))


def _meta_codes(like: Tensor, order: int) -> Tensor:
    """Return a meta tensor with the codes' layout: two uint8 per element, as NCCL and gloo cannot send int16."""
    dims = [*dims_in(order, like.dim()), like.dim()]
    return torch.empty_permuted((*like.shape, 2), dims, dtype=torch.uint8, device="meta")


def _zero_codes(param: Tensor, order: int) -> Tensor:
    whole, part = (_meta_codes(like, order) for like in (param, sharding.shard_of(param)))
    return sharding.zeros_sharded_like(param, whole, part, sharding.placements_of(param))


def new(param: Tensor) -> dict[str, Any]:
    """Return the entries of a state whose 8-bit moments are zero."""
    order = order_of(param)
    blocks = _blocks_of(param, order)
    shapes = (blocks.scales_shape, blocks.local_scales_shape)
    whole, part = (torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes)
    scales = sharding.zeros_sharded_like(param, whole, part, sharding.placements_on_dim_0(param))
    return dict(zip(KEYS, (_zero_codes(param, order), scales, codes.VERSION, order, blocks.cuts), strict=True))


def _flaw(state: Mapping[str, Any], param: Tensor) -> str:
    """Return why this 8-bit state does not fit the parameter, or "" if it fits."""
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
        ("moment_scales", scales, torch.float32, blocks.scales_shape, sharding.placements_on_dim_0(param)),
    ):
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
            return f"needs {name} in {dtype} of shape {shape}; got {found}"
        meshes = [getattr(each, "device_mesh", None) for each in (tensor, param)]
        if sharding.placements_of(tensor) != placements or meshes[0] != meshes[1]:
            return f"has {name} that are not sharded over the ranks as the parameter is"
    return ""


def adopted(where: str, saved: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """Return a checkpoint's 8-bit entries, copying the tensors only if their device or layout is wrong."""
    if flaw := _flaw(saved, param):
        raise ValueError(f"{where}: the checkpoint's 8-bit state {flaw}")
    coded = {name: saved[name] for name in KEYS}
    pairs, scales, _, order, _ = coded.values()
    own = sharding.shard_of(pairs)
    is_in_order = own.storage_offset() % 2 == 0 and own.permute([*dims_in(order, param.dim()), -1]).is_contiguous()
    if is_in_order and scales.is_contiguous() and pairs.device == scales.device == param.device:
        return coded
    # Copy both tensors. Otherwise a step would update the checkpoint's codes without its scales, or the reverse.
    coded["moment_codes"] = _zero_codes(param, order).copy_(pairs)
    coded["moment_scales"] = scales.to(param.device, memory_format=torch.contiguous_format, copy=True)
    return coded


def local(where: str, state: Mapping[str, Any], param: Tensor) -> Codes:
    """Return this rank's shard of an 8-bit state. Raise if the state does not fit the parameter."""
    if flaw := _flaw(state, param):
        raise RuntimeError(f"{where}: the 8-bit state {flaw}")
    try:
        words = sharding.shard_of(state["moment_codes"]).view(torch.int16).squeeze(-1)
    except RuntimeError as error:
        raise RuntimeError(f"{where}: moment_codes has had its memory freed, or its pairs of bytes parted") from error
    return Codes(words, sharding.shard_of(state["moment_scales"]), dims_in(state["block_order"], param.dim()))


class _Chunk:
    """A range of consecutive blocks, which can be read from or written to a tensor of any layout."""

    def __init__(self, coded: Codes, start: int) -> None:
        self._dims, self._device = coded.dims, coded.words.device
        self._start, self._stop = start, min(start + _CHUNK, coded.words.numel())
        self.scales = coded.scales.view(-1, 2)[start // codes.BLOCK : codes.blocks_for(self._stop)]

    def _indices(self, tensor: Tensor) -> Tensor:
        return torch.arange(self._start, self._stop, device=tensor.device)

    def read(self, tensor: Tensor) -> Tensor:
        """Return the chunk's elements with one row for each block. The last block is padded with zeros."""
        ordered = tensor.detach().permute(self._dims)
        if ordered.is_contiguous():
            values = ordered.view(-1)[self._start : self._stop]
        else:
            values = ordered.take(self._indices(tensor))
        return torch.nn.functional.pad(values.to(self._device), (0, -len(values) % codes.BLOCK)).view(-1, codes.BLOCK)

    def write(self, tensor: Tensor, blocks: Tensor) -> None:
        ordered = tensor.permute(self._dims)
        values = blocks.view(-1)[: self._stop - self._start].to(tensor.dtype)
        if ordered.is_contiguous():
            ordered.view(-1)[self._start : self._stop] = values
        else:
            ordered[torch.unravel_index(self._indices(tensor), ordered.shape)] = values


def _chunks(coded: Codes) -> Iterator[_Chunk]:
    return (_Chunk(coded, start) for start in range(0, coded.words.numel(), _CHUNK))


def _tables(coded: Codes) -> list[Tensor]:
    """Return the value of each code before scaling, as one tensor for exp_avg and one for exp_avg_sq."""
    meanings = (codes.of_exp_avg(), codes.of_exp_avg_sq())
    return [torch.tensor(each, dtype=torch.float32, device=coded.words.device) for each in meanings]


def quantise(exp_avg: Tensor, exp_avg_sq: Tensor, into: Codes) -> None:
    """Write the blocks' scales, and the nearest code of each moment, to `into`."""
    midpoints = [(table[1:] + table[:-1]) / 2 for table in _tables(into)]
    for chunk in _chunks(into):
        first, second = chunk.read(exp_avg).float(), chunk.read(exp_avg_sq).float()
        is_in_range = (first.abs() < codes.OVERFLOW) & (second < codes.OVERFLOW)
        found = []
        for which, moment in enumerate((first.abs(), second)):
            size = moment.where(is_in_range, 0)
            scale = size.amax(dim=1, keepdim=True).clamp(min=codes.LEAST_TOPS[which]) / codes.TOP
            chunk.scales[:, which] = scale[:, 0]
            found.append(torch.bucketize(size / scale, midpoints[which], out_int32=True))
        signed = found[0].where(first >= 0, -found[0])
        chunk.write(into.words, signed << 8 | found[1].clamp(min=codes.LOWEST_SQUARE_CODE))


def expand(coded: Codes, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """Decode into `exp_avg` and `exp_avg_sq` exactly the moments that the next 8-bit step would start from."""
    of_first, of_second = _tables(coded)
    for chunk in _chunks(coded):
        words = chunk.read(coded.words).int()
        signed = words >> 8
        chunk.write(exp_avg, of_first[signed.abs()] * signed.sign() * chunk.scales[:, :1])
        chunk.write(exp_avg_sq, of_second[words & 0xFF] * chunk.scales[:, 1:])
