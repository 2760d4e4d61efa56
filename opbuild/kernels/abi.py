"""The structures of csrc/abi.h, field by field."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_double, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

CPU = -1  # any other device is a CUDA ordinal
OUT_OF_MEMORY, DECLINED = -1, -2
FLOAT32, BFLOAT16, FLOAT16, ABSENT = range(4)
STOCHASTIC, MASTER = 1 << 8, 1 << 9

_LARGEST = 3.4e38  # of an fp32


class Row(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("param", "grad", "exp_avg", "exp_avg_sq", "copy", "state")),
        ("numel", c_int64),
        ("step", c_int64),
        ("format", c_uint32),
        ("group", c_int32),
        ("device", c_int32),
        ("bucket", c_int32),
    )


class Group(ctypes.Structure):
    _fields_ = (
        *((name, c_double) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")),
        ("seed", c_uint64),
        ("decoupled", c_int32),
        ("bias_correction", c_int32),
    )


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("rows", "groups", "scale_at", "stream")),
        ("count", c_int64),
        ("scale", c_float),
        ("device", c_int32),
        ("threads", c_int32),
    )


class Gathering(ctypes.Structure):
    """Of csrc/python/collect.h."""

    _fields_ = (
        ("rows", c_void_p),
        ("cursor", ctypes.c_ssize_t),
        *((name, ctypes.py_object) for name in ("params", "states", "stepped", "declined", "held")),
        ("group", c_int32),
        ("options", c_uint32),
    )


def make_format(param: int, grad: int, moments: int, copy: int = ABSENT) -> int:
    return param | grad << 2 | moments << 4 | copy << 6


def number(name: str, value: Any, below: float = _LARGEST) -> float:
    """`value` as a float from 0 up to `below`. One-element tensors count, as torch's schedulers allow them."""
    try:
        result = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        result = math.nan
    if not 0 <= result < below:
        valid = "finite and 0 or more" if below == _LARGEST else f"0 or more and below {below:g}"
        raise ValueError(f"{name} must be a number, {valid}; got {value!r}")
    return result


def make_group(lr: Any, betas: Any, eps: Any, decay: Any, decoupled: bool, correct: bool, seed: int = 0) -> Group:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers; got {betas!r}") from None
    rates = (number("lr", lr), number("betas[0]", beta1, 1), number("betas[1]", beta2, 1), number("eps", eps))
    return Group(*rates, number("weight_decay", decay), seed, decoupled, correct)
