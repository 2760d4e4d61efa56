"""Prepares a loaded Adam library for one device, and checks it against known values before its first real step."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from ctypes import POINTER

import torch

from opbuild.base.system import host
from opbuild.jit.loading.op import LoadedOp
from opbuild.optim.kernels import abi, definitions, known_values, loading, pool, python_api
from opbuild.optim.kernels.c_interface import AdamLibrary, address_of, declare
from opbuild.optim.threads import policy

_NO_STREAM = contextlib.nullcontext(0)


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device == abi.CPU else torch.device("cuda", device)


class Kernel:
    """A loaded library, ready to step one device's tensors. The GIL is released only while an entry point runs."""

    def __init__(self, op: LoadedOp, device: int) -> None:
        self.info, self.device, self._op = op.info, device, op
        self._library = AdamLibrary(op.handle, f"{op.manifest.op} ({op.info.target})")
        self.sum_slots = self._library.sum_slots
        self._addresses = {"step": address_of(op.handle, "opbuild_step")}
        self._threads_for: Callable[[int, int], int] | None = None  # (torch's threads, elements) -> threads
        python_api.bind(op.handle)
        with_gil = ctypes.PyDLL(op.handle._name, handle=op.handle._handle)
        self.collect = declare(with_gil, "collect", None, POINTER(abi.Gathering))
        self.commit = declare(with_gil, "commit", None, POINTER(abi.Commit))
        self.apply = python_api.as_built_in(address_of(op.handle, "opbuild_apply"))
        with self.entered() as stream:
            self._session = self._open_device()
            problem = known_values.check(
                self._library, device, on_device=self._memory, session=self._session, stream=stream
            )
        if problem:
            summary = f"{self._library.description} computes wrong values on {torch_device(device)}"
            raise problem.about(self.info.path).error(summary)

    def entered(self) -> AbstractContextManager[int]:
        """Return a context that makes the device current and yields its stream, or raises if no step may start."""
        return _NO_STREAM

    def call_target(self, entry: str, stream: int = 0) -> bytes:
        """Return the abi.CallTarget for the native `apply`, as bytes. The bytes are valid while this kernel lives."""
        count_threads = id(self._threads_for) if self._threads_for else None
        address = self._addresses[entry]
        return bytes(abi.CallTarget(address, stream, self._session, count_threads, self.device, entry == "undo"))

    def check(self, status: int) -> None:
        if status:
            self._library.check(status, self.device)

    def _count_threads(self, elements: int = 0) -> int:
        return self._threads_for(torch.get_num_threads(), elements) if self._threads_for else 1

    def _complete(self, call: abi.Call, stream: int, elements: int = 0) -> None:
        call.threads = self._count_threads(elements)
        call.stream, call.session = stream, self._session

    def launch_of(self, entry: str, call: abi.Call, stream: int, elements: int) -> abi.Launch:
        """Return the abi.Launch that `commit` needs to run `call`. The caller must keep `call` alive."""
        self._complete(call, stream, elements)
        return abi.Launch(self._addresses[entry], ctypes.addressof(call))

    def sum_squares(self, call: abi.Call, bucket: int, sums: torch.Tensor) -> None:
        with self.entered() as stream:
            self._complete(call, stream)
            self.check(self._library.sum_squares(call, bucket, sums.data_ptr()))

    def _open_device(self) -> int | None:
        return None

    def _memory(self, data: bytearray) -> AbstractContextManager[int]:
        return known_values.host_memory(data)


class CpuKernel(Kernel):
    """The cpu_adam library, which runs on this process's share of the cores."""

    def __init__(self, op: LoadedOp) -> None:
        super().__init__(op, abi.CPU)
        if hasattr(op.handle, "opbuild_undo"):  # 8-bit moments cannot be rolled back
            self._addresses["undo"] = address_of(op.handle, "opbuild_undo")
        # The native code calls this function. A cache hit needs no Python frame, which would slow small steps.
        self._threads_for = functools.lru_cache(maxsize=256)(policy.current().count_for_step)
        pool.bind(op.handle)


class CudaKernel(Kernel):
    """The fused_adam library on one GPU, whether nvcc or NVRTC built it."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[int]:
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "opbuild's kernel cannot be captured in a CUDA graph, as the step count would be frozen; "
                    "make the optimizer as opbuild.AdamW(..., capturable=True)"
                )
            yield torch.cuda.current_stream(self.device).cuda_stream

    def _open_device(self) -> int | None:
        from opbuild.toolchain.cuda import gpu as gpu_probe

        manifest, gpus = self._op.manifest, gpu_probe.probe_in_this_process()
        return self._library.open_device(self.device, gpus, manifest.cuda_archs, manifest.cuda_version)

    @contextlib.contextmanager
    def _memory(self, data: bytearray) -> Iterator[int]:
        on_host = torch.frombuffer(data, dtype=torch.uint8)
        on_device = on_host.to(torch_device(self.device))
        yield on_device.data_ptr()
        on_host.copy_(on_device)


@functools.cache
@host.forks_postponed()
def kernel_of(op: LoadedOp, device: int) -> Kernel:
    """Return the kernel for one library and one device. All optimizers in this process share that kernel."""
    return CpuKernel(op) if device == abi.CPU else CudaKernel(op, device)


host.after_fork(kernel_of.cache_clear)  # a forked child may have other cores, so it must count its threads anew


def kernel_for(device: int, optim_bits: int = 32) -> Kernel:
    return kernel_of(loading.loaded(definitions.name_for(cuda=device != abi.CPU, optim_bits=optim_bits)), device)
