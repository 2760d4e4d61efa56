"""Times FusedAdam.step() on a GPU, against torch's fused AdamW and a device-to-device copy.

python benchmarks/gpu.py
"""

from __future__ import annotations

import functools
import sys

import common
import torch

import opbuild

# (name, shapes, dtype, target against torch, whether memory is the limit)
CASES = (
    ("256M fp32", [256 << 20], torch.float32, 1, True),
    ("256M bf16", [256 << 20], torch.bfloat16, 1, True),
    ("256M fp16", [256 << 20], torch.float16, 1, True),
    ("4,000 of 257", [257] * 4000, torch.float32, 2, False),
)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of torch")
    rows = []
    for name, sizes, dtype, target, large in CASES:
        params = [torch.nn.Parameter(torch.randn(size, dtype=dtype, device="cuda")) for size in sizes]
        for param in params:
            param.grad = torch.randn_like(param)
        contestants = {
            "opbuild": opbuild.FusedAdam(params, weight_decay=0.01).step,
            "torch": torch.optim.AdamW(params, weight_decay=0.01, fused=True).step,
        }
        if large:  # a step moves seven arrays, and so does a copy of three and a half
            source = torch.zeros(sum(sizes) * 7 // 2, dtype=dtype, device="cuda")
            contestants["copy"] = functools.partial(torch.empty_like(source).copy_, source)
        samples = common.interleave(contestants, 21, 10, torch.cuda.synchronize)
        times = {who: common.summary(values) for who, values in samples.items()}
        ratios = {who: time["median"] / times["opbuild"]["median"] for who, time in times.items()}
        bandwidth = f"{ratios['copy']:.0%} " + ("met" if ratios["copy"] >= 0.9 else "MISSED") if large else "-"
        cells = [common.cell(times.get(who)) for who in ("opbuild", "torch", "copy")]
        rows.append([name, *cells, f"{ratios['torch']:.2f}x", common.verdict(ratios["torch"], target), bandwidth])
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", opbuild.load("fused_adam").info.target)
    header = ["Work, in ms", "opbuild", "torch fused", "copy", "Against torch", "Target", "Of copy bandwidth (90%)"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
