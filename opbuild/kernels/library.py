"""The opened kernel libraries, and how a call reaches a device."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from ctypes import c_int32, c_int64, c_void_p, py_object
from pathlib import Path
from typing import Any

import torch

from opbuild import threads
from opbuild.errors import OpBuildError, logger
from opbuild.kernels import abi, python_api
from opbuild.loader import Op

_NO_STREAM = contextlib.nullcontext(0)
_CUDA_FIXES = {
    35: "update the NVIDIA driver, or build with an older toolkit (CUDA_HOME)",
    209: "add this GPU to TORCH_CUDA_ARCH_LIST, or unset it",
    222: "update the NVIDIA driver, or build a cubin for this GPU",
}


def _declare(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"opbuild_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


class Kernel:
    """What both libraries offer. Calls through `_library` release the GIL; the rest keep it."""

    def __init__(self, op: Op) -> None:
        self.info = op.info
        self.policy = threads.Policy(1, 1, "", fixed=True)
        self._library = library = op._handle
        python_api.bind(library)
        holding = ctypes.PyDLL(library._name, handle=library._handle)
        self.collect = _declare(holding, "collect", ctypes.c_uint64, ctypes.POINTER(abi.Gathering))
        self.count_steps = _declare(holding, "count_steps", None, c_void_p, c_int64)
        self.apply = _declare(holding, "apply", ctypes.c_int, py_object)
        self.sum_slots: int = _declare(library, "sum_slots", c_int64)()
        self._entries = {
            "step": _declare(library, "step", ctypes.c_int, ctypes.POINTER(abi.Call)),
            "sum_squares": _declare(library, "sum_squares", ctypes.c_int, ctypes.POINTER(abi.Call), c_int32, c_void_p),
        }

    def route(self, entry: str, device: int = abi.CPU, stream: int = 0) -> bytes:
        """The `Route` of csrc/python/apply.h: all that `apply` needs besides a call's own arguments."""
        address, policy = ctypes.cast(self._entries[entry], c_void_p).value, self.policy
        torch_threads = 0 if policy.fixed else id(torch.get_num_threads)
        return struct.pack(
            "PPPiiii", address, stream, torch_threads, device, entry == "undo", policy.instead_of_one, policy.most
        )

    def threads(self) -> int:
        return self.policy.count(torch.get_num_threads())

    def check_ready(self, device: int) -> None:
        """Raises if no step may start on `device` now."""
        with self.entered(device):
            pass

    def entered(self, device: int) -> AbstractContextManager[int]:
        """Makes `device` current, and gives the stream to queue on."""
        return _NO_STREAM

    def check(self, status: int, device: int) -> None:
        if status:
            raise MemoryError("opbuild: no memory for the step's table")

    def run(self, entry: str, call: abi.Call, *more: int) -> None:
        call.threads = self.threads()
        with self.entered(call.device) as stream:
            call.stream = stream
            self.check(self._entries[entry](call, *more), call.device)


class CpuKernel(Kernel):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._entries["undo"] = _declare(self._library, "undo", ctypes.c_int, ctypes.POINTER(abi.Call))
        self.policy = threads.policy()
        if self._library._handle not in _threaded:
            _threaded[self._library._handle] = self._library
            _bind_threads(self._library)


class CudaKernel(Kernel):
    @contextlib.contextmanager
    def entered(self, device: int) -> Iterator[int]:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("FusedAdam cannot be captured in a CUDA graph: the step count would be frozen")
            yield torch.cuda.current_stream(device).cuda_stream

    def check(self, status: int, device: int) -> None:
        if status > 0:
            text = _declare(self._library, "error_text", ctypes.c_char_p, ctypes.c_int)(status).decode()
            fix = _CUDA_FIXES.get(status, "run with CUDA_LAUNCH_BLOCKING=1: an earlier kernel may be the cause")
            summary = f"fused_adam ({self.info.target}) failed on cuda:{device}"
            raise OpBuildError(summary, found=f"CUDA error {status}: {text}", fix=fix)
        super().check(status, device)


_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_threaded: dict[int, ctypes.CDLL] = {}


def _is_a_fork() -> bool:
    """Whether this process was forked with no exec, which may have happened before this module was imported."""
    forked_no_exec = 0x40
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & forked_no_exec)
    except (OSError, ValueError, IndexError):
        return False


_forked = _is_a_fork()


def _torch_openmp() -> list[int]:
    """The entry points of the OpenMP runtime that torch is linked to. GNU's, LLVM's and Intel's all have them."""
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        return [python_api.address_of(library, name) for name in _OPENMP]
    except (OSError, AttributeError):
        logger.info("this torch has no OpenMP pool, so each CPU step starts threads of its own")
        return [0] * len(_OPENMP)


def _bind_threads(library: ctypes.CDLL) -> None:
    process = ctypes.CDLL(None)
    own = [python_api.address_of(process, name) for name in ("pthread_create", "pthread_join")]
    library.opbuild_bind_threads((c_void_p * 5)(*([0] * len(_OPENMP) if _forked else _torch_openmp()), *own))


def _leave_the_pool() -> None:
    """A forked child inherits libgomp's pool without its threads, and would wait for them for ever."""
    global _forked
    _forked = True
    for library in _threaded.values():
        _bind_threads(library)


os.register_at_fork(after_in_child=_leave_the_pool)
