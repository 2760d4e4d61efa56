"""Hands the libraries the few CPython and DLPack functions that csrc/python/api.h declares, by name."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

import torch

from opbuild.optim.kernels import tensors
from opbuild.optim.kernels.c_interface import address_of, fill_imports

_NAMES = (
    *("grad", "_local_tensor", "_spec", "mesh", "placements", "step", "exp_avg", "exp_avg_sq", "master_param"),
    *("moment_codes", "moment_scales", "code_version", "block_order", "block_cuts"),
)
_STORAGE_WORDS = ("storage_word", "address_word", "size_word")
_MOST_IMPL_BYTES = 208  # the size limit that torch's headers set for a TensorImpl
# The libraries keep borrowed references to these objects for the life of the process.
_OBJECTS = {
    "to_dlpack": torch._C._to_dlpack,
    "end_of_storage": tensors.end_of_storage,
    "is_neg": torch.Tensor.is_neg,
    "get_num_threads": torch.get_num_threads,
    "kind_of_type": tensors.kind_of_type,
    "none": None,
    "tensor_type": torch.Tensor,
    "parameter_type": torch.nn.Parameter,
    "list_type": list,
    "dict_type": dict,
    "int_type": int,
    **{name: sys.intern(name) for name in _NAMES},
}


def _describe_function() -> int:
    """Return the address of DLPack's `dltensor_from_py_object_no_sync`, or 0 if this torch does not offer it."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    if ctypes.c_uint32.from_address(table).value != 1:  # another major version may have a different table layout
        return 0
    return (ctypes.c_void_p * 6).from_address(table)[5] or 0


def _impl_word() -> int:
    """Return the index of the word in a Python tensor that points to the C++ TensorImpl, or 0 if unknown.

    The index differs between builds of torch and of Python, so this function searches a sample tensor.
    """
    sample = torch.empty(0, device="cpu")
    words = list((ctypes.c_void_p * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(sample)))
    return words.index(sample._cdata) if sample._cdata in words else 0


@functools.cache
def _negation_bit() -> int:
    """Return the offset in bits of the lazy negation flag in a TensorImpl, or 0 if unknown.

    The flag is found as the only bit that changes when a sample tensor is lazily negated.
    """
    sample = torch.empty(0, device="cpu")
    for offset in range(0, _MOST_IMPL_BYTES, 8):
        word = ctypes.c_uint64.from_address(sample._cdata + offset)
        before = word.value
        torch._C._set_neg(sample, not sample.is_neg())
        if changed := before ^ word.value:
            return 8 * offset + changed.bit_length() - 1 if changed.bit_count() == 1 else 0
    return 0


@functools.cache
def _storage_words() -> tuple[int, int, int]:
    """Return the word indices of a TensorImpl's storage, and of the storage's address and size, or zeros."""
    sample = torch.empty(12345, dtype=torch.uint8, device="cpu")
    storage = sample.untyped_storage()
    of_tensor, of_storage = (list((ctypes.c_size_t * 8).from_address(each._cdata)) for each in (sample, storage))
    try:
        return of_tensor.index(storage._cdata), of_storage.index(storage.data_ptr()), of_storage.index(storage.nbytes())
    except ValueError:
        return 0, 0, 0


def offered() -> dict[str, int]:
    """Return all that a library may import by name, besides CPython's own functions."""
    return {
        **{name: id(value) for name, value in _OBJECTS.items()},
        "describe": _describe_function(),
        "type_word": object.__basicsize__ // 8 - 1,  # ob_type ends the header, which is longer without the GIL
        "impl_word": _impl_word(),
        "negation_bit": _negation_bit(),
        **dict(zip(_STORAGE_WORDS, _storage_words(), strict=True)),
    }


class _MethodDef(ctypes.Structure):
    """CPython's PyMethodDef, which is part of its stable ABI."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@functools.cache
def _definition_of(address: int) -> _MethodDef:
    """Return a PyMethodDef for the C function at `address`. The cache keeps the struct alive, as CPython requires."""
    takes_one_object = 8  # METH_O
    return _MethodDef(b"opbuild_apply", address, takes_one_object)


def as_built_in(address: int) -> Callable[[object], int]:
    """Wrap the native `apply` at this address as a built-in function, which is quicker to call than ctypes."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    make = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[[object], int] = make(ctypes.addressof(_definition_of(address)), None, None)
    return function


def bind(library: ctypes.CDLL) -> None:
    ours = offered()
    fill_imports(library, "python", lambda name: ours[name] if name in ours else address_of(ctypes.pythonapi, name))
