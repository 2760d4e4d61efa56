"""Builds the table that the kernels step. All tensors are checked first, so a refused step changes nothing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim.kernels import abi, codes, hyperparameters, tensors
from opbuild.optim.kernels.device_kernel import NEEDS_CAPTURABLE, Kernel, torch_device

_ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq", "copy")


class Codes(NamedTuple):
    """One parameter's 8-bit moments. `dims` lists the dimensions in the blocks' order, outermost first."""

    words: Tensor
    scales: Tensor
    dims: list[int]


@functools.lru_cache(maxsize=64)
def _array(kind: Any, count: int) -> Any:
    return kind * count  # ctypes alone would build this type again after each garbage collection


def _empty_with_strides(tensor: Tensor, strides: Sequence[int], device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)


class Table:
    """The kernels' input for one step: an abi.Row for each parameter, in the optimizer's order."""

    def __init__(self, count: int, groups: Sequence[abi.Group], *, tensor_counters: bool = False) -> None:
        self.rows = _array(abi.Row, count)()
        self.groups = _array(abi.Group, len(groups))(*groups)
        self.devices: set[int] = set()
        self.cpu_elements = 0
        self.tensor_counters = tensor_counters
        self.why_not_capturable = NEEDS_CAPTURABLE
        self.has_counts_on_device = False
        # GPUs read the next three from their own memory. Each row that is concerned must have its count there too.
        self.rates_on_gpu: dict[int, Tensor] = {}  # by the group's number
        self.loss_scale: Tensor | None = None  # divides the gradients
        self.overflow: Tensor | None = None  # if not zero, the step changes nothing
        self.held: list[object] = []  # keeps alive the objects that the rows point to
        self._staged: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by row: each tensor and its staging copy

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
        is_offloaded: bool = False,
    ) -> None:
        """Fill a row with tensors of any layout. With abi.MASTER, `param` is the master and `copy` the weight.

        `run` will write `step` to `counter`, which is a float32 CPU tensor with `tensor_counters`, and else a state.
        With abi.COUNT_ON_DEVICE it is a tensor on the GPU. An offloaded state must lie in registered host memory.
        """
        is_master = copy is not None and options & abi.MASTER
        named = {"master_param" if is_master else "param": param, "grad": grad}
        roles = ("moment_codes", "moment_scales") if isinstance(moments, Codes) else ("exp_avg", "exp_avg_sq")
        named |= {roles[0]: moments[0], roles[1]: moments[1]}
        if copy is not None:
            named["param" if is_master else "the copy"] = copy
        weight = named["param"]
        tensors.check_together(where, named, weight, is_offloaded=is_offloaded)
        self.devices.add(device := weight.get_device())
        self.has_counts_on_device |= step == abi.COUNT_ON_DEVICE
        row = self.rows[index]
        row.step, row.group, row.device, row.bucket = step, group, device, bucket
        if counter is not None:
            self.held.append(counter)
            row.counter = counter.data_ptr() if isinstance(counter, Tensor) else id(counter)
        if not param.numel():
            return

        # The kernel walks all arrays in one order. A tensor with other strides is staged through a temporary copy.
        if isinstance(moments, Codes):
            order, moment_dtype = tensors.strides_in_order(weight.shape, moments.dims), abi.CODES
        else:
            order, moment_dtype = tensors.dense_strides(weight), tensors.DTYPES[moments[0].dtype]
        written = [tensor for role, tensor in named.items() if role != "grad"]
        for field, (role, tensor) in zip(_ARRAYS, named.items(), strict=False):
            strides = tensors.strides_in_order(tensor.shape) if role == "moment_scales" else order
            in_place = tensors.is_usable_in_place(tensor, strides)
            if role == "grad":
                if not in_place or any(tensors.overlap(tensor, other) for other in written):
                    tensor = _empty_with_strides(tensor, strides, weight.device).copy_(tensor.detach())
            elif not in_place:
                original, tensor = tensor.detach(), _empty_with_strides(tensor, strides, weight.device)
                self._staged.setdefault(index, []).append((original, tensor))
            self.held.append(tensor)
            setattr(row, field, tensor.data_ptr())
        if param.dtype == torch.float32 and moment_dtype != abi.BFLOAT16:
            options &= ~abi.STOCHASTIC
        copy_dtype = abi.ABSENT if copy is None else tensors.DTYPES[copy.dtype]
        form = abi.make_format(tensors.DTYPES[param.dtype], tensors.DTYPES[grad.dtype], moment_dtype, copy_dtype)
        row.numel, row.format = param.numel(), form | options
        self.cpu_elements += row.numel if device == abi.CPU else 0

    def _address_on(self, device: int, number: Tensor, dtype: torch.dtype = torch.float32) -> int:
        self.held.append(local := number.detach().to(torch_device(device), dtype))
        return local.data_ptr()

    def _groups_for(self, device: int) -> Any:
        """Return the groups as one device needs them: a GPU gets the address of a rate on a GPU, the CPU its value."""
        if not self.rates_on_gpu:
            return self.groups
        self.held.append(groups := type(self.groups).from_buffer_copy(self.groups))
        for number, lr in self.rates_on_gpu.items():
            group = groups[number]
            if device == abi.CPU:
                group.lr = hyperparameters.number("lr", lr)
            else:
                group.lr_is_double = lr.dtype == torch.float64
                group.lr_at = self._address_on(device, lr, torch.promote_types(lr.dtype, torch.float32))
        return groups

    def call(self, device: int, rows: range, scale: float | Tensor = 1.0) -> abi.Call:
        """Return the call for these rows on one device. A `scale` in a tensor has the loss scale in it already."""
        first = ctypes.addressof(self.rows) + rows.start * ctypes.sizeof(abi.Row)
        call = abi.Call(first, ctypes.addressof(self._groups_for(device)))
        call.count, call.device = len(rows), device  # quicker than passing them by name
        if isinstance(scale, Tensor):
            call.scale, call.scale_at = 1, self._address_on(device, scale)
        else:
            call.scale = scale
            if self.loss_scale is not None:
                call.loss_scale_at = self._address_on(device, self.loss_scale)
        if self.overflow is not None:
            call.overflow_at = self._address_on(device, self.overflow)
        return call

    def piece(self, index: int, start: int, out: Tensor) -> Table:
        """Return a table for the part of an fp32 CPU row from `start`. Its step also writes the part to `out`."""
        piece = Table(1, self.groups, tensor_counters=self.tensor_counters)
        piece.rows[0] = self.rows[index]
        piece.devices, piece.cpu_elements = {abi.CPU}, out.numel()
        piece._staged = {0: self._staged.get(index, [])}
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

    def _segments(self, rows: range) -> list[range]:
        """Split `rows` into ranges, so that each row with a staging copy is alone in its range.

        Such a row is then copied in and out right around its own update, which matters if parameters overlap.
        """
        if not self._staged:
            return [rows]
        cuts = {cut for index in self._staged if index in rows for cut in (index, index + 1)}
        return list(itertools.starmap(range, itertools.pairwise(sorted({rows.start, *cuts, rows.stop}))))

    def _launch(self, kernel: Kernel, entry: str, stream: int, rows: range, scale: float | Tensor) -> abi.Launch:
        call = self.call(kernel.device, rows, scale)
        if kernel.device != abi.CPU:  # a GPU may need several launches and fail midway, so track the queued rows
            self.held.append(queued := _array(ctypes.c_bool, len(rows))())
            call.queued = ctypes.addressof(queued)
            if self.has_counts_on_device:
                size, device = len(rows) * abi.PREPARED_BYTES, torch_device(kernel.device)
                self.held.append(prepared := torch.empty(size, dtype=torch.uint8, device=device))
                call.prepared = prepared.data_ptr()
        launch = kernel.launch_of(entry, call, stream, self.cpu_elements)
        if rows.start in self._staged and self.rows[rows.start].device == kernel.device:
            pairs = self._staged[rows.start]
            launch.copies_in = [functools.partial(Tensor.copy_, staging, tensor) for tensor, staging in pairs]
            launch.copies_out = [functools.partial(Tensor.copy_, tensor, staging) for tensor, staging in pairs]
        self.held += (call, launch)
        return launch

    def run(self, kernels: Mapping[int, Kernel], entry: str, scale: float | Tensor, rows: range | None = None) -> None:
        """Update the tensors and their step counts in one native call, which no signal handler can interrupt.

        If `scale` is a tensor the kernel reads it on the device, so the host does not wait for a GPU.
        """
        segments = self._segments(range(len(self.rows)) if rows is None else rows)
        if len(self.devices) == 1:  # an ExitStack would show in a short step
            [device] = self.devices
            with kernels[device].entered(self.why_not_capturable) as stream:
                self._commit([(kernels[device], stream, segment) for segment in segments], entry, scale)
        elif self.devices:
            with contextlib.ExitStack() as stack:
                entered = [
                    (kernels[d], stack.enter_context(kernels[d].entered(self.why_not_capturable))) for d in self.devices
                ]
                self._commit([(*pair, segment) for pair in entered for segment in segments], entry, scale)

    def _commit(self, work: Sequence[tuple[Kernel, int, range]], entry: str, scale: float | Tensor) -> None:
        """Run each kernel on its stream and its rows."""
        launches = _array(abi.Launch, len(work))()
        for index, (kernel, stream, rows) in enumerate(work):
            launches[index] = self._launch(kernel, entry, stream, rows, scale)
        commit = abi.Commit(ctypes.addressof(launches), len(work), self.tensor_counters, entry == "undo")
        with torch._C.DisableTorchFunction():  # otherwise a staging copy could run a subclass's Python code
            work[0][0].commit(commit)
        for index, (kernel, _, _) in enumerate(work):
            kernel.check(launches[index].status)


def _shaped_like(tensor: Any, param: Any) -> Any:
    """View `tensor` in the parameter's shape if the sizes match. DeepSpeed mixes flat buffers and shaped tensors."""
    are_tensors = isinstance(tensor, Tensor) and isinstance(param, Tensor)
    if are_tensors and tensor.shape != param.shape and tensor.numel() == param.numel() and not tensor.is_sparse:
        return tensor.detach().view(param.shape)
    return tensor


def uniform_table(
    rows: Sequence[Sequence[Any]],
    group: abi.Group,
    *,
    where: str,
    step: Any,
    entry: str,
    state: dict[str, Any] | None = None,
    options: int = 0,
) -> Table:
    """Return a table whose rows share one step count and one group, as in DeepSpeed's native calls.

    Each row is a parameter, its gradient, its two moments and perhaps a 16-bit copy. `state` receives the step count.
    """
    step = hyperparameters.whole_number("step", step, 1)
    if entry == "undo":
        hyperparameters.check_reversible(group)
    table = Table(len(rows), [group])
    for index, row in enumerate(rows):
        name = f"{where}, tensor {index}" if len(rows) > 1 else where
        if len(row) > 4:  # `put` would take None for "no copy"
            tensors.check_tensor(name, "the copy", _shaped_like(row[4], row[0]), row[0])
        param, grad, exp_avg, exp_avg_sq, *copy = (_shaped_like(tensor, row[0]) for tensor in row)
        table.put(index, name, param, grad, (exp_avg, exp_avg_sq), *copy, step=step, counter=state, options=options)
    return table
