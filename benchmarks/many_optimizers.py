"""Times making and stepping one optimizer for each of 5,000 tiny parameters: the host's own work, on CPU tensors.

A program that steps during the backward pass has such optimizers.

python benchmarks/many_optimizers.py
"""

from __future__ import annotations

import functools

import common
import torch

import opbuild

COUNT = 5000


def main() -> None:
    params = [torch.nn.Parameter(torch.zeros(4)) for _ in range(COUNT)]
    for param in params:
        param.grad = torch.ones(4)
    fused = functools.partial(torch.optim.AdamW, fused=True)
    kinds = {"opbuild.AdamW": opbuild.AdamW, "opbuild.CPUAdam": opbuild.CPUAdam, "torch fused": fused}
    making = {name: lambda kind=kind: [kind([param]) for param in params] for name, kind in kinds.items()}
    made = {name: make() for name, make in making.items()}
    stepping = {name: lambda some=some: [each.step() for each in some] for name, some in made.items()}
    samples = [common.interleave(contestants, 7, 1) for contestants in (making, stepping)]
    rows = [[name, *(common.cell(common.summary(each[name]), 1e-6 * COUNT) for each in samples)] for name in kinds]
    print(common.machine())
    common.print_table(["One optimizer, in µs", "Making", "A step"], rows)


if __name__ == "__main__":
    main()
