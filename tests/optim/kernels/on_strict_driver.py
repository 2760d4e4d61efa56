"""Run by test_nvrtc.py: the real NVRTC-built library, through FusedAdam's own binding code, on the strict driver.

The driver has an sm_90, an sm_86 and an sm_120, and the library an sm_80 cubin, an sm_90 cubin and sm_90 PTX.
"""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbuild
from opbuild.optim.kernels import device_kernel, python_api
from opbuild.optim.step import PendingStep
from tests import adam
from tests.adam import after_steps, assert_same_bits
from tests.optim.kernels import on_any_launcher, pretend_gpus
from tests.optim.kernels.pretend_gpus import on_gpu

slots, driver = int(sys.argv[1]), ctypes.CDLL("libcuda.so.1")
pretend_gpus.install()


def current_context():
    context = ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def push_context_of(ordinal):
    device, context = ctypes.c_int(), ctypes.c_void_p()
    assert driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    return context.value


def new_stream(ordinal):
    stream = ctypes.c_void_p()
    push_context_of(ordinal)
    assert driver.cuStreamCreate(ctypes.byref(stream), 0) == driver.cuCtxPopCurrent_v2(None) == 0
    return stream.value


def steps_like_the_cpu(*ordinals):
    optimizers = (opbuild.FusedAdam(params) for params in (on_gpu(adam.simple(), *ordinals), adam.simple()))
    assert_same_bits(*map(after_steps, optimizers))


# A load starts nothing, so a child that is forked after it can use the GPU.
assert opbuild.load("fused_adam").info.target == "sm_80,sm_90+PTX"
assert not driver.fake_is_initialised()
if not os.fork():
    steps_like_the_cpu(0)
    os._exit(0)
assert os.wait()[1] == 0

# Each call that opens a device is checked, and a failure leaves nothing behind.
opening = [("cuDevicePrimaryCtxRetain", 0), ("cuCtxPushCurrent_v2", 0), ("cuModuleLoadData", 0)]
for function, after in [*opening, ("cuModuleGetFunction", 0), ("cuModuleGetFunction", 12)]:
    driver.fake_fail(function.encode(), after, 999)
    with pytest.raises(opbuild.OpBuildError, match="(?s)failed on cuda:0.*CUDA error 999: a stand-in's failure"):
        device_kernel.kernel_for(0)
    assert (driver.fake_retained(0), driver.fake_modules(), current_context()) == (0, 0, None), function

# The first use launches every kernel, and each device gets the image that the runs-on rule gives it.
for ordinal in range(3):
    device_kernel.kernel_for(ordinal)
    assert driver.fake_kernels_never_launched() == 0
assert [driver.fake_loaded_arch(ordinal) for ordinal in range(3)] == [90, 80, -90]

# Each device's work goes to its current stream, and another device's stream is refused.
pretend_gpus.streams.update({0: new_stream(0), 1: new_stream(1)})
steps_like_the_cpu(0, 1)
assert all(driver.fake_is_last_stream(n, ctypes.c_void_p(stream)) for n, stream in pretend_gpus.streams.items())
pretend_gpus.streams[2] = pretend_gpus.streams[0]
with pytest.raises(opbuild.OpBuildError, match="CUDA error 400"):
    steps_like_the_cpu(2)
del pretend_gpus.streams[2]


# A thread has no context at first, and may then have another device's. It keeps what it had.
def from_another_thread():
    steps_like_the_cpu(0, 1)
    assert current_context() is None
    context = push_context_of(1)
    steps_like_the_cpu(0, 2)
    assert current_context() == context


ThreadPoolExecutor(1).submit(from_another_thread).result()

on_any_launcher.same_bits_as_cpu_adam(ordinals=[0, 1, 2])
on_any_launcher.few_launches(lambda: driver.fake_launches(0), slots)
on_any_launcher.clipping(ordinals=[0, 1], largest=4096 * 8200 + 5)  # more tiles than there are blocks
on_any_launcher.counters_match_tensors_after_a_failed_launch(
    lambda count: driver.fake_fail(b"cuLaunchKernel", count, 222), slots
)

# A context that cannot be given back is reported, and the launches before that still count.
optimizer, plain = opbuild.FusedAdam(on_gpu(adam.simple(), 0)), opbuild.FusedAdam(adam.simple())
driver.fake_fail(b"cuCtxPopCurrent_v2", 0, 4)
with pytest.raises(opbuild.OpBuildError, match="CUDA error 4"):
    optimizer.step()
assert_same_bits(adam.everything(optimizer), after_steps(plain, 1))

# Ordinary tensors go through the native gatherer, and DeepSpeed's function through the native `apply`.
if python_api._describe_function():
    lists, copies = ([[adam.noise(k, size).abs() for size in (5, 4100)] for k in range(4)] for _ in range(2))
    module, numbers = opbuild.FusedAdamBuilder().load(), (0.1, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)
    module.multi_tensor_adam(1, None, copies, *numbers)
    expected = after_steps(opbuild.FusedAdam(adam.simple()))
    with pretend_gpus.every_plain_tensor_on(1):
        device_kernel.kernel_for(1)  # binding it anew checks each of its kernels, with launches of its own
        optimizer, before = opbuild.FusedAdam(adam.simple()), driver.fake_launches(1)
        optimizer.step()
        PendingStep._add = None  # the path through Python
        assert_same_bits(after_steps(optimizer, 2), expected)
        module.multi_tensor_adam(1, None, lists, *numbers)
        assert driver.fake_launches(1) == before + 4
    assert_same_bits(lists[1], copies[1])
assert not torch.cuda.is_initialized()
print("all compared")
