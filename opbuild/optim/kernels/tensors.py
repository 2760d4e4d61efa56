"""Checks that the kernels can step the tensors of one parameter, and says why if they cannot."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.optim.kernels import abi, codes

DTYPES = {torch.float32: abi.FLOAT32, torch.bfloat16: abi.BFLOAT16, torch.float16: abi.FLOAT16}
_DESCRIPTION = ("__torch_dispatch__", "data_ptr", "device", "get_device", "dtype", "shape", "stride")


def is_wrapper(tensor: Tensor) -> bool:
    """Return whether the tensor's class overrides __torch_dispatch__, and so may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor is a strided array with memory of its own."""
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper(tensor)


def has_a_kernels_device(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


@functools.cache  # the native code relies on this cache to keep each type alive
def kind_of_type(kind: type) -> int:
    """Tell the native code whether it may read this type's tensors directly, bypassing a subclass's overrides."""
    if kind is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None):
        return abi.SHARDED
    if not issubclass(kind, Tensor) or any(getattr(kind, name) is not getattr(Tensor, name) for name in _DESCRIPTION):
        return abi.UNKNOWN
    return abi.ORDINARY


@functools.cache
def has_own_torch_function(kind: type[Tensor]) -> bool:
    """Return whether the type overrides __torch_function__, and so may compute `.grad` itself.

    The inherited __torch_function__ only converts results, slowly, so the gatherer turns it off.
    """
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return function not in (Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)  # type: ignore[attr-defined]


def end_of_storage(tensor: Tensor) -> int:
    storage = Tensor.untyped_storage(tensor)
    return storage.data_ptr() + storage.nbytes()


def _extent(tensor: Tensor) -> tuple[int, bool]:
    """Return how many elements of memory the tensor spans, and whether two indices may share an address."""
    if tensor.is_contiguous():
        return tensor.numel(), False
    span, shared = 1, False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        shared = shared or (size > 1 and stride < span)
        span += (size - 1) * stride
    return span, shared


def _flaw(role: str, tensor: Any, like: Tensor, *, is_offloaded: bool) -> str:
    """Return why the kernels cannot take `tensor` in this role beside the parameter `like`, or "" if they can."""
    is_written = role != "grad"
    if not isinstance(tensor, Tensor):
        return f"is {type(tensor).__name__}, not a tensor"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"is not dense ({tensor.layout}); for sparse gradients there is torch.optim.SparseAdam"
    if tensor.dtype not in DTYPES and (role, tensor.dtype) != ("moment_codes", torch.int16):
        return f"is {tensor.dtype}; float32, bfloat16 and float16 are supported, and opbuild.AdamW takes others"
    if not has_a_kernels_device(tensor):
        return f"is on {tensor.device}; the CPU and NVIDIA's CUDA devices are supported"
    if tensor.device != like.device and not (is_offloaded and role not in ("param", "grad")):
        return f"is on {tensor.device}, but the parameter is on {like.device}"
    if role == "moment_scales":
        if tensor.numel() < 2 * codes.blocks_for(like.numel()):
            return f"has {tensor.numel()} elements, too few for a parameter of {like.numel()}"
    elif tensor.shape != like.shape:
        return f"has shape {tuple(tensor.shape)}, but the parameter has {tuple(like.shape)}"
    if is_wrapper(tensor):
        return f"is a {type(tensor).__name__}, which has no memory of its own" if is_written else ""
    if not tensor.numel():
        return ""
    span, shared = _extent(tensor)
    if (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return "has had its memory freed"
    return "has elements that share memory" if shared and is_written else ""


def check_tensor(where: str, role: str, tensor: Any, like: Tensor, *, is_offloaded: bool = False) -> None:
    if flaw := _flaw(role, tensor, like, is_offloaded=is_offloaded):
        raise RuntimeError(f"{where}: {role} {flaw}")


def check_together(where: str, tensors: Mapping[str, Tensor], weight: Tensor, *, is_offloaded: bool = False) -> None:
    """Raise unless the tensors fit together. They are keyed by role, in a row's order: weight, grad, moments, copy."""
    for role, tensor in tensors.items():
        check_tensor(where, role, tensor, weight, is_offloaded=is_offloaded)
    updated, _, exp_avg, exp_avg_sq, *copy = tensors.values()
    are_alike = exp_avg.dtype == exp_avg_sq.dtype and exp_avg.dtype in (torch.float32, weight.dtype)
    if not are_alike and "moment_codes" not in tensors:
        found = f"{exp_avg.dtype} and {exp_avg_sq.dtype}"
        raise RuntimeError(f"{where}: both moments must be float32, or both the parameter's dtype; got {found}")
    if copy and (updated.dtype != torch.float32 or copy[0].dtype == torch.float32):
        raise RuntimeError(f"{where}: a 16-bit copy is made of float32; got {copy[0].dtype} of {updated.dtype}")
    written = [(role, tensor) for role, tensor in tensors.items() if role != "grad" and tensor.numel()]
    for (role, first), (other, second) in itertools.combinations(written, 2):
        if overlap(first, second):
            raise RuntimeError(f"{where}: {role} and {other} share memory")


def overlap(a: Tensor, b: Tensor) -> bool:
    """Return True only if the tensors certainly overlap. Strided views of one buffer may interleave without overlap."""
    first, second = (a, b) if a.data_ptr() <= b.data_ptr() else (b, a)
    solid = _extent(first)[0] == first.numel()
    return second.data_ptr() - first.data_ptr() < (first.nbytes if solid else 1)


def strides_in_order(shape: Sequence[int], dims: Sequence[int] | None = None) -> Sequence[int]:
    """Return the strides of a dense tensor with `dims` from outermost to innermost, by default contiguous."""
    return torch.empty_permuted(shape, list(dims or range(len(shape))), device="meta").stride()


def dense_strides(tensor: Tensor) -> Sequence[int]:
    """Return the tensor's strides if its elements fill their memory with no gap, and else contiguous strides."""
    is_dense = _extent(tensor) == (tensor.numel(), False)
    return tensor.stride() if is_dense else strides_in_order(tensor.shape)


def is_usable_in_place(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Return whether a kernel can read the tensor's values at its address, in the order that `strides` gives."""
    if is_wrapper(tensor) or tensor.is_neg() or not tensor.data_ptr() or tensor.data_ptr() % tensor.element_size():
        return False
    own = tensor.stride()
    return own == strides or all(a == b or size == 1 for a, b, size in zip(own, strides, tensor.shape, strict=True))
