"""The rows of one step. Every tensor is checked before any kernel runs, so a refused step changes nothing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.kernels import abi, codes, tensors
from opbuild.kernels.library import Kernel, torch_device

_ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq", "copy")


class Codes(NamedTuple):
    """One parameter's 8-bit moments. The blocks run through `dims`, from the outermost to the innermost."""

    words: Tensor
    scales: Tensor
    dims: list[int]


@functools.lru_cache(maxsize=64)
def _array(kind: Any, count: int) -> Any:
    return kind * count  # ctypes alone would build this type again after each garbage collection


def _relaid(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


class Table:
    """One row for each parameter, in the optimizer's order, whichever way the row was filled."""

    def __init__(self, count: int, groups: Sequence[abi.Group], *, tensor_counters: bool = False) -> None:
        self.rows = _array(abi.Row, count)()
        self.groups = _array(abi.Group, len(groups))(*groups)
        self.devices: set[int] = set()
        self.cpu_elements = 0
        self.tensor_counters = tensor_counters
        self.held: list[object] = []  # keeps alive all that the rows point to
        self._stand_ins: dict[object, Tensor] = {}
        self._write_backs: dict[int, list[Callable[[], object]]] = {}  # by row

    def put(
        self,
        index: int,
        where: str,
        param: Tensor,
        grad: Tensor,
        moments: tuple[Tensor, Tensor] | Codes,
        copy: Tensor | None = None,
        *,
        step: int,
        counter: Tensor | dict[str, Any] | None = None,
        options: int = 0,
        group: int = 0,
        bucket: int = 0,
    ) -> None:
        """Fill a row with tensors of any layout. With abi.MASTER, `param` is the master and `copy` the weight.

        `run` will write `step` to `counter`: a float32 CPU tensor with `tensor_counters`, and else a state.
        """
        is_master = copy is not None and options & abi.MASTER
        named = {"master_param" if is_master else "param": param, "grad": grad}
        roles = ("moment_codes", "moment_scales") if isinstance(moments, Codes) else ("exp_avg", "exp_avg_sq")
        named |= {roles[0]: moments[0], roles[1]: moments[1]}
        if copy is not None:
            named["param" if is_master else "the copy"] = copy
        weight = named["param"]
        tensors.check_together(where, named, weight)
        self.devices.add(device := param.get_device())
        row = self.rows[index]
        row.step, row.group, row.device, row.bucket = step, group, device, bucket
        if counter is not None:
            self.held.append(counter)
            row.counter = counter.data_ptr() if isinstance(counter, Tensor) else id(counter)
        if not param.numel():
            return

        # A tensor whose strides differ from the weight's, or the blocks', goes through a copy, which only it pays for.
        if isinstance(moments, Codes):
            order, moment_dtype = tensors.strides_in_order(weight.shape, moments.dims), abi.CODES
        else:
            order, moment_dtype = tensors.dense_strides(weight), tensors.DTYPES[moments[0].dtype]
        written = [tensor for role, tensor in named.items() if role != "grad"]
        for field, (role, tensor) in zip(_ARRAYS, named.items(), strict=False):
            strides = tensors.strides_in_order(tensor.shape) if role == "moment_scales" else order
            in_place = tensors.is_usable_in_place(tensor, strides)
            if role != "grad":
                tensor = tensor if in_place else self._stand_in(index, tensor, strides)
            elif not in_place or any(tensors.overlap(tensor, other) for other in written):
                tensor = _relaid(tensor, strides)
            self.held.append(tensor)
            setattr(row, field, tensor.data_ptr())
        if torch.bfloat16 not in (param.dtype, moments[0].dtype):
            options &= ~abi.STOCHASTIC
        copy_dtype = abi.ABSENT if copy is None else tensors.DTYPES[copy.dtype]
        form = abi.make_format(tensors.DTYPES[param.dtype], tensors.DTYPES[grad.dtype], moment_dtype, copy_dtype)
        row.numel, row.format = param.numel(), form | options
        self.cpu_elements += row.numel if device == abi.CPU else 0

    def _stand_in(self, index: int, tensor: Tensor, strides: Sequence[int]) -> Tensor:
        """Parameters that are the same view share one, or the last written back would undo the others' updates."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), strides)
        if view not in self._stand_ins:
            self._stand_ins[view] = _relaid(tensor, strides)
        write_back = functools.partial(Tensor.copy_, tensor.detach(), self._stand_ins[view])
        self._write_backs.setdefault(index, []).append(write_back)
        return self._stand_ins[view]

    def call(self, device: int, scale: float = 1.0) -> abi.Call:
        rows, groups = ctypes.addressof(self.rows), ctypes.addressof(self.groups)
        return abi.Call(rows, groups, count=len(self.rows), scale=scale, device=device)

    def piece(self, index: int, start: int, out: Tensor) -> Table:
        """A table for part of an fp32 row on the CPU, which writes that part to `out` in bf16 too."""
        piece = Table(1, self.groups, tensor_counters=self.tensor_counters)
        piece.rows[0] = self.rows[index]
        piece.devices, piece.cpu_elements = {abi.CPU}, out.numel()
        piece._write_backs = {0: self._write_backs.get(index, [])}
        row = piece.rows[0]
        _, grad_dtype, moment_dtype, _ = abi.dtypes_of(row.format)
        if start:  # an empty row has no addresses to move
            row.param += start * abi.width_of(abi.FLOAT32)
            row.grad += start * abi.width_of(grad_dtype)
            row.exp_avg += start * abi.width_of(moment_dtype)
            floats_before = start // codes.BLOCK * 2 if moment_dtype == abi.CODES else start
            row.exp_avg_sq += floats_before * abi.width_of(abi.FLOAT32)
        row.copy, row.numel = out.data_ptr(), out.numel()
        row.format = abi.make_format(abi.FLOAT32, grad_dtype, moment_dtype, abi.BFLOAT16)
        return piece

    def _call_for_run(self, device: int, scale: float | Tensor) -> abi.Call:
        call = self.call(device, 1.0 if isinstance(scale, Tensor) else scale)
        if isinstance(scale, Tensor):
            self.held.append(local := scale.to(torch_device(device), torch.float32))
            call.scale_at = local.data_ptr()
        if device != abi.CPU:  # a GPU takes several launches for many rows, and any of them may fail
            self.held.append(queued := _array(ctypes.c_bool, len(self.rows))())
            call.queued = ctypes.addressof(queued)
        self.held.append(call)
        return call

    def run(self, kernels: Mapping[int, Kernel], entry: str, scale: float | Tensor) -> None:
        """Change the tensors and their counters in one native call, which no signal handler can enter.

        A tensor `scale` is read by the kernel itself, so that a GPU's need not come to the host.
        """
        if not (used := [kernels[device] for device in self.devices]):
            return
        launches = _array(abi.Launch, len(used))()
        write_backs = [copy for copies in self._write_backs.values() for copy in copies]
        commit = abi.Commit(ctypes.addressof(launches), write_backs, len(used), self.tensor_counters, entry == "undo")
        with contextlib.ExitStack() as stack:
            for number, kernel in enumerate(used):
                call = self._call_for_run(kernel.device, scale)
                stream = stack.enter_context(kernel.entered())
                launches[number] = kernel.launch_of(entry, call, stream, self.cpu_elements)
            with torch._C.DisableTorchFunction():  # or a write-back could run Python code
                used[0].commit(commit)
        for kernel, launch in zip(used, launches, strict=True):
            kernel.check(launch.status)
