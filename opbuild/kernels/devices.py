"""Gives each device its kernel, checked once against known values before it meets a real weight."""

from __future__ import annotations

import math
import struct

import torch

from opbuild.errors import OpBuildError
from opbuild.kernels import abi
from opbuild.kernels.library import CpuKernel, CudaKernel, Kernel
from opbuild.kernels.table import Table, torch_device
from opbuild.loader import load

_checked: set[tuple[object, int]] = set()


def cpu_kernel() -> CpuKernel:
    kernel = CpuKernel(load("cpu_adam"))
    check_once(kernel, abi.CPU)
    return kernel


def kernel_for(device: int) -> Kernel:
    if device == abi.CPU:
        return cpu_kernel()
    kernel = CudaKernel(load("fused_adam"))
    check_once(kernel, device)
    return kernel


def _f32(x: float) -> float:
    return float(struct.unpack("f", struct.pack("f", x))[0])


def _expected(p: float, g: float, m: float, v: float, group: abi.Group) -> tuple[float, float, float]:
    """A first AdamW step. Rounding each float64 operation to fp32 gives exactly the fp32 operation's result."""
    m = _f32(_f32(m * _f32(group.beta1)) + _f32(g * _f32(1 - group.beta1)))
    v = _f32(_f32(v * _f32(group.beta2)) + _f32(_f32(g * _f32(1 - group.beta2)) * g))
    root = math.sqrt(1 - group.beta2)
    direction = _f32(m / _f32(_f32(math.sqrt(v)) + _f32(group.eps * root)))
    movement = _f32(direction * _f32(group.lr * root / (1 - group.beta1)))
    return _f32(p - _f32(movement + _f32(p * _f32(group.lr * group.weight_decay)))), m, v


def _words(values: list[float]) -> list[int]:
    return list(struct.unpack(f"{len(values)}i", struct.pack(f"{len(values)}f", *values)))


def check_once(kernel: Kernel, device: int) -> None:
    """Catches a wrong binary, an old driver, and inexact arithmetic that a compiler wrapper slipped in."""
    if (kernel.info.path, device) in _checked:
        return
    group = abi.make_group(0.1, (0.9, 0.99), 1e-8, 0.01, True, True)
    # Whole vectors and a tail. One more element holds a subnormal weight, which must survive.
    cases = [(_f32(i / 97 - 0.3), _f32(1.3 - i / 31), _f32(i / 53 - 0.7), _f32(i / 11 + 0.1)) for i in range(66)]
    subnormal = [[291], [0], [0], [0]]
    before = [_words(list(column)) + last for column, last in zip(zip(*cases, strict=True), subnormal, strict=True)]
    after = zip(*(_expected(*case, group) for case in cases), strict=True)
    p, g, m, v = (torch.tensor(words, dtype=torch.int32, device=torch_device(device)) for words in before)
    table = Table(1, [group])
    table.put(0, "the check", *(t.view(torch.float32) for t in (p, g, m, v)), step=1)
    table.run({device: kernel}, "step", 1.0)
    for name, tensor, values, last in zip(
        ("weights", "exp_avg", "exp_avg_sq"), (p, m, v), after, subnormal, strict=False
    ):
        if wrong := sum(a != b for a, b in zip(tensor.tolist(), _words(list(values)) + last, strict=True)):
            raise OpBuildError(
                f"{kernel.info.path.stem} ({kernel.info.target}) computes wrong values on {torch_device(device)}",
                needed="the known result of one small step",
                found=f"{wrong} of {len(tensor)} {name} differ, from {kernel.info.path}",
                fix="remove that entry (`opbuild cache clear`), and build without a wrapper that adds maths flags",
            )
    _checked.add((kernel.info.path, device))
