"""The doctor's child process: really imports torch, or loads and steps one op, and says what came of it."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opbuild
from opbuild.base import settings
from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError
from opbuild.jit.loading import known_limits
from opbuild.jit.loading.loader import load_op
from opbuild.jit.loading.op import OpInfo
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest
from opbuild.prebuild import entries
from opbuild.prebuild.batch import Wanted
from opbuild.toolchain.cuda import gpu as gpu_probe


def import_torch() -> dict[str, Any]:
    import torch

    return {"threads": torch.get_num_threads()}


def _step(device: str, optim_bits: int) -> None:
    """Three steps beside torch's AdamW in float64, on enough elements to use threads and end in a tail."""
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
        raise OpBuildError(
            f"a step on {device} is wrong", f"torch's result within {allowed:g}", f"an error of {error:.3g}"
        )


def _fields(info: OpInfo) -> dict[str, Any]:
    return {"target": info.target, "origin": info.origin, "path": str(info.path)}


def load_and_step(op: str, devices: list[str]) -> dict[str, Any]:
    info = opbuild.load(op).info
    for device in devices:
        _step(device, 8 if op.endswith("_8bit") else 32)
    return _fields(info)


def build_only(op: Wanted) -> dict[str, Any]:
    """One architecture shows that the toolchain works, and does not belong in the cache."""
    request = op.define()
    archs = settings.cuda_archs() or (CudaArch(max((8, 0), request.spec.oldest_gpu)),)
    [job] = entries.plan_for(request, entries.Machines(cuda_archs=archs))
    with tempfile.TemporaryDirectory(prefix="opbuild-") as folder, entries.store_at(Path(folder, "store")) as store:
        return {"target": entries.run(job, store).info.target, "origin": "built"}


def build_or_open(op: Wanted) -> dict[str, Any]:
    """With no GPU, a CUDA op is opened if it is stored. Or else it is built for one, and opened in a child."""
    request = op.define()
    if request.spec.cuda and not gpu_probe.probe().devices and not settings.no_compile():
        search = Search(request.spec)
        has_no_tools = known_limits.why_nothing_can_be_built(search.required)
        stored = search.open_best(Situation.CANNOT_BUILD if has_no_tools else Situation.CAN_BUILD)
        return _fields(stored.info) if stored else build_only(op)
    if request.own_load:
        request.own_load()
    return _fields(load_op(request).info)


def survey_deepspeed() -> dict[str, Any]:
    """Asks each of DeepSpeed's builders, and the tools once for each kind of op, without building anything."""
    from opbuild.deepspeed import builders

    def lack_of(try_it: Callable[[], object]) -> str:
        try:
            try_it()
        except OpBuildError as error:
            return "; ".join([*([f"needs {error.needed}"] if error.needed else []), *error.found[:1]])
        return ""

    lacks, of_tools = {}, dict[bool, str]()

    def ask(kind: Any) -> None:
        request = builders.request_for(kind())
        spec = request.spec
        if spec.cuda not in of_tools:
            of_tools[spec.cuda] = lack_of(lambda: entries.plan_for(OpRequest(spec), entries.Machines()))
        if of_tools[spec.cuda]:
            raise OpBuildError(spec.name, found=of_tools[spec.cuda])
        request.check_buildable()

    for name, kind in sorted(builders.by_name().items()):
        lacks[name] = lack_of(functools.partial(ask, kind))
    return {"lacks": lacks}


def attempt(subject: str, trial: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run one of the trials above. Whatever it raises becomes an OpBuildError."""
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
