"""The child process that opens a new library and, for one of our kernels, steps known values with it."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.errors import OpBuildError
from opbuild.ops import known_values, opening
from opbuild.ops.adam_library import AdamLibrary, CudaError
from opbuild.ops.definition import Result
from opbuild.probe import diagnose
from opbuild.probe import gpu as gpu_probe
from opbuild.problems import Kind, Problem
from opbuild.targets import gpu

RESULT = "\nopbuild-result "  # then comes JSON: null, or the problem
_COMPUTE_MODE, _SHARED_BY_ALL = 20, 0
_GPU_OUT_OF_MEMORY = 2


class Request(NamedTuple):
    """What the child is told."""

    op: str
    result: str
    library: str
    links_torch: bool
    has_known_values: bool
    cuda_archs: str
    cuda_version: gpu.Version


class _Unavailable(Exception):
    """The GPU cannot be had just now, which says nothing about the library."""


class _BorrowedGpu:
    """One GPU's primary context, made current through the driver alone."""

    def __init__(self, ordinal: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, mode, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        self._call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
        if mode.value != _SHARED_BY_ALL:
            raise _Unavailable  # a context here would keep out the rank that the GPU is meant for
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)

    def _call(self, name: str, *arguments: Any) -> None:
        if not hasattr(self._driver, name) or self._driver[name](*arguments):
            raise _Unavailable

    @contextlib.contextmanager
    def memory(self, data: bytearray) -> Iterator[int]:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
        on_host = (ctypes.c_char * len(data)).from_buffer(data)
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._call("cuMemcpyHtoD_v2", address, on_host, size)
        yield address.value
        # This waits for the kernels, so it is where a fault in one of them shows.
        if status := self._driver.cuMemcpyDtoH_v2(on_host, address, size):
            raise OpBuildError("a kernel failed", found=f"CUDA error {status} after one small step")


def problem_in(error: Exception, library: Path) -> Problem:
    """Why a library would not open."""
    if isinstance(error, opening.NothingToLoad):
        return Problem(Kind.MODULE, str(error))
    return diagnose.of_output(str(error), library.parent)


def _step_on_a_gpu(library: AdamLibrary, request: Request) -> Problem | None:
    gpus, archs = gpu_probe.probe_in_this_process(), gpu.parse_list(request.cuda_archs, "the plan")
    major, minor = request.cuda_version
    for ordinal, (_, capability) in enumerate(gpus.devices):
        if gpu.best_image(archs, (major, minor), capability, gpus.driver):
            try:
                memory = _BorrowedGpu(ordinal).memory
                session = library.open_device(ordinal, gpus, archs, (major, minor))
                return known_values.check(library, ordinal, on_device=memory, session=session)
            except _Unavailable:
                return None
            except OpBuildError as error:
                is_full = isinstance(error, CudaError) and error.code == _GPU_OUT_OF_MEMORY
                return None if is_full else Problem(Kind.UNEXPLAINED, f"{error.summary}: {error.found[0]}")
    return None


def _try(request: Request) -> Problem | None:
    path = Path(request.library)
    # The initialiser of a CUDA module may want a GPU, and a build needs none.
    open_it = opening.link if request.cuda_archs else opening.open_library
    try:
        handle = open_it(path, opening.Wanted(request.op, request.links_torch, Result[request.result]))
    except (OSError, ImportError) as error:
        problem = problem_in(error, path)
        needs_the_driver = problem.kind is Kind.SHARED_LIBRARY and problem.subject.startswith("libcuda.so")
        return None if needs_the_driver else problem
    if not request.has_known_values:
        return None
    library = AdamLibrary(handle, request.op)
    return _step_on_a_gpu(library, request) if request.cuda_archs else known_values.check(library)


def main(request: str) -> None:
    problem = _try(Request(**json.loads(request)))
    print(RESULT + json.dumps(problem and [problem.kind.name, problem.text, problem.subject]), flush=True)
    os._exit(0)  # torch takes a while to tear down
