"""Checks a new library against known values before it is published. This runs in a child process, with no torch."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError
from opbuild.optim.kernels import driver, known_values
from opbuild.optim.kernels.c_interface import AdamLibrary, CudaError
from opbuild.toolchain.cuda import gpu as gpu_probe

_COMPUTE_MODE, _SHARED_BY_ALL = 20, 0
_GPU_OUT_OF_MEMORY = 2


def _is_shared_by_all(ordinal: int) -> bool:
    """Return False for a GPU in exclusive mode, where a context here would lock the job's own rank out."""
    mode = ctypes.c_int()
    driver.call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, driver.device_handle(ordinal))
    return mode.value == _SHARED_BY_ALL


@contextlib.contextmanager
def _gpu_memory(data: bytearray) -> Iterator[int]:
    address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
    on_host = (ctypes.c_char * len(data)).from_buffer(data)
    driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
    driver.call("cuMemcpyHtoD_v2", address, on_host, size)
    yield address.value
    # This copy waits for the kernels, so a fault in any kernel is reported here.
    if status := driver.library().cuMemcpyDtoH_v2(on_host, address, size):
        raise OpBuildError("a kernel failed", found=f"CUDA error {status} after one small step")


def _on_a_gpu(library: AdamLibrary, archs: tuple[gpu.CudaArch, ...], built_with: gpu.Version) -> Problem | None:
    """Check the library on the first GPU that it fits. If there is none or it is busy, the first use checks instead."""
    gpus = gpu_probe.probe_in_this_process()
    for ordinal, (_, capability) in enumerate(gpus.devices):
        if gpu.best_image(archs, built_with, capability, gpus.driver):
            try:
                if not _is_shared_by_all(ordinal):
                    return None
                with driver.primary_context(ordinal):
                    session = library.open_device(ordinal, gpus, archs, built_with)
                    return known_values.check(library, ordinal, on_device=_gpu_memory, session=session)
            except driver.DriverError:  # the GPU cannot be used right now, which says nothing about the library
                return None
            except OpBuildError as error:
                is_full = isinstance(error, CudaError) and error.code == _GPU_OUT_OF_MEMORY
                return None if is_full else Problem(Kind.UNEXPLAINED, f"{error.summary}: {error.found[0]}")
    return None


def check(handle: ctypes.CDLL, archs: tuple[gpu.CudaArch, ...], built_with: gpu.Version) -> Problem | None:
    if archs:
        return _on_a_gpu(AdamLibrary(handle, "fused_adam"), archs, built_with)
    return known_values.check(AdamLibrary(handle, "cpu_adam"))
