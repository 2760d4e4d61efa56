"""The state of a parameter that has 8-bit moments: its tensors, and which elements share a block."""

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
LEAST_ELEMENTS = 4096  # of the whole parameter. Smaller ones are mostly biases and norms, and would save nothing.
_MOST_ORDERED_DIMS = 10  # an order has one digit for each
_RUN = 1024 * codes.BLOCK  # elements that are converted at a time, to keep the temporary tensors small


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


class _Run:
    """Some whole blocks, or a tensor's last few. It reads and writes them in a tensor of any layout."""

    def __init__(self, coded: Codes, start: int) -> None:
        self._dims, self._device = coded.dims, coded.words.device
        self._start, self._stop = start, min(start + _RUN, coded.words.numel())
        self.scales = coded.scales.view(-1, 2)[start // codes.BLOCK : codes.blocks_for(self._stop)]

    def _places(self, tensor: Tensor) -> Tensor:
        return torch.arange(self._start, self._stop, device=tensor.device)

    def read(self, tensor: Tensor) -> Tensor:
        """One row for each block. Zeros fill the last."""
        ordered = tensor.detach().permute(self._dims)
        if ordered.is_contiguous():
            values = ordered.view(-1)[self._start : self._stop]
        else:
            values = ordered.take(self._places(tensor))
        return torch.nn.functional.pad(values.to(self._device), (0, -len(values) % codes.BLOCK)).view(-1, codes.BLOCK)

    def write(self, tensor: Tensor, blocks: Tensor) -> None:
        ordered = tensor.permute(self._dims)
        values = blocks.view(-1)[: self._stop - self._start].to(tensor.dtype)
        if ordered.is_contiguous():
            ordered.view(-1)[self._start : self._stop] = values
        else:
            ordered[torch.unravel_index(self._places(tensor), ordered.shape)] = values


def _runs(coded: Codes) -> Iterator[_Run]:
    return (_Run(coded, start) for start in range(0, coded.words.numel(), _RUN))


def _tables(coded: Codes) -> list[Tensor]:
    meanings = (codes.of_exp_avg(), codes.of_exp_avg_sq())
    return [torch.tensor(each, dtype=torch.float32, device=coded.words.device) for each in meanings]


def quantise(exp_avg: Tensor, exp_avg_sq: Tensor, into: Codes) -> None:
    """Each moment gets its nearest code."""
    midpoints = [(table[1:] + table[:-1]) / 2 for table in _tables(into)]
    for run in _runs(into):
        first, second = run.read(exp_avg).float(), run.read(exp_avg_sq).float()
        is_sound = (first.abs() < codes.OVERFLOW) & (second < codes.OVERFLOW)
        found = []
        for which, moment in enumerate((first.abs(), second)):
            size = moment.where(is_sound, 0)
            scale = size.amax(dim=1, keepdim=True).clamp(min=codes.LEAST_TOPS[which]) / codes.TOP
            run.scales[:, which] = scale[:, 0]
            found.append(torch.bucketize(size / scale, midpoints[which], out_int32=True))
        signed = found[0].where(first >= 0, -found[0])
        run.write(into.words, signed << 8 | found[1].clamp(min=codes.LOWEST_SQUARE_CODE))


def expand(coded: Codes, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """Write the very moments that the next 8-bit step would start from."""
    of_first, of_second = _tables(coded)
    for run in _runs(coded):
        words = run.read(coded.words).int()
        signed = words >> 8
        run.write(exp_avg, of_first[signed.abs()] * signed.sign() * run.scales[:, :1])
        run.write(exp_avg_sq, of_second[words & 0xFF] * run.scales[:, 1:])
