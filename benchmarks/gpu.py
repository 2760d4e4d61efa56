"""Times the optimizers on a GPU.

python benchmarks/gpu.py [formats] [models] [offload]

formats  FusedAdam.step() in each number format, as each compiler builds it, against torch and a plain copy
models   real models' shapes: plain, clipped, from a graph and with 8 bits, against torch, bitsandbytes and torchao
offload  whole iterations against ZeRO-Offload, Reflow and torchao; it needs transformers, and 40 GB of host memory
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import common
import gpu_models
import gpu_offload
import torch

import opbuild
from opbuild.toolchain.cuda import toolkit

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
LARGE = (128 << 20,)
WIDE, MASTER, NEAREST = {"fp32_optimizer_states": True}, {"master_weights": True}, {"stochastic_rounding": False}


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    dtype: torch.dtype
    moved: float = 0  # bytes that a step reads and writes for each element; 0 if memory is not the limit
    options: dict[str, Any] = field(default_factory=dict)
    sizes: tuple[int, ...] = LARGE
    weight_offset: int = 0  # elements into a flat buffer
    grad_offset: int = 0
    grad_size: float = 1.0  # 0 leaves the moments zero, which takes the slow paths of square root and division


CASES = (
    Case("fp32", F32, 28),
    Case("bf16", BF16, 14),
    Case("bf16, to nearest", BF16, 14, NEAREST),
    Case("bf16, fp32 moments", BF16, 22, WIDE),
    Case("bf16, master weights", BF16, 30, MASTER),
    Case("fp16, fp32 moments", F16, 22, WIDE),
    Case("fp16, fp32 moments, to nearest", F16, 22, WIDE | NEAREST),
    Case("fp16, fp16 moments", F16, 14, {"fp32_optimizer_states": False}),
    Case("fp16, master weights", F16, 30, MASTER),
    Case("bf16, 8-bit moments", BF16, 10.25, {"optim_bits": 8}),
    Case("fp32, 8-bit moments", F32, 16.25, {"optim_bits": 8}),
    Case("fp32, zero moments", F32, 28, grad_size=0),
    Case("bf16, zero moments", BF16, 14, grad_size=0),
    Case("fp32, clip and step", F32, 32, {"max_grad_norm": 1.0}),
    Case("fp32, gradient off a boundary", F32, 28, grad_offset=1),
    Case("bf16, weight and gradient off a boundary", BF16, 14, weight_offset=3, grad_offset=3),
    Case("4,000 fp32 tensors of 257", F32, sizes=(257,) * 4000),
)


def parameters(case: Case) -> list[torch.Tensor]:
    def view(size: int, offset: int) -> torch.Tensor:
        return torch.randn(offset + size, dtype=case.dtype, device="cuda")[offset:]

    params = [torch.nn.Parameter(view(size, case.weight_offset)) for size in case.sizes]
    for param in params:
        param.grad = view(param.numel(), case.grad_offset).mul_(case.grad_size)
    return params


def contestants(case: Case, compilers: list[str]) -> dict[str, Callable[[], object]]:
    params, found = parameters(case), {}
    for compiler in compilers:
        os.environ["OPBUILD_CUDA_COMPILER"] = compiler
        found[compiler] = opbuild.FusedAdam(params, weight_decay=0.01, **case.options).step
    theirs = torch.optim.AdamW(params, weight_decay=0.01, fused=True)
    if "max_grad_norm" in case.options:
        found["torch fused"] = lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), theirs.step())
    elif not case.options:  # torch has none of the others
        found["torch fused"] = theirs.step
    if case.moved:
        source = torch.zeros(int(sum(case.sizes) * case.moved / 2), dtype=torch.uint8, device="cuda")
        found["copy"] = functools.partial(torch.empty_like(source).copy_, source)
    return found


def formats() -> None:
    compilers = ["nvcc", "nvrtc"] if toolkit.candidates() else ["nvrtc"]
    columns, rows = [*compilers, "torch fused", "copy"], []
    for case in CASES:
        samples = common.interleave(contestants(case, compilers), 21, 10, torch.cuda.synchronize)
        times = {who: common.summary(values) for who, values in samples.items()}
        ours = max(times[compiler]["median"] for compiler in compilers)
        against_torch = f"{times['torch fused']['median'] / ours:.2f}x" if "torch fused" in times else "-"
        of_copy = f"{times['copy']['median'] / ours:.0%}" if "copy" in times else "-"
        rows.append([case.name, *(common.cell(times.get(who)) for who in columns), against_torch, of_copy])
    del os.environ["OPBUILD_CUDA_COMPILER"]
    print(f"{LARGE[0] >> 20}M elements unless a row says otherwise. The ratios are those of our slower build.")
    common.print_table(["Work, in ms", *columns, "Against torch", "Of copy bandwidth"], rows)


def main() -> None:
    tables = {"formats": formats, "models": gpu_models.main, "offload": gpu_offload.main}
    if not set(wanted := sys.argv[1:] or tables) <= set(tables):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of torch")
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", opbuild.load("fused_adam").info.target)
    for name in wanted:
        tables[name]()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
