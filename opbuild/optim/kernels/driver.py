"""Calls the CUDA driver directly. Unlike a failure in torch's runtime, a failure here spoils no later call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any


class DriverError(Exception):
    """A function of the driver is missing, or has failed."""


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if not hasattr(library(), name):
        raise DriverError(f"the NVIDIA driver has no {name}")
    if status := library()[name](*arguments):
        text = ctypes.c_char_p()
        with contextlib.suppress(AttributeError):  # a stub of the driver may lack even this function
            library().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name} gave CUDA error {status}: {(text.value or b'unknown').decode()}")


def device_handle(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


@contextlib.contextmanager
def primary_context(ordinal: int) -> Iterator[None]:
    """Make current the GPU's primary context, which torch uses too. It is kept for the life of the process."""
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device_handle(ordinal))
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(context))
