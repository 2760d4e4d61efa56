"""The doctor's child process: really imports torch, or loads and steps one op, and prints what came of it."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import opbuild
from opbuild import settings
from opbuild.cli import output
from opbuild.errors import OpBuildError
from opbuild.jit import prebuild
from opbuild.ops import built_in
from opbuild.targets.gpu import CudaArch

MARKER = "\nopbuild-trial "


def _torch() -> dict[str, Any]:
    import torch

    return {"threads": torch.get_num_threads()}


def _step(device: str) -> None:
    """Three steps beside torch's AdamW in float64, on enough elements to use threads and end in a tail."""
    import torch

    generator = torch.Generator().manual_seed(0)
    reference = torch.nn.Parameter(torch.randn(100_003, generator=generator).double())
    ours = torch.nn.Parameter(reference.detach().to(device, torch.float32))
    optimizers = (
        opbuild.FusedAdam([ours], lr=0.01, weight_decay=0.1),
        torch.optim.AdamW([reference], 0.01, weight_decay=0.1),
    )
    for _ in range(3):
        grad = torch.randn(len(ours), generator=generator)
        ours.grad, reference.grad = grad.to(device), grad.double()
        for optimizer in optimizers:
            optimizer.step()
    if not (error := (ours.detach().cpu() - reference.detach()).abs().max().item()) < 1e-5:
        raise OpBuildError(f"a step on {device} is wrong", "torch's result within 1e-5", f"an error of {error:.3g}")


def _run(op: str, devices: list[str]) -> dict[str, Any]:
    info = opbuild.load(op).info
    for device in devices:
        _step(device)
    return {"target": info.target, "origin": info.origin, "path": str(info.path)}


def _build_only(op: str) -> dict[str, Any]:
    """One architecture shows that the toolchain works, and does not belong in the cache."""
    archs = settings.cuda_archs() or (CudaArch((8, 0)),)
    jobs, _ = prebuild.make_jobs(prebuild.Request((built_in.named(op),), cuda_archs=archs))
    with tempfile.TemporaryDirectory(prefix="opbuild-") as folder:
        [built] = prebuild.run(jobs, Path(folder, "store"))
    return {"target": built.info.target, "origin": "built"}


def main(action: str, op: str = "", *devices: str) -> None:
    try:
        result = _torch() if action == "torch" else _run(op, list(devices)) if action == "run" else _build_only(op)
    except OpBuildError as error:
        result = {"error": output.error_fields(error)}
    except Exception as error:
        found = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        summary = "torch cannot be imported" if "torch" not in sys.modules else f"the trial of {op} raised an error"
        fix = "reinstall torch" if "torch" not in sys.modules else ""
        result = {"error": output.error_fields(OpBuildError(summary, found=found, fix=fix))}
    print(MARKER + json.dumps(result))
