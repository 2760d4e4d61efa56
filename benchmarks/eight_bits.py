"""Measures optim_bits=8 on the CPU beside its peers: the step's time, the peak memory, and hard gradients.

python benchmarks/eight_bits.py [--only time|memory|gradients] [--rounds N]
"""

from __future__ import annotations

import argparse
import functools
import sys

import common
import peers
import step_resources
import step_work
import torch
from peers import BITSANDBYTES, OURS, TORCHAO, WIDE
from step_work import BF16, F32, LARGE

import opbuild
from tests import hard_gradients

TIMED = {
    "64M bf16": (LARGE, BF16, (OURS, WIDE, BITSANDBYTES, TORCHAO)),
    "64M fp32": (LARGE, F32, (OURS, WIDE)),
    "448 of 8x768, bf16": (step_work.LORA, BF16, (OURS, WIDE)),
}


def _parameters(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype).normal_()) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param).normal_()
    return params


def _time_in_this_process(rounds: str) -> None:
    for work, (shapes, dtype, names) in TIMED.items():
        params = _parameters(shapes, dtype)
        steps = {name: peers.adamw(name, params, lr=1e-4).step for name in names}
        samples = common.interleave(steps, int(rounds), 1)
        times = {name: common.summary(values) for name, values in samples.items()}
        common.report([f"{work}, {opbuild.load('cpu_adam_8bit').info.target}", times])


def time(rounds: int) -> None:
    columns, rows = (OURS, WIDE, BITSANDBYTES, TORCHAO), []
    for variables in ({}, common.ON_AVX2):
        for work, times in common.results_of([__file__, "time", rounds], **variables):
            ours = times[OURS]["median"]
            of_peers = [times[name]["median"] for name in (BITSANDBYTES, TORCHAO) if name in times]
            ratios = (f"{min(of_peers) / ours:.1f}x" if of_peers else "-", f"{ours / times[WIDE]['median']:.2f}")
            rows.append([work, *(common.cell(times.get(name)) for name in columns), *ratios])
    common.print_table(["Step, in ms", *columns, "Against faster peer", "Time over fp32 moments'"], rows)


def _memory_in_this_process(name: str, dtype: str) -> None:
    peers.adamw(name, _parameters([(1 << 16,)], getattr(torch, dtype))).step()  # so that imports are not counted
    before = step_resources.kilobytes("/proc/self/status", "VmRSS")
    optimizer = peers.adamw(name, _parameters(LARGE, getattr(torch, dtype)))
    for _ in range(2):
        optimizer.step()
    common.report((step_resources.kilobytes("/proc/self/status", "VmHWM") - before) * 1024 / LARGE[0][0])


def memory() -> None:
    runs = [(WIDE, "float32"), *((name, "bfloat16") for name in (WIDE, OURS, BITSANDBYTES, TORCHAO))]
    rows = [
        [f"{dtype} weights, {name}", f"{common.results_of([__file__, 'memory', name, dtype])[0]:.2f}"]
        for name, dtype in runs
    ]
    common.print_table(["Peak of weights, gradients and state", "Bytes a parameter"], rows)


def gradients() -> None:
    rows = []
    for title, pattern in hard_gradients.PATTERNS.items():
        wide, *others = (
            hard_gradients.travel(functools.partial(peers.adamw, name), pattern) for name in (WIDE, OURS, BITSANDBYTES)
        )
        rows.append([title, *("{:.2f}, {:.2f}; {:.2f}".format(*(other / wide).tolist()) for other in others)])
    common.print_table(["Distance of even and odd weights; largest step", OURS, BITSANDBYTES], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("time", "memory", "gradients"))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(common.machine())
    parts = {"time": functools.partial(time, arguments.rounds), "memory": memory, "gradients": gradients}
    for name in [arguments.only] if arguments.only else parts:
        parts[name]()


if __name__ == "__main__":
    child = {"time": _time_in_this_process, "memory": _memory_in_this_process}.get("".join(sys.argv[1:2]))
    child(*sys.argv[2:]) if child else main()
