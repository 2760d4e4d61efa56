"""Hands the libraries the few CPython and DLPack functions that csrc/python/tensors.h declares."""

from __future__ import annotations

import ctypes
import sys

import torch

_FUNCTIONS = (
    *("PyList_Size", "PyList_GetItem", "PyList_Append", "PyTuple_GetItem", "PyTuple_Size", "PyBytes_AsString"),
    *("PyDict_GetItem", "PyDict_SetItem", "PyDict_Next", "PyObject_GetAttr", "PyObject_Type"),
    *("PyLong_AsLongLong", "PyLong_AsLongLongAndOverflow", "PyLong_FromLongLong", "PyFloat_AsDouble"),
    *("Py_DecRef", "PyErr_Occurred", "PyErr_Clear", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyObject_CallFunctionObjArgs", "PyCapsule_GetPointer"),
)
_NAMES = tuple(map(sys.intern, ("grad", "step", "exp_avg", "exp_avg_sq", "master_param")))
_CALLABLES = (torch._C._to_dlpack, torch.Tensor.storage_offset, torch.Tensor.is_neg)
# The libraries borrow these for the life of the process.
_OBJECTS = (*_CALLABLES, None, torch.Tensor, torch.nn.Parameter, list, int, *_NAMES)


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _describe_function() -> int:
    """`dltensor_from_py_object_no_sync` from DLPack's C exchange table, or 0 if this torch has none."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    if ctypes.c_uint32.from_address(table).value != 1:  # another major version may lay the table out anew
        return 0
    return (ctypes.c_void_p * 6).from_address(table)[5] or 0


def _impl_word() -> int:
    """Found by looking, as it moves between builds of torch and of Python."""
    sample = torch.empty(0, device="cpu")
    words = list((ctypes.c_void_p * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(sample)))
    return words.index(sample._cdata) if sample._cdata in words else 0


def bind(library: ctypes.CDLL) -> None:
    functions = [address_of(ctypes.pythonapi, name) for name in _FUNCTIONS]
    pointers = [*functions, _describe_function(), _impl_word(), *map(id, _OBJECTS)]
    library.opbuild_bind_python((ctypes.c_void_p * len(pointers))(*pointers))
