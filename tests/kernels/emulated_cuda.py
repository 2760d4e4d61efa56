"""Run by test_cuda_emulated.py under ASan: FusedAdam's own binding code, on the CUDA source compiled for the host."""

import contextlib
import ctypes
import random
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import opbuild
from opbuild.builders.adam_modules import FusedAdamModule
from opbuild.kernels import abi, devices
from opbuild.kernels.library import CudaKernel
from opbuild.loader import Op, OpInfo
from tests import adam
from tests.adam import after_steps, assert_same_bits

library, slots = ctypes.CDLL(sys.argv[1]), int(sys.argv[2])
launches, stream, error = (
    ctypes.c_int64.in_dll(library, f"emulator_{name}") for name in ("launches", "stream", "error")
)


class HostAsGpu(CudaKernel):
    def entered(self, device):
        return contextlib.nullcontext(4321)


kernel = HostAsGpu(Op(OpInfo("emulated", "built", Path(sys.argv[1])), library))


def on_the_emulator():
    return mock.patch.object(devices, "kernel_for", lambda _: kernel)


def compare(make, steps=2, **options):
    with on_the_emulator():
        emulated = opbuild.FusedAdam(make(), **options)
    before = launches.value
    assert_same_bits(after_steps(emulated, steps), after_steps(opbuild.FusedAdam(make(), **options), steps))
    return (launches.value - before) / steps


error.value = 209
with pytest.raises(opbuild.OpBuildError, match="(?s)error 209.*TORCH_CUDA_ARCH_LIST"):
    devices.check_once(kernel, abi.CPU)
error.value = 0
devices.check_once(kernel, abi.CPU)
assert stream.value == 4321

for seed in range(40):
    options = adam.problem(seed, extras=True).options
    compare(lambda seed=seed: adam.problem(seed, extras=True).params, adam_w_mode=bool(seed % 2), **options)

# Tile edges; then empty tensors around the edge of a batch; then thousands of tensors in few launches.
for dtype in adam.DTYPES:
    assert compare(lambda dtype=dtype: adam.simple(sizes=(4095, 4096, 4097, 8200), dtype=dtype)) == 1
assert compare(lambda: adam.simple(sizes=(0, *[3] * (slots - 1), 0, 0, 9, 0))) == 1
assert compare(lambda: adam.simple(sizes=(*[3] * slots, 0, 9))) == 2
assert compare(lambda: adam.simple(sizes=(0, 0))) == 0
sizes = random.Random(0).choices(range(1, 40), k=2000)
assert compare(lambda: adam.simple(sizes=sizes), steps=1) == -(-2000 // slots)
assert compare(lambda: [p for i in range(20) for p in adam.simple(i, (9,), adam.DTYPES[i % 2])]) == 2
assert compare(lambda: [{"params": adam.simple(1), "lr": 0.1}, {"params": adam.simple(2), "betas": (0.5, 0.6)}]) == 2

with on_the_emulator():
    # The norm, over more tiles than there are blocks, and the clip that the kernel reads from memory.
    params = [*adam.simple(sizes=(4096 * 1030 + 5,), dtype=adam.BF16), *adam.problem(3).params]
    optimizer = opbuild.FusedAdam(params, max_grad_norm=1.0, fp32_optimizer_states=True)
    optimizer.step()
    norm = torch.cat([p.grad.double().flatten() for p in params]).norm()
    torch.testing.assert_close(optimizer.grad_norm, norm.float())
    torch.testing.assert_close(
        optimizer.state[params[0]]["exp_avg"], (params[0].grad.double() / norm / 10).float(), rtol=1e-5, atol=0
    )

    optimizer = opbuild.FusedAdam(adam.simple())
    before = after_steps(optimizer)
    error.value = 222
    with pytest.raises(opbuild.OpBuildError, match="update the NVIDIA driver"):
        optimizer.step()
    error.value = 0
    assert_same_bits(adam.everything(optimizer), before)

    lists = [[adam.noise(k, size).abs() for size in (5, 4100)] for k in range(4)]
    copies = [[tensor.clone() for tensor in tensors] for tensors in lists]
    FusedAdamModule(cuda=False).multi_tensor_adam(1, None, lists, 0.1, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)
FusedAdamModule(cuda=False).multi_tensor_adam(1, None, copies, 0.1, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)
assert_same_bits(lists[1], copies[1])
print("all compared")
