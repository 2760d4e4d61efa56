"""Turns moments into 8-bit codes and back when a checkpoint is loaded, a short run of elements at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from opbuild.optim.kernels import codes
from opbuild.optim.kernels.table import Codes

_RUN = 1024 * codes.BLOCK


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
