"""Wraps the C interface of a loaded cpu_adam or fused_adam. It needs no torch, so a build can check its result."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError
from opbuild.optim.kernels import abi, driver

# Advice by CUDA error code. CUDA's runtime and driver use the same numbers for these errors.
_CUDA_FIXES = {
    2: "free some of the GPU's memory",
    35: "update the NVIDIA driver, or build with an older toolkit (CUDA_HOME)",
    209: "add this GPU to TORCH_CUDA_ARCH_LIST, or unset it",
    222: "update the NVIDIA driver, or build a cubin for this GPU",
}


class CudaError(OpBuildError):
    """An error from CUDA's runtime or driver. `code` is CUDA's number for the error."""

    code = 0


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], c_void_p).value or 0


def declare(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """Return the library's function opbuild_<name>, with its result and argument types set."""
    function = library[f"opbuild_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


def fill_imports(library: ctypes.CDLL, kind: str, resolve: Callable[[str], int]) -> None:
    """Give the library the address, from `resolve`, of each name that it lists in opbuild_<kind>_imports."""
    imports = declare(library, f"{kind}_imports", POINTER(abi.Import))()
    for wanted in itertools.takewhile(lambda each: each.name, imports):
        c_void_p.from_address(wanted.slot).value = resolve(wanted.name.decode())


class AdamLibrary:
    """The entry points that cpu_adam and fused_adam both have. Calling an entry point releases the GIL."""

    def __init__(self, handle: ctypes.CDLL, description: str) -> None:
        self.handle, self.description = handle, description
        self.step = declare(handle, "step", c_int, POINTER(abi.Call))
        self.norm = declare(handle, "norm", c_int, POINTER(abi.Call), c_int32, c_double, c_void_p, c_void_p)
        self.sum_slots: int = declare(handle, "sum_slots", c_int64)()

    def formats(self) -> list[int]:
        """Return the formats that have a specialised kernel. Other formats share a generic kernel."""
        listed = declare(self.handle, "formats", POINTER(c_uint32))()
        return list(itertools.takewhile(lambda form: form not in (abi.ANY_FORMAT, abi.ANY_CODED_FORMAT), listed))

    def check(self, status: int, device: int) -> None:
        """Raise if the status that an entry point returned is a failure."""
        if status == abi.OUT_OF_MEMORY:
            raise MemoryError("opbuild: no memory for the step's table")
        if status:
            text = declare(self.handle, "error_text", c_char_p, c_int)(status).decode()
            fix = _CUDA_FIXES.get(status, "run with CUDA_LAUNCH_BLOCKING=1: an earlier kernel may be the cause")
            summary = f"{self.description} failed on cuda:{device}"
            error = CudaError(summary, found=f"CUDA error {status}: {text}", fix=fix)
            error.code = status
            raise error

    def open_device(
        self, device: int, gpus: gpu.Gpus, archs: tuple[gpu.CudaArch, ...], built_with: gpu.Version
    ) -> int | None:
        """Prepare fused_adam on a GPU. Return the session handle for calls on that GPU, or None if none is needed."""
        if device >= len(gpus.devices):
            raise OpBuildError(f"{self.description} cannot find cuda:{device}", found=str(gpus))
        name, capability = gpus.devices[device]
        if not (image := gpu.best_image(archs, built_with, capability, gpus.driver)):
            alone = gpu.Gpus(((name, capability),), gpus.driver)
            raise OpBuildError(
                f"{self.description} cannot step on cuda:{device}, {alone}",
                found=f"{gpu.why_not_runnable(archs, built_with, alone)}; it is from CUDA {gpu.dotted(built_with)}",
                fix="keep the parameters on the other GPUs, or set CUDA_HOME to a toolkit that builds for this one",
            )
        if not hasattr(self.handle, "opbuild_open_device"):
            return None  # nvcc built this library, so CUDA's runtime picks the image, as `best_image` does
        try:
            fill_imports(self.handle, "driver", lambda function: address_of(driver.library(), function))
        except AttributeError as error:
            summary = f"{self.description} cannot use this NVIDIA driver"
            raise OpBuildError(summary, found=str(error), fix="update or reinstall the driver") from None
        session = c_void_p()
        open_device = declare(self.handle, "open_device", c_int, c_int, c_char_p, POINTER(c_void_p))
        self.check(open_device(device, image.encode(), session), device)
        return session.value
