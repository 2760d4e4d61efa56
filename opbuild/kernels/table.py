"""The rows of one step. Every tensor is checked before any kernel runs, so a refused step changes nothing."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.kernels import tensors
from opbuild.kernels.library import Kernel, torch_device
from opbuild.ops import adam_abi as abi

_ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq", "copy")


@functools.lru_cache(maxsize=64)
def _array(kind: Any, count: int) -> Any:
    return kind * count  # ctypes alone would build this type again after each garbage collection


def _relaid(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


class Table:
    """One row for each parameter, in the optimizer's order, whichever way the row was filled."""

    def __init__(self, count: int, groups: Sequence[abi.Group]) -> None:
        self.rows = _array(abi.Row, count)()
        self.groups = _array(abi.Group, len(groups))(*groups)
        self.devices: set[int] = set()
        self._finished: set[int] = set()
        self._queued: Any = None
        self.held: list[object] = []  # keeps alive all that the rows point to
        self._staged: dict[object, tuple[Tensor, Tensor]] = {}

    def put(
        self,
        index: int,
        where: str,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        copy: Tensor | None = None,
        *,
        step: int,
        options: int = 0,
        group: int = 0,
        bucket: int = 0,
    ) -> None:
        """Fill a row with tensors of any layout. With abi.MASTER, `param` is the master and `copy` the weight."""
        is_master = copy is not None and options & abi.MASTER
        named = {"master_param" if is_master else "param": param, "grad": grad}
        named |= {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        if copy is not None:
            named["param" if is_master else "the copy"] = copy
        weight = named["param"]
        tensors.check_together(where, named, weight)
        self.devices.add(device := param.get_device())
        if not param.numel():
            self.rows[index].device = device
            return

        # A tensor whose strides differ from the weight's goes through a copy, which only it pays for.
        strides = tensors.dense_strides(weight)
        written = [tensor for role, tensor in named.items() if role != "grad"]
        pointers = {}
        for field, (role, tensor) in zip(_ARRAYS, named.items(), strict=False):
            in_place = tensors.is_usable_in_place(tensor, strides)
            if role != "grad":
                tensor = tensor if in_place else self._stand_in(tensor, strides)
            elif not in_place or any(tensors.overlap(tensor, other) for other in written):
                tensor = _relaid(tensor, strides)
            self.held.append(tensor)
            pointers[field] = tensor.data_ptr()
        if torch.bfloat16 not in (param.dtype, exp_avg.dtype):
            options &= ~abi.STOCHASTIC
        dtypes = (tensors.DTYPES[tensor.dtype] for tensor in (param, grad, exp_avg, copy) if tensor is not None)
        form = abi.make_format(*dtypes) | options
        self.rows[index] = abi.Row(
            **pointers, numel=param.numel(), step=step, format=form, group=group, device=device, bucket=bucket
        )

    def _stand_in(self, tensor: Tensor, strides: Sequence[int]) -> Tensor:
        """Parameters that are the same view share one, or the last written back would undo the others' updates."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), strides)
        if view not in self._staged:
            self._staged[view] = (tensor.detach(), _relaid(tensor, strides))
        return self._staged[view][1]

    def call(self, device: int, scale: float = 1.0) -> abi.Call:
        rows, groups = ctypes.addressof(self.rows), ctypes.addressof(self.groups)
        return abi.Call(rows, groups, count=len(self.rows), scale=scale, device=device)

    def run(self, kernels: Mapping[int, Kernel], entry: str, scale: float | Tensor) -> None:
        """A tensor `scale` is read by the kernel itself, so that a GPU's need not come to the host."""
        try:
            for device in self.devices:
                call = self.call(device)
                if isinstance(scale, Tensor):
                    self.held.append(local := scale.to(torch_device(device), torch.float32))
                    call.scale_at = local.data_ptr()
                else:
                    call.scale = scale
                if device != abi.CPU:
                    self._queued = self._queued or _array(ctypes.c_bool, len(self.rows))()
                    call.queued = ctypes.addressof(self._queued)
                kernels[device].run(entry, call)
                self._finished.add(device)
        finally:
            self.write_back()

    def was_stepped(self, index: int) -> bool:
        """After `run` has failed: whether it had reached this row. A GPU takes several launches for many rows."""
        return self.rows[index].device in self._finished or bool(self._queued and self._queued[index])

    def run_piece(self, kernel: Kernel, row: abi.Row, start: int, count: int, out: Tensor, scale: float) -> None:
        """Step part of an fp32 row on the CPU, and write that part to `out` in bf16 too."""
        fits = isinstance(out, Tensor) and out.is_cpu and out.dtype == torch.bfloat16 and out.numel() == count
        if not fits or not tensors.is_usable_in_place(out, torch.empty(out.shape, device="meta").stride()):
            raise RuntimeError(f"bf16_copy: a piece needs a contiguous bfloat16 CPU tensor of {count} elements")
        piece = Table(1, self.groups)
        part = abi.Row.from_buffer_copy(row)
        grad_dtype = abi.dtypes_of(row.format)[1]
        for name in ("param", "grad", "exp_avg", "exp_avg_sq"):
            width = abi.width_of(grad_dtype if name == "grad" else abi.FLOAT32)
            setattr(part, name, getattr(row, name) + start * width)
        part.copy, part.numel = out.data_ptr(), count
        part.format = abi.make_format(abi.FLOAT32, grad_dtype, abi.FLOAT32, abi.BFLOAT16)
        piece.rows[0] = part
        kernel.run("step", piece.call(abi.CPU, scale))

    def write_back(self) -> None:
        for tensor, stand_in in self._staged.values():
            tensor.copy_(stand_in)
