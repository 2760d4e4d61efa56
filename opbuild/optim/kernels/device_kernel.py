"""Prepares a loaded Adam library for one device, and checks it against known values before its first real step.

A step takes one launch for each parameter group and number format, for up to 256 tensors (55 with CUDA 12). Clipping
adds as many launches, and one more. Counts on the GPU cost one more too. fp32, bf16 and fp16 have kernels of their own.
Any other mix, such as an fp32 gradient for a bf16 weight, shares a more general kernel.

A load probes the GPUs in a child process, unless CUDA is running already. A build checks the kernels against known
values before it publishes, if a GPU that fits is visible and free.

Without a GPU, the tests run the PTX behind a strict stand-in for the driver or a stub of CUDA's runtime, and check each
access for its bounds and alignment. The stand-in replays captures with frozen arguments, counts launches and waits, and
refuses host memory that is not registered. Its simulated tensors need the newest torch. The PTX must have no fused,
approximate or flushing instruction. The sm_80 and sm_90 code must not spill, and each common format must have 48 KB of
loads in flight on a multiprocessor. With nvcc, fused_adam_8bit only has its PTX run, and only for the newest nvcc.
"""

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
NEEDS_CAPTURABLE = "the step count would be frozen; make the optimizer with capturable=True"


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device == abi.CPU else torch.device("cuda", device)


class GradientNorm:
    """An abi.Norm in a tensor on the kernel's device. Each of its fields is read as a tensor too, so nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self.words = torch.empty(ctypes.sizeof(abi.Norm) // 4, dtype=torch.float32, device=device)

    @property
    def squares(self) -> torch.Tensor:
        return self.words.view(torch.float64)[0]

    @property
    def norm(self) -> torch.Tensor:
        return self.words[abi.Norm.norm.offset // 4]

    @property
    def factor(self) -> torch.Tensor:
        return self.words[abi.Norm.factor.offset // 4]


class Kernel:
    """A loaded library, ready to step one device's tensors. The GIL is released only while an entry point runs."""

    def __init__(self, op: LoadedOp, device: int) -> None:
        self.info, self.device, self._op = op.info, device, op
        self._library = AdamLibrary(op.handle, f"{op.manifest.op} ({op.info.target})")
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

    def entered(self, why_not_capturable: str = NEEDS_CAPTURABLE) -> AbstractContextManager[int]:
        """Return a context that makes the device current and yields its stream.

        It raises during the capture of a CUDA graph, unless the reason is empty.
        """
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

    def norm(self, call: abi.Call, bucket: int, limit: float) -> GradientNorm:
        """Return the norm of the gradients in one bucket, and the factor that clips them to `limit`."""
        device = torch_device(self.device)
        found, scratch = GradientNorm(device), torch.empty(self._library.sum_slots, dtype=torch.float64, device=device)
        with self.entered(why_not_capturable="") as stream:
            self._complete(call, stream)
            self.check(self._library.norm(call, bucket, limit, scratch.data_ptr(), found.words.data_ptr()))
        return found

    def wait(self) -> None:
        """Wait for the work on the device's current stream, unless that is only being captured."""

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

    def entered(self, why_not_capturable: str = NEEDS_CAPTURABLE) -> AbstractContextManager[int]:
        if torch.cuda.current_device() == self.device:  # torch's context manager would show in a short step
            return contextlib.nullcontext(self._stream(why_not_capturable))
        return self._made_current(why_not_capturable)

    @contextlib.contextmanager
    def _made_current(self, why_not_capturable: str) -> Iterator[int]:
        with torch.cuda.device(self.device):
            yield self._stream(why_not_capturable)

    def _stream(self, why_not_capturable: str) -> int:
        if why_not_capturable and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"this step of opbuild's cannot be captured in a CUDA graph: {why_not_capturable}")
        return torch._C._cuda_getCurrentRawStream(self.device)

    def wait(self) -> None:
        with self.entered(why_not_capturable=""):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(self.device).synchronize()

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
