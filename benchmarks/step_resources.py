"""The part of step.py that needs fresh processes: cores under a launcher, scaling, and peak memory."""

from __future__ import annotations

import os
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import common
import torch

import opbuild


def kilobytes(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(file).read_text())[0])


def _child(count: int, size: int) -> None:
    warm = torch.nn.Parameter(torch.ones(1 << 16))  # so that imports and thread stacks are not counted
    warm.grad = torch.ones_like(warm)
    opbuild.CPUAdam([warm]).step()
    params = [torch.nn.Parameter(torch.ones(size)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(size)
    optimizer = opbuild.CPUAdam(params)
    before = kilobytes("/proc/self/status", "VmRSS")
    for param in params:
        optimizer.state[param] = {"step": 0, "exp_avg": torch.zeros(size), "exp_avg_sq": torch.zeros(size)}
    state = kilobytes("/proc/self/status", "VmRSS") - before
    optimizer.step()
    if ranked := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    times = common.interleave({"step": optimizer.step}, 15, 1)["step"]
    busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
    grown = kilobytes("/proc/self/status", "VmHWM") - before
    threads = optimizer._kernels[-1]._count_threads()
    common.report({"seconds": statistics.median(times), "busy": busy, "threads": threads, "peak": grown / state})
    if ranked:
        torch.distributed.destroy_process_group()


def measure() -> dict[str, Any]:
    large, cores = 64 << 20, len(os.sched_getaffinity(0))
    launchers = {}
    for ranks in (1, 2):
        found = common.results_of(
            [*common.torchrun(ranks), __file__, 1, large], OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo"
        )
        launchers[f"{ranks} under torchrun, OMP_NUM_THREADS=1"] = {
            "threads": [rank["threads"] for rank in found],
            "busy": sum(rank["busy"] for rank in found),
        }
    rows = [(name, found["threads"], f"{found['busy']:.2f} of {cores}") for name, found in launchers.items()]
    common.print_table(["Ranks", "Threads of each", "CPUs busy"], rows)

    times = max(2, min(10, kilobytes("/proc/meminfo", "MemAvailable") * 700 // (16 * large)))
    scaling = []
    for count, size in ((1, large), (1, times * large), (2000, 257), (20000, 257), (200000, 257)):
        [found] = common.results_of([__file__, count, size])
        scaling.append(
            {"tensors": count, "elements": size, "seconds": found["seconds"], "peak_over_state": found["peak"]}
        )
    rows = [
        (
            f"{r['tensors']:,} of {r['elements']:,}",
            f"{r['seconds'] * 1e3:.3g}",
            f"{r['seconds'] * 1e9 / r['tensors'] / r['elements']:.2f}",
            f"{r['peak_over_state'] - 1:+.2%}",
        )
        for r in scaling
    ]
    common.print_table(["Tensors", "ms", "ns an element", "Peak memory beyond the state"], rows)
    return {"launchers": launchers, "scaling": scaling}


if __name__ == "__main__":
    _child(*map(int, sys.argv[1:]))
