"""The work that step.py times, and the contestants for each. Run alone, it times one table in this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed as dist

import opbuild

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
LARGE, MEDIUM, LORA = [(64 << 20,)], [(2 << 20,)], [(8, 768)] * 448
_BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
GPT2 = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]
PEERS = ("DeepSpeed", "torch fused")
LIMITS = {
    f"moving bytes, {'dynamic' if dynamic else 'static'} split, {ahead} lines of prefetch": (ahead, dynamic)
    for ahead in (0, 16)
    for dynamic in (0, 1)
}
HYPER: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.01}
Row = tuple[torch.Tensor, ...]  # a parameter, its gradient and its two moments
Contestants = dict[str, Callable[[], object]]


class Subclass(torch.nn.Parameter):
    """A parameter that owns its memory, as many libraries make them."""


@dataclass(frozen=True)
class Case:
    """One row of a table. `options` are opbuild's; for `max_grad_norm` the peers clip first, and else do nothing."""

    name: str
    shapes: list[Any]
    weights: torch.dtype = F32
    moments: torch.dtype = F32
    burst: int = 2
    limit: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    kind: str = "plain"  # or "subclass", "DTensor", or "AdamW" for plain tensors in that class


NEAREST, CLIP = {"stochastic_rounding": False}, {"max_grad_norm": 1.0}
_EVERY_FORMAT = (
    Case("64M fp32", LARGE, limit=True),
    Case("64M bf16, fp32 moments", LARGE, BF16, limit=True),
    Case("64M bf16, bf16 moments", LARGE, BF16, BF16, limit=True),
    Case("64M fp16, fp32 moments", LARGE, F16, limit=True),
    Case("64M fp16, fp16 moments", LARGE, F16, F16, limit=True),
)
_SHARDED = (
    Case("448 DTensors", LORA, burst=4, kind="DTensor"),
    Case("448 DTensors, clip and step", LORA, burst=4, options=CLIP, kind="DTensor"),
    Case("448 DTensors, master weights", LORA, BF16, BF16, burst=4, options={"master_weights": True}, kind="DTensor"),
)
TABLES = {
    "native": (
        *_EVERY_FORMAT,
        Case("64M fp32, clip and step", LARGE, options=CLIP),
        Case("GPT-2's 148 tensors", GPT2, limit=True),
        Case("1M fp32, in cache", [(1 << 20,)], burst=40, limit=True),
        Case("448 of 8x768 (LoRA)", LORA, burst=10, limit=True),
        Case("2,000 of 257", [(257,)] * 2000, burst=5),
        Case("448 in opbuild.AdamW", LORA, burst=10, kind="AdamW"),
        Case("448 of a subclass", LORA, burst=10, kind="subclass"),
        *_SHARDED,
    ),
    "two ranks": _SHARDED,
    "AVX2": (
        Case("2M fp16, fp32 moments", MEDIUM, F16, burst=20),
        Case("2M fp16, fp16 moments", MEDIUM, F16, F16, burst=20),
        Case("2M bf16, bf16 moments", MEDIUM, BF16, BF16, burst=20),
        *_EVERY_FORMAT,
    ),
}


class Release:
    """An earlier opbuild, imported into this process beside today's so that the two can take turns."""

    def __init__(self, folder: str) -> None:
        self.name, self._folder, self._modules = Path(folder).name, folder, {}

    @staticmethod
    def _swap(modules: dict[str, Any]) -> dict[str, Any]:
        before = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "opbuild"}
        sys.modules.update(modules)
        return before

    @contextlib.contextmanager
    def imported(self) -> Iterator[Any]:
        todays = self._swap(self._modules)
        sys.path.insert(0, self._folder)
        try:
            package = importlib.import_module("opbuild")
            assert str(package.__file__).startswith(self._folder)
            yield package
        finally:
            sys.path.remove(self._folder)
            self._modules = self._swap(todays)


@functools.cache
def _move_bytes() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("move_bytes.cpp"), f"{folder}/move.so"
        subprocess.run(
            ["g++", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
        )
        return ctypes.CDLL(library).move_bytes


def _limits(case: Case, rows: list[Row]) -> Contestants:
    arrays = (ctypes.c_void_p * (4 * len(rows)))(*(tensor.data_ptr() for row in rows for tensor in row))
    counts = (ctypes.c_int64 * len(rows))(*(row[0].numel() for row in rows))
    move = functools.partial(_move_bytes(), arrays, counts, len(rows), case.weights.itemsize, case.moments.itemsize, 0)
    return {name: functools.partial(move, *way) for name, way in LIMITS.items()}


def _row(make: Callable[..., torch.Tensor], weight: Any, grad: Any, *moments: Any) -> Row:
    param = make(weight)
    param.grad = grad
    return (param, grad, *moments)


def tensors(shapes: list[Any], weights: torch.dtype, moments: torch.dtype) -> list[Row]:
    return [
        _row(
            torch.nn.Parameter,
            torch.randn(shape, dtype=weights),
            torch.randn(shape, dtype=weights),
            torch.zeros(shape, dtype=moments),
            torch.ones(shape, dtype=moments),
        )
        for shape in shapes
    ]


def _sharded(case: Case) -> list[Row]:
    """As FSDP2 itself makes them, with gradients from a real backward pass."""
    from torch.distributed.fsdp import fully_shard

    class Layers(torch.nn.Module):
        def forward(self) -> torch.Tensor:
            return sum(param.square().sum() for param in self.weights)

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = Layers()
    model.weights = torch.nn.ParameterList(torch.randn(shape, dtype=case.weights) for shape in case.shapes)
    fully_shard(model)().backward()
    return [(param, param.grad, torch.zeros_like(param), torch.ones_like(param)) for param in model.parameters()]


def stepper(make: Callable[..., Any], rows: list[Row], **options: Any) -> Callable[[], object]:
    """All contestants work on the same memory, so none gains from where its pages happen to lie."""
    optimizer = make([row[0] for row in rows], **HYPER, **options)
    for param, _, *moments in [] if "optim_bits" in options else rows:  # 8-bit moments are its own
        step = torch.tensor(0.0) if isinstance(optimizer, torch.optim.AdamW) else 0
        exp_avg, exp_avg_sq = (moment.float() if options.get("master_weights") else moment for moment in moments)
        optimizer.state[param] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    return optimizer.step


def _clipped(step: Callable[[], object], params: list[torch.Tensor]) -> None:
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    step()


def contestants(case: Case, releases: tuple[Release, ...] = ()) -> Contestants:
    rows = _sharded(case) if case.kind == "DTensor" else tensors(case.shapes, case.weights, case.moments)
    plain = rows
    if case.kind == "subclass":
        rows = [_row(Subclass, row[0].detach(), *row[1:]) for row in plain]
    if case.kind == "DTensor":
        plain = [_row(torch.nn.Parameter, *(tensor.to_local().detach() for tensor in row)) for row in rows]

    if "optim_bits" in case.options:  # eight_bits.py has the peers for that
        return {"opbuild": stepper(opbuild.CPUAdam, rows, **case.options)}
    found, wide = {}, {"fp32_optimizer_states": case.moments == F32}
    if case.kind != "DTensor":  # DeepSpeed's class cannot step those
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        found["DeepSpeed"] = stepper(DeepSpeedCPUAdam, rows, **wide)
    if case.weights == case.moments:  # torch has no fp32 moments for 16-bit parameters
        found["torch fused"] = stepper(torch.optim.AdamW, rows, fused=True)
    if "max_grad_norm" in case.options:
        found = {name: functools.partial(_clipped, step, [row[0] for row in rows]) for name, step in found.items()}
    own = case.options if "master_weights" in case.options else wide | case.options
    kind = "CPUAdam" if case.kind in ("plain", "subclass") else "AdamW"
    found["opbuild"] = stepper(getattr(opbuild, kind), rows, **own)
    if case.weights != F32 and "master_weights" not in own:
        found["nearest"] = stepper(getattr(opbuild, kind), rows, **own | NEAREST)
    for release in releases:  # with its own defaults
        with release.imported() as package:
            found[release.name] = stepper(getattr(package, kind), rows, **own)
            found[release.name]()  # its first step may import more
    if case.kind != "plain":
        found["opbuild plain"] = stepper(opbuild.FusedAdam, plain, **own)
    return found | (_limits(case, rows) if case.limit else {})


def measure(case: Case, rounds: int, releases: tuple[Release, ...]) -> dict[str, Any]:
    wait = dist.barrier if "RANK" in os.environ else lambda: None
    samples = common.interleave(contestants(case, releases), rounds, case.burst, wait)
    times = {name: common.summary(values) for name, values in samples.items()}
    ours = times["opbuild"]["median"]
    result = {"work": case.name, "seconds": times}
    result["speedup"] = min(times[name]["median"] for name in PEERS if name in times) / ours
    # The median of each round's ratio, as the machine's speed drifts from round to round.
    others = [name for name in ("nearest", *(release.name for release in releases)) if name in samples]
    result["over"] = {
        name: statistics.median(map(operator.truediv, samples["opbuild"], samples[name])) for name in others
    }
    if case.kind != "plain":
        result["over_plain"] = ours / times["opbuild plain"]["median"]
    if case.limit:
        times["limit"] = min((times[name] for name in LIMITS), key=lambda time: time["median"])
        result["of_limit"] = times["limit"]["median"] / ours
        # The first quartiles: the phases in which the machine is fast.
        result["of_limit_when_fast"] = min(times[name]["q1"] for name in LIMITS) / times["opbuild"]["q1"]
    return result


def main(table: str, only: str, rounds: str, *folders: str) -> None:
    releases = tuple(map(Release, folders))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if table == "AVX2":
        common.build_deepspeed_for_avx2()
    os.environ["OPBUILD_NUM_THREADS"] = str(torch.get_num_threads())  # the peers' count
    for case in TABLES[table]:
        if only in case.name:
            result = measure(case, int(rounds), releases)
            if os.environ.get("RANK", "0") == "0":
                common.report(result)
    os._exit(0)  # gloo's threads can abort a normal exit


if __name__ == "__main__":
    main(*sys.argv[1:])
