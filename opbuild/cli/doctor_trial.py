"""Runs the doctor's trials, each in a child process: importing torch, and building, loading or stepping an op."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opbuild
from opbuild.base import settings
from opbuild.base.system import children
from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError
from opbuild.jit.loading import known_limits
from opbuild.jit.loading.loader import load_op
from opbuild.jit.loading.op import OpInfo
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest
from opbuild.prebuild import batch
from opbuild.prebuild.wanted import WantedOp
from opbuild.toolchain.cuda import gpu as gpu_probe

TIMEOUT = 900  # seconds


def import_torch() -> dict[str, Any]:
    import torch

    return {"threads": torch.get_num_threads()}


def _check_steps(device: str, optim_bits: int) -> None:
    """Compare three steps with torch's AdamW in float64. The odd, large size exercises threads and the loop's tail."""
    import torch

    generator = torch.Generator().manual_seed(0)
    reference = torch.nn.Parameter(torch.randn(100_003, generator=generator).double())
    ours = torch.nn.Parameter(reference.detach().to(device, torch.float32))
    optimizers = (
        opbuild.FusedAdam([ours], lr=0.01, weight_decay=0.1, optim_bits=optim_bits),
        torch.optim.AdamW([reference], 0.01, weight_decay=0.1),
    )
    for _ in range(3):
        grad = torch.randn(len(ours), generator=generator)
        ours.grad, reference.grad = grad.to(device), grad.double()
        for optimizer in optimizers:
            optimizer.step()
    error, allowed = (ours.detach().cpu() - reference.detach()).abs().max().item(), 5e-3 if optim_bits == 8 else 1e-5
    if not error < allowed:
        needed = f"torch's result within {allowed:g}"
        raise OpBuildError(f"a step on {device} is wrong", needed, f"an error of {error:.3g}")


def _fields(info: OpInfo) -> dict[str, Any]:
    return {"target": info.target, "origin": info.origin, "path": str(info.path)}


def load_and_step(op: str, devices: list[str]) -> dict[str, Any]:
    info = opbuild.load(op).info
    for device in devices:
        _check_steps(device, optim_bits=8 if op.endswith("_8bit") else 32)
    return _fields(info)


def build_only(op: WantedOp) -> dict[str, Any]:
    """Build a CUDA op into a temporary store, to test the toolchain on a machine with no GPU."""
    request = op.make_request()
    archs = settings.cuda_archs() or (CudaArch(max((8, 0), request.spec.oldest_gpu)),)
    [planned] = batch.plan_for(request, batch.Machines(cuda_archs=archs))
    with tempfile.TemporaryDirectory(prefix="opbuild-") as folder, batch.store_at(Path(folder, "store")) as store:
        return {"target": batch.build_entry(planned, store).info.target, "origin": "built"}


def build_or_open(op: WantedOp) -> dict[str, Any]:
    """Load the op. For a CUDA op on a machine with no GPU, open a stored entry, or else only test the build."""
    request = op.make_request()
    if request.spec.cuda and not gpu_probe.probe().devices and not settings.no_compile():
        search = Search(request.spec)
        has_no_tools = known_limits.why_nothing_can_be_built(search.required)
        stored = search.open_best(Situation.CANNOT_BUILD if has_no_tools else Situation.CAN_BUILD)
        return _fields(stored.info) if stored else build_only(op)
    if request.own_load:
        request.own_load()
    return _fields(load_op(request).info)


def survey_deepspeed() -> dict[str, Any]:
    """Find what is missing to build each DeepSpeed op. The toolchain is tested once for CPU ops, once for CUDA."""
    from opbuild.deepspeed import builders

    def lack_of(check: Callable[[], object]) -> str:
        try:
            check()
        except OpBuildError as error:
            return "; ".join([*([f"needs {error.needed}"] if error.needed else []), *error.found[:1]])
        return ""

    lacks, missing_tools = {}, dict[bool, str]()

    def check_op(kind: Any) -> None:
        request = builders.request_for(kind())
        spec = request.spec
        if spec.cuda not in missing_tools:
            missing_tools[spec.cuda] = lack_of(lambda: batch.plan_for(OpRequest(spec), batch.Machines()))
        if missing_tools[spec.cuda]:
            raise OpBuildError(spec.name, found=missing_tools[spec.cuda])
        request.check_buildable()

    for name, kind in sorted(builders.by_name().items()):
        lacks[name] = lack_of(functools.partial(check_op, kind))
    return {"lacks": lacks}


def _with_plain_errors(subject: str, trial: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run a trial, and turn any exception into an OpBuildError, which the parent process can receive."""
    try:
        return trial()
    except OpBuildError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        found = f"{type(error).__name__}: {first_line}"
        if subject == "torch" or "torch" not in sys.modules:
            raise OpBuildError("torch cannot be imported", found=found, fix="reinstall torch") from None
        raise OpBuildError(f"the trial of {subject} raised an error", found=found) from None


def run_in_child(subject: str, trial: Callable[[], dict[str, Any]], timeout: float = TIMEOUT) -> dict[str, Any]:
    """Return the trial's result, or {"error": OpBuildError}. A crash ends only the child process."""
    try:
        with children.Python(settings.environment(), timeout=timeout) as child:
            return child.call(_with_plain_errors, subject, trial)
    except OpBuildError as error:
        return {"error": error}
    except children.ChildFailed as failure:
        found = [f"the process {failure.problem}", *failure.output.strip().splitlines()[-1:]]
        return {"error": OpBuildError(f"the trial of {subject} crashed", found=found)}
