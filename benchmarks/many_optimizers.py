"""Times making one optimizer for each of 5,000 parameters, as a program does that steps during the backward pass.

python benchmarks/many_optimizers.py
"""

from __future__ import annotations

import common
import torch

import opbuild

COUNT = 5000


def main() -> None:
    params = [torch.nn.Parameter(torch.zeros(4)) for _ in range(COUNT)]
    kinds = {"opbuild.AdamW": opbuild.AdamW, "opbuild.CPUAdam": opbuild.CPUAdam, "torch": torch.optim.AdamW}
    contestants = {name: lambda kind=kind: [kind([param]) for param in params] for name, kind in kinds.items()}
    times = {name: common.summary(samples) for name, samples in common.interleave(contestants, 7, 1).items()}
    rows = [
        [name, common.cell(time, 1e-6 * COUNT), f"{time['median'] / times['torch']['median']:.1f}"]
        for name, time in times.items()
    ]
    print(common.machine())
    common.print_table(["Making an optimizer", "µs", "Time over torch's"], rows)


if __name__ == "__main__":
    main()
