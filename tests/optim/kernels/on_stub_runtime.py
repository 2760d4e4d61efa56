"""Run by test_ptx.py under ASan: FusedAdam's own binding code, on nvcc's host code and its translated PTX."""

import ctypes
import sys

import pytest
import torch

import opbuild
from opbuild.base.targets import gpu
from opbuild.cache.store.layout import Entry
from opbuild.jit.loading.op import LoadedOp
from opbuild.optim.kernels import device_kernel, loading
from tests import adam
from tests.optim.kernels import on_any_launcher, pretend_gpus

op, handle, slots = sys.argv[1], ctypes.CDLL(sys.argv[2]), int(sys.argv[3])
bits = 8 if op.endswith("8bit") else 32
launches, stream, error, fails_from, device, devices_set, wide_bytes = (
    ctypes.c_int64.in_dll(handle, f"stub_{name}")
    for name in ("launches", "stream", "error", "fails_from", "device", "devices_set", "wide_bytes")
)
on_cpu = loading.loaded(op.replace("fused", "cpu"))
manifest = on_cpu.manifest._replace(cuda_archs=gpu.parse_list("9.0", ""), cuda_version=(13, 0))
stubbed = LoadedOp(Entry(on_cpu.info.path.parent, on_cpu.origin, manifest), handle)
loading.loaded = lambda name: stubbed if name == op else on_cpu
pretend_gpus.install()
pretend_gpus.streams[0] = 4321


def fail_after(count, code=222):
    error.value, fails_from.value = code, launches.value + count


fail_after(0, 209)
with pytest.raises(opbuild.OpBuildError, match="(?s)error 209.*TORCH_CUDA_ARCH_LIST"):
    device_kernel.kernel_for(0, bits)
error.value = 0
device_kernel.kernel_for(0, bits)
assert stream.value == 4321
with pytest.raises(opbuild.OpBuildError, match=r"cannot step on cuda:1, Fake 61 \(sm_61\)"):
    opbuild.FusedAdam(pretend_gpus.on_gpu(adam.simple(), 0, 1), optim_bits=bits)

# The device is set only if another is current, since that would also replace a green context.
assert devices_set.value == 0
device.value = 1
adam.after_steps(opbuild.FusedAdam(pretend_gpus.on_gpu(adam.simple(), 0), optim_bits=bits))
assert (device.value, devices_set.value) == (0, 1)

if bits == 8:
    on_any_launcher.same_bits_with_8_bit_moments(ordinals=[0])
else:
    on_any_launcher.same_bits_as_cpu_adam(ordinals=[0])
    on_any_launcher.few_launches(lambda: launches.value, slots)
    on_any_launcher.clipping(ordinals=[0], largest=4096 * 30 + 5)
    on_any_launcher.counters_match_tensors_after_a_failed_launch(fail_after, slots)

# Views that start anywhere still move nearly all their bytes in wide accesses.
for dtype in adam.DTYPES:
    for offset in range(8):
        weight, grad = (torch.ones(20_000 + start, dtype=dtype)[start:] for start in (offset, 7 - offset))
        optimizer = opbuild.FusedAdam(pretend_gpus.on_gpu([adam.parameter(weight, grad)], 0), optim_bits=bits)
        before = wide_bytes.value
        optimizer.step()
        moved = 3 * weight.nbytes + (4 * len(weight) if bits == 8 else 4 * weight.nbytes)
        assert wide_bytes.value - before > 0.97 * moved, (dtype, offset)
print("all compared")
