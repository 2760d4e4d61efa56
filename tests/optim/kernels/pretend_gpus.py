"""Makes torch pretend that some CPU tensors are on GPUs, for a process whose kernels run on the host.

Only torch's answers are faked. opbuild's own binding code runs as it does on a GPU.
"""

import contextlib
import ctypes

import torch

from opbuild.optim import norm, sharding
from opbuild.optim.kernels import device_kernel, python_api, table

streams = {}  # the current one of each device


class OnGpu(torch.nn.Parameter):
    def get_device(self):
        return self.ordinal


def on_gpu(params, *ordinals):
    """The same memory and gradients, dealt out in turn to these devices."""
    moved = []
    for number, param in enumerate(params):
        moved.append(OnGpu(param.detach()))
        moved[-1].ordinal = ordinals[number % len(ordinals)]
        moved[-1].grad = torch.zeros_like(param)
        moved[-1].grad.data = param.grad
    return moved


def install():
    torch.cuda.device = lambda ordinal: contextlib.nullcontext()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda ordinal: streams.get(ordinal, 0)
    for module in (device_kernel, table, norm, sharding):
        module.torch_device = lambda ordinal: torch.device("cpu")


@contextlib.contextmanager
def every_plain_tensor_on(ordinal):
    """For kernels made inside this, the native gatherer too sees a GPU, as it does through DLPack."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    real_function = python_api._describe_function
    real = signature(real_function())

    @signature
    def describe(tensor, out):
        status = real(tensor, out)
        (ctypes.c_int32 * 2).from_address(out + 8)[:] = 2, ordinal  # kDLCUDA
        return status

    python_api._describe_function = lambda: ctypes.cast(describe, ctypes.c_void_p).value
    torch.Tensor.get_device, torch.Tensor.is_cuda = lambda _: ordinal, True
    device_kernel.kernel_of.cache_clear()
    try:
        yield
    finally:
        del torch.Tensor.get_device, torch.Tensor.is_cuda
        python_api._describe_function = real_function
        device_kernel.kernel_of.cache_clear()
        device_kernel.kernel_for(ordinal)  # binds the real function again
