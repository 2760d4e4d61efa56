"""The rows of one step. Every tensor is checked before any kernel runs, so a refused step changes nothing."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.kernels import abi
from opbuild.kernels.library import Kernel

DTYPES = {torch.float32: abi.FLOAT32, torch.bfloat16: abi.BFLOAT16, torch.float16: abi.FLOAT16}


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device == abi.CPU else torch.device("cuda", device)


@functools.lru_cache(maxsize=64)
def _array(kind: Any, count: int) -> Any:
    return kind * count  # ctypes alone would build this type again after each garbage collection


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _extent(tensor: Tensor) -> tuple[int, bool]:
    """How many elements the tensor spans, and whether two indices may share one."""
    if tensor.is_contiguous():
        return tensor.numel(), False
    span, shared = 1, False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        shared = shared or (size > 1 and stride < span)
        span += (size - 1) * stride
    return span, shared


def check_tensor(where: str, role: str, tensor: Any, like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        problem = f"is {type(tensor).__name__}, not a tensor"
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = f"is not dense ({tensor.layout}); for sparse gradients there is torch.optim.SparseAdam"
    elif tensor.dtype not in DTYPES:
        problem = f"is {tensor.dtype}; float32, bfloat16 and float16 are supported"
    elif not (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        problem = f"is on {tensor.device}; the CPU and NVIDIA's CUDA devices are supported"
    elif tensor.device != like.device:
        problem = f"is on {tensor.device}, but the parameter is on {like.device}"
    elif tensor.shape != like.shape:
        problem = f"has shape {tuple(tensor.shape)}, but the parameter has {tuple(like.shape)}"
    elif _is_wrapper(tensor):
        problem = "" if role == "grad" else f"is a {type(tensor).__name__}, which has no memory of its own"
    elif tensor.numel():
        span, shared = _extent(tensor)
        if (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
            problem = "has had its memory freed"
        else:
            problem = "has elements that share memory" if shared and role != "grad" else ""
    else:
        problem = ""
    if problem:
        raise RuntimeError(f"{where}: {role} {problem}")


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Certain overlap only: strided views of one buffer may interleave."""
    first, second = (a, b) if a.data_ptr() <= b.data_ptr() else (b, a)
    solid = _extent(first)[0] == first.numel()
    return second.data_ptr() - first.data_ptr() < (first.nbytes if solid else 1)


def _lies_like(tensor: Tensor, strides: Sequence[int]) -> bool:
    if _is_wrapper(tensor) or tensor.is_neg() or not tensor.data_ptr() or tensor.data_ptr() % tensor.element_size():
        return False
    own = tensor.stride()
    return own == strides or all(a == b or size == 1 for a, b, size in zip(own, strides, tensor.shape, strict=True))


def _relaid(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


class Table:
    """One row for each parameter, in the optimizer's order, whichever way the row was filled."""

    def __init__(self, count: int, groups: Sequence[abi.Group]) -> None:
        self.rows = _array(abi.Row, count)()
        self.groups = _array(abi.Group, len(groups))(*groups)
        self.devices: set[int] = set()
        self.finished: set[int] = set()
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
        named = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        weight = param
        if copy is not None and options & abi.MASTER:
            named = {"master_param" if role == "param" else role: t for role, t in named.items()} | {"param": copy}
            weight = copy
        elif copy is not None:
            named["the copy"] = copy
        for role, tensor in named.items():
            check_tensor(where, role, tensor, weight)
        if exp_avg.dtype != exp_avg_sq.dtype or exp_avg.dtype not in (torch.float32, weight.dtype):
            found = f"{exp_avg.dtype} and {exp_avg_sq.dtype}"
            raise RuntimeError(f"{where}: both moments must be float32, or both the parameter's dtype; got {found}")
        if copy is not None and (param.dtype != torch.float32 or copy.dtype == torch.float32):
            raise RuntimeError(f"{where}: a 16-bit copy is made of float32; got {copy.dtype} of {param.dtype}")
        self.devices.add(device := param.get_device())
        if not param.numel():
            return
        written = [(role, tensor) for role, tensor in named.items() if role != "grad"]
        for (role, a), (other, b) in itertools.combinations(written, 2):
            if _overlap(a, b):
                raise RuntimeError(f"{where}: {role} and {other} share memory")

        # Tensors that lie otherwise than the weight go through a copy, which only they pay for.
        dense = _extent(weight) == (weight.numel(), False)
        strides = weight.stride() if dense else torch.empty(weight.shape, device="meta").stride()
        pointers = []
        for role, tensor in named.items():
            if not _lies_like(tensor, strides) or (role == "grad" and any(_overlap(tensor, t) for _, t in written)):
                tensor = _relaid(tensor, strides) if role == "grad" else self._stand_in(tensor, strides)
            self.held.append(tensor)
            pointers.append(tensor.data_ptr())
        if torch.bfloat16 not in (param.dtype, exp_avg.dtype):
            options &= ~abi.STOCHASTIC
        dtypes = (DTYPES[tensor.dtype] for tensor in (param, grad, exp_avg, copy) if tensor is not None)
        row = (param.numel(), step, abi.make_format(*dtypes) | options, group, device, bucket)
        self.rows[index] = abi.Row(*[*pointers, None][:5], None, *row)

    def _stand_in(self, tensor: Tensor, strides: Sequence[int]) -> Tensor:
        """Parameters that are the same view share one, or the last written back would undo the others' updates."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), strides)
        if view not in self._staged:
            self._staged[view] = (tensor.detach(), _relaid(tensor, strides))
        return self._staged[view][1]

    def call(self, device: int, scale: float = 1.0, scale_at: int | None = None) -> abi.Call:
        rows, groups = ctypes.addressof(self.rows), ctypes.addressof(self.groups)
        return abi.Call(rows, groups, scale_at, None, len(self.rows), scale, device)

    def run(self, kernels: Mapping[int, Kernel], entry: str, scale: float | Tensor) -> None:
        """A tensor `scale` is read by the kernel itself, so that a GPU's need not come to the host."""
        try:
            for device in self.devices:
                if isinstance(scale, Tensor):
                    self.held.append(local := scale.to(torch_device(device), torch.float32))
                    kernels[device].run(entry, self.call(device, scale_at=local.data_ptr()))
                else:
                    kernels[device].run(entry, self.call(device, scale))
                self.finished.add(device)
        finally:
            self.write_back()

    def run_piece(self, kernel: Kernel, row: abi.Row, start: int, count: int, out: Tensor, scale: float) -> None:
        """Step part of an fp32 row on the CPU, and write that part to `out` in bf16 too."""
        fits = isinstance(out, Tensor) and out.is_cpu and out.dtype == torch.bfloat16 and out.numel() == count
        if not fits or not _lies_like(out, torch.empty(out.shape, device="meta").stride()):
            raise RuntimeError(f"bf16_copy: a piece needs a contiguous bfloat16 CPU tensor of {count} elements")
        piece = Table(1, self.groups)
        part = abi.Row.from_buffer_copy(row)
        for name in ("param", "grad", "exp_avg", "exp_avg_sq"):
            width = 2 if name == "grad" and row.format >> 2 & 3 != abi.FLOAT32 else 4
            setattr(part, name, getattr(row, name) + start * width)
        part.copy, part.numel = out.data_ptr(), count
        part.format = abi.make_format(abi.FLOAT32, row.format >> 2 & 3, abi.FLOAT32, abi.BFLOAT16)
        piece.rows[0] = part
        kernel.run("step", piece.call(abi.CPU, scale))

    def write_back(self) -> None:
        for tensor, stand_in in self._staged.values():
            tensor.copy_(stand_in)
