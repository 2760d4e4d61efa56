"""Times the whole optimizer.step() on the CPU, against DeepSpeed's CPUAdam, torch's fused AdamW and the memory limit.

python benchmarks/step.py [--only TEXT] [--json FILE] [--chart FILE]
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import step_resources
import torch

import opbuild

LARGE = [(64 << 20,)]
_BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
GPT2 = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
PEERS = ("DeepSpeed", "torch fused")
LIMITS = {
    f"moving bytes, {'dynamic' if dynamic else 'static'} split, {ahead} lines of prefetch": (ahead, dynamic)
    for ahead in (0, 16)
    for dynamic in (0, 1)
}
HYPER: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    shapes: list[Any]
    weights: torch.dtype = F32
    moments: torch.dtype = F32
    burst: int = 2
    limit: bool = False
    clip: bool = False
    stochastic: bool = False  # ours then runs in bf16, and all else in fp32


CASES = (
    Case("64M fp32", LARGE, limit=True),
    Case("64M bf16, fp32 moments", LARGE, BF16, limit=True),
    Case("64M bf16, bf16 moments", LARGE, BF16, BF16, limit=True),
    Case("64M fp16, fp32 moments", LARGE, F16, limit=True),
    Case("64M fp16, fp16 moments", LARGE, F16, F16, limit=True),
    Case("GPT-2's 148 tensors", GPT2, limit=True),
    Case("1M fp32, in cache", [(1 << 20,)], burst=40, limit=True),
    Case("448 of 8x768 (LoRA)", [(8, 768)] * 448, burst=10, limit=True),
    Case("2,000 of 257", [(257,)] * 2000, burst=10),
    Case("64M fp32, clip and step", LARGE, clip=True),
    Case("64M stochastic bf16, against fp32", LARGE, stochastic=True),
)


@functools.cache
def _move_bytes() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("move_bytes.cpp"), f"{folder}/move.so"
        subprocess.run(
            ["g++", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
        )
        return ctypes.CDLL(library).move_bytes


def tensors(shapes: list[Any], weights: torch.dtype, moments: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
    rows = []
    for shape in shapes:
        param = torch.nn.Parameter(torch.randn(shape, dtype=weights))
        param.grad = torch.randn(shape, dtype=weights)
        rows.append((param, param.grad, torch.zeros(shape, dtype=moments), torch.ones(shape, dtype=moments)))
    return rows


def stepper(make: Callable[..., Any], rows: list[Any], **options: Any) -> Callable[[], object]:
    """All contestants work on the same memory, so none gains from where its pages happen to lie."""
    optimizer = make([row[0] for row in rows], **HYPER, **options)
    for param, _, exp_avg, exp_avg_sq in rows:
        step = torch.tensor(0.0) if options.get("fused") else 0
        optimizer.state[param] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    return optimizer.step


def _on_avx2(*arguments: Any, **options: Any) -> Any:
    os.environ["OPBUILD_CPU_TARGET"] = "x86-64-v3"
    try:
        return opbuild.CPUAdam(*arguments, **options)
    finally:
        del os.environ["OPBUILD_CPU_TARGET"]


def _clipped(step: Callable[[], object], params: list[torch.Tensor]) -> None:
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    step()


def contestants(case: Case) -> dict[str, Callable[[], object]]:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    rows = tensors(case.shapes, case.weights, case.moments)
    wide = {"fp32_optimizer_states": case.moments == F32}
    found = {"DeepSpeed": stepper(DeepSpeedCPUAdam, rows, **wide)}
    if case.weights == case.moments:  # torch has no fp32 moments for 16-bit parameters
        found["torch fused"] = stepper(torch.optim.AdamW, rows, fused=True)
    own: dict[str, Any] = dict(wide)
    if case.clip:
        found = {name: functools.partial(_clipped, step, [row[0] for row in rows]) for name, step in found.items()}
        own["max_grad_norm"] = 1.0
    if case.stochastic:
        found["opbuild fp32"] = stepper(opbuild.CPUAdam, rows)
        rows, own = tensors(case.shapes, BF16, BF16), {"fp32_optimizer_states": False, "stochastic_rounding": True}
    found["opbuild"] = stepper(opbuild.CPUAdam, rows, **own)
    if opbuild.load("cpu_adam").info.target == "x86-64-v4":
        found["opbuild AVX2"] = stepper(_on_avx2, rows, **own)
    if case.limit:
        arrays = (ctypes.c_void_p * (4 * len(rows)))(*(tensor.data_ptr() for row in rows for tensor in row))
        counts = (ctypes.c_int64 * len(rows))(*(row[0].numel() for row in rows))
        sizes = (case.weights.itemsize, case.moments.itemsize)
        for name, way in LIMITS.items():
            found[name] = functools.partial(_move_bytes(), arrays, counts, len(rows), *sizes, 0, *way)
    return found


def measure(case: Case, rounds: int) -> dict[str, Any]:
    samples = common.interleave(contestants(case), rounds, case.burst)
    times = {name: common.summary(values) for name, values in samples.items()}
    peer = min(times[name]["median"] for name in PEERS if name in times)
    ours = times["opbuild"]["median"]
    result = {"work": case.name, "seconds": times, "speedup": peer / ours}
    if case.limit:
        times["limit"] = min((times[name] for name in LIMITS), key=lambda time: time["median"])
        result["of_limit"] = times["limit"]["median"] / ours
    if case.stochastic:
        result["against_own_fp32"] = times["opbuild fp32"]["median"] / ours
    return result


def print_results(results: list[dict[str, Any]]) -> None:
    columns = ("opbuild", "opbuild AVX2", *PEERS, "limit")
    rows = []
    for r in results:
        own = f" ({r['against_own_fp32']:.2f}x own fp32)" if "against_own_fp32" in r else ""
        limit = f"{r['of_limit']:.0%}" if "of_limit" in r else "-"
        times = [common.cell(r["seconds"].get(name)) for name in columns]
        rows.append([r["work"], *times, f"{r['speedup']:.2f}x{own}", limit])
    common.print_table(["Work, in ms", *columns, "Against faster peer", "Of limit"], rows)


def draw(results: list[dict[str, Any]], about: dict[str, Any], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    bars = axes.barh([r["work"] for r in results], [r["speedup"] for r in results], color="#2a78b8")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#444", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed of step(), against the faster of DeepSpeed and torch fused")
    axes.set_title(f"opbuild.CPUAdam on {about['cpu']}, {about['threads']} threads", loc="left")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="run only the work whose name holds this text")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--json", metavar="FILE")
    parser.add_argument("--chart", metavar="FILE")
    arguments = parser.parse_args()
    os.environ["PATH"] = common.environment()["PATH"]
    os.environ["OPBUILD_NUM_THREADS"] = str(torch.get_num_threads())  # the peers' count
    about = common.machine() | {"threads": torch.get_num_threads(), "target": opbuild.load("cpu_adam").info.target}
    results = [measure(case, arguments.rounds) for case in CASES if (arguments.only or "") in case.name]
    del os.environ["OPBUILD_NUM_THREADS"]
    print(about)
    print_results(results)
    resources = {} if arguments.only else step_resources.measure()
    if arguments.json:
        Path(arguments.json).write_text(json.dumps({"machine": about, "steps": results, **resources}, indent=1))
    if arguments.chart:
        draw(results, about, arguments.chart)


if __name__ == "__main__":
    main()
