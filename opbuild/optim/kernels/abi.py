"""Mirrors the structures and constants of csrc/abi.h and csrc/python/, field by field."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_ssize_t, c_uint32, c_uint64, c_void_p, py_object

CPU = -1  # any other device is a CUDA ordinal
COUNT_ON_DEVICE = -1  # as a row's step: the counter lies on the row's GPU, which advances it
PREPARED_BYTES = 28  # for each such row, in `Call.prepared`
OUT_OF_MEMORY, DECLINED = -1, -2
FLOAT32, BFLOAT16, FLOAT16, ABSENT = range(4)
CODES = ABSENT  # in the place of the moments' dtype, this value means 8-bit codes
STOCHASTIC, MASTER = 1 << 8, 1 << 9
ANY_FORMAT, ANY_CODED_FORMAT = 0xFFFFFFFF, 0xFFFFFFFE
ORDINARY, SHARDED, UNKNOWN = range(3)  # the results of tensors.kind_of_type: plain tensor, DTensor, or left to Python


def make_format(param: int, grad: int, moments: int, copy: int = ABSENT) -> int:
    """Pack the dtypes of a row's arrays into a format, two bits for each dtype."""
    return param | grad << 2 | moments << 4 | copy << 6


def dtypes_of(form: int) -> tuple[int, int, int, int]:
    """Unpack a format into the dtypes of the parameter, the gradient, the moments and the copy."""
    return form & 3, form >> 2 & 3, form >> 4 & 3, form >> 6 & 3


def width_of(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


class Row(ctypes.Structure):
    """The addresses, size and format of one parameter's tensors in a step."""

    _fields_ = (
        *((name, c_void_p) for name in ("param", "grad", "exp_avg", "exp_avg_sq", "copy", "counter")),
        ("numel", c_int64),
        ("step", c_int64),
        ("format", c_uint32),
        ("group", c_int32),
        ("device", c_int32),
        ("bucket", c_int32),
    )


class Group(ctypes.Structure):
    """The hyper-parameters of one parameter group."""

    _fields_ = (
        *((name, c_double) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")),
        ("seed", c_uint64),
        ("decoupled", c_int32),
        ("bias_correction", c_int32),
        ("maximize", c_int32),
        ("lr_is_double", c_int32),
        ("lr_at", c_void_p),
    )


class Call(ctypes.Structure):
    """One call of a kernel. The kernel skips the rows that are not on `device`."""

    _fields_ = (
        *((name, c_void_p) for name in ("rows", "groups", "scale_at", "stream", "session", "queued")),
        ("count", c_int64),
        ("scale", c_float),
        ("device", c_int32),
        ("threads", c_int32),
        *((name, c_void_p) for name in ("loss_scale_at", "overflow_at", "prepared")),
    )


class Norm(ctypes.Structure):
    """The result of opbuild_norm: the sum of the squared gradients, its root, and the factor that clips them."""

    _fields_ = (("squares", c_double), ("norm", c_float), ("factor", c_float))


class Offloaded(ctypes.Structure):
    """The ranges of host memory that a GPU can step in place. `ranges` is null for a group without offload."""

    _fields_ = (("ranges", c_void_p), ("count", c_int64))


class CallTarget(ctypes.Structure):
    """The entry point and the device to which the native `apply` sends a call from DeepSpeed."""

    _fields_ = (
        *((name, c_void_p) for name in ("entry", "stream", "session", "count_threads")),
        ("device", c_int32),
        ("undoes", c_int32),
    )


class Gathering(ctypes.Structure):
    """The inputs and outputs of the native gatherer, which fills the rows of one parameter group at each call."""

    _fields_ = (
        *((name, py_object) for name in ("states", "bucket_of", "stepped", "declined", "held")),
        ("rows", c_void_p),
        ("tensor_counters", c_int32),
        ("group", c_int32),
        ("params", py_object),
        ("first", c_int64),
        ("options", c_uint32),
        ("takes_codes", c_int32),
        ("needs_counts_on_device", c_int32),
        ("offloaded", Offloaded),
        ("cursor", c_ssize_t),
        ("devices", c_uint64),
        ("cpu_elements", c_int64),
        ("counts_on_device", c_int64),
    )


class Launch(ctypes.Structure):
    """A Call, with its entry point, the copies to run before and after, and the status that comes back."""

    _fields_ = (
        ("entry", c_void_p),
        ("call", c_void_p),
        ("copies_in", py_object),
        ("copies_out", py_object),
        ("status", c_int32),
    )


class Commit(ctypes.Structure):
    """The launches of one step, which native code runs together with the update of the step counts."""

    _fields_ = (
        ("launches", c_void_p),
        ("count", c_int32),
        ("tensor_counters", c_int32),
        ("undoes", c_int32),
    )


class Import(ctypes.Structure):
    """The name of a function or an object that a library needs, and the slot that receives the address."""

    _fields_ = (("name", c_char_p), ("slot", c_void_p))
