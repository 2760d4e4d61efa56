"""Times single calls of the functions that DeepSpeed makes, ours against its own, from one element up.

python benchmarks/calls.py
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import common
import torch

import opbuild

SIZES = (1, 257, 4096, 8192, 16384, 65536, 1 << 20, 16 << 20)
RATES = (1e-4, 0.9, 0.999, 1e-8)


def _calls(package: Any, tensors: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    cpu, fused = package.CPUAdamBuilder().load(), package.FusedAdamBuilder().load()
    cpu.create_adam(7, *RATES, 0.01, True, False)
    p, g, m, v, copy = tensors
    usual = (7, 1000, *RATES, 0.01, True, p, g, m, v)

    def step_and_back() -> None:
        cpu.adam_update(*usual)
        cpu.adam_rollback(*usual)

    lists = (65536, torch.zeros(1, dtype=torch.int32), [[g], [p], [m], [v]], *RATES, 1000, 1, 1, 0.01)
    return {
        "adam_update": functools.partial(cpu.adam_update, *usual),
        "adam_update_scaled_copy": functools.partial(cpu.adam_update_scaled_copy, *usual, 0.5, copy),
        "update and adam_rollback": step_and_back,
        "multi_tensor_adam": functools.partial(fused.multi_tensor_adam, *lists),
    }


def measure() -> dict[str, list[str]]:
    os.environ |= {"PATH": common.environment()["PATH"], "DS_ACCELERATOR": "cpu"}
    from deepspeed.ops import op_builder

    ratios: dict[str, list[str]] = {}
    for size in SIZES:
        tensors = [
            torch.randn(size),
            torch.randn(size),
            torch.zeros(size),
            torch.ones(size),
            torch.zeros(size).bfloat16(),
        ]
        ours, theirs = _calls(opbuild, tensors), _calls(op_builder, tensors)
        for name in ours:
            burst = max(2, min(1000, (8 << 20) // size))
            samples = common.interleave({"ours": ours[name], "theirs": theirs[name]}, 21, burst)
            own, stock = (common.summary(values)["median"] for values in samples.values())
            ratios.setdefault(name, []).append(f"{stock / own:.2f}x ({own * 1e6:,.1f})")
    common.print_table(
        ["Against stock (our µs), by elements", *(f"{n:,}" for n in SIZES)], [[k, *v] for k, v in ratios.items()]
    )
    return ratios


if __name__ == "__main__":
    print(common.machine())
    measure()
