"""Gathers the doctor's findings. No part may take the others down, and torch is never imported here."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import opbuild
from opbuild.base import settings
from opbuild.base.system import children, programs, tools
from opbuild.base.targets import gpu, macros
from opbuild.cache.store import places
from opbuild.cache.store.layout import Origin
from opbuild.cli import doctor_trial, output
from opbuild.errors import OpBuildError, announce
from opbuild.jit.building import runner
from opbuild.jit.spec import OpRequest
from opbuild.optim.kernels.definitions import BUILT_IN
from opbuild.optim.threads import policy as thread_policy
from opbuild.prebuild import entries, names
from opbuild.prebuild.batch import Wanted
from opbuild.toolchain import compiler, torch_build
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain.cuda import gpu as gpu_probe
from opbuild.toolchain.cuda import nvrtc, toolkit

OK, BUILT, NOT_APPLICABLE, FAILED = "OK", "built, not run", "not applicable", "FAILED"
OPENED = "opened, not run"
_OP_FIELDS = ("status", "target", "origin", "path", "error", "plan", "plan_error")
_TIMEOUT, _PATIENCE_WITH_ANY_OP = 900, 6 * 3600


def _trial(subject: str, trial: Callable[[], dict[str, Any]], timeout: float = _TIMEOUT) -> dict[str, Any]:
    """The trial's findings, or an "error". A crash or an illegal instruction ends only the child that runs it."""
    try:
        with children.Python(settings.environment(), timeout=timeout) as child:
            return child.call(doctor_trial.attempt, subject, trial)
    except OpBuildError as error:
        return {"error": output.error_fields(error)}
    except children.ChildFailed as failure:
        found = [f"the process {failure.problem}", *failure.output.strip().splitlines()[-1:]]
        return {"error": output.error_fields(OpBuildError(f"the trial of {subject} crashed", found=found))}


def _cpu() -> dict[str, Any]:
    cpu = cpu_probe.probe()
    try:
        import cpuinfo

        name = cpuinfo.get_cpu_info().get("brand_raw")
    except Exception:
        name = None
    facts = {"machine": cpu.machine, "features": sorted(cpu.features), "probed_by": cpu.probed_by}
    return {"name": name or "unknown", **facts, "glibc": gpu.dotted(cpu.glibc)}


def _threads(policy: thread_policy.Policy | None, torch_threads: int | None) -> dict[str, Any]:
    if policy is None:
        return {"count": None, "reason": "OPBUILD_NUM_THREADS is not valid"}
    if policy.fixed:
        return {"count": policy.most, "reason": policy.reason}
    if torch_threads is None:
        return {"count": None, "reason": "it depends on torch, which cannot be imported"}
    return {"count": policy.count_for(torch_threads), "reason": policy.reason_for(torch_threads)}


def _compilers() -> list[dict[str, Any]]:
    chosen = programs.cxx()
    found = {}
    for command in [*([chosen] if chosen else []), *compiler.alternatives()]:
        if (key := (os.path.realpath(command[0]), command[1:])) not in found:
            answer = tools.ask([*command, "-x", "c++", "-dM", "-E", os.devnull])
            version = None if answer.problem else compiler.version(macros.parse(answer.output))
            found[key] = {
                "command": " ".join(command),
                "version": version,
                "problem": str(answer.problem or ""),
                "chosen": command == chosen,
            }
    return list(found.values())


def _toolkits() -> list[dict[str, Any]]:
    host = programs.cxx() or ("c++",)
    return [
        {
            "nvcc": t.nvcc,
            "origin": t.origin,
            "version": gpu.dotted(t.version) if any(t.version) else None,
            "problem": str(t.problem or ""),
        }
        for t in (toolkit.inspect(candidate, host) for candidate in toolkit.candidates())
    ]


def _nvrtc() -> dict[str, Any]:
    found = nvrtc.inspect()
    version = gpu.dotted(found.version) if any(found.version) else None
    return {"path": found.path, "version": version, "problem": str(found.problem or "")}


def _stores() -> list[dict[str, Any]]:
    stores = places.readable()
    first_cache = next((store for store in stores if store.origin is Origin.CACHE), None)
    return [
        {
            "origin": store.origin.value,
            "path": str(store.root),
            "entries": len(list(store.folders())),
            "problem": places.why_not_a_store(store) if store.origin is Origin.PREBUILT else "",
        }
        for store in stores
        if store.origin is Origin.PREBUILT or store is first_cache or os.path.isdir(store.home)
    ]


def _deepspeed() -> str | None:
    try:
        return importlib.metadata.version("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return None


def _op(name: str, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = dict.fromkeys(_OP_FIELDS)
    spec = BUILT_IN[name]
    try:
        [job] = entries.plan_for(OpRequest(spec), entries.Machines())
        report["plan"] = output.job_fields(job, runner.commands_for(job.plan))
    except OpBuildError as error:
        report["plan_error"] = output.error_fields(error)
    if not spec.cuda:
        trial, success = functools.partial(doctor_trial.load_and_step, name, ["cpu"]), OK
    elif gpus.devices and torch["cuda"]:
        # A display card that is too old for this torch is no fault of the op's.
        usable = gpu.within_reach(gpus, torch_build.probe().cuda or (0, 0)).devices
        devices = [f"cuda:{ordinal}" for ordinal, device in enumerate(gpus.devices) if device in usable]
        trial, success = functools.partial(doctor_trial.load_and_step, name, devices), OK
    elif report["plan"] and not torch["error"]:
        trial, success = functools.partial(doctor_trial.build_only, names.wanted(name)), BUILT
    else:
        return report | {"status": NOT_APPLICABLE}
    announce(f"trying {name}")
    result = _trial(name, trial)
    return report | result | {"status": FAILED if "error" in result else success}


def _wanted_op(op: Wanted, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    if op.is_ours:
        return _op(op.label, gpus, torch)
    announce(f"trying {op.label}")
    result = _trial(op.label, functools.partial(doctor_trial.build_or_open, op), _PATIENCE_WITH_ANY_OP)
    return dict.fromkeys(_OP_FIELDS) | result | {"status": FAILED if "error" in result else OPENED}


def _deepspeed_ops() -> dict[str, str]:
    """What each of DeepSpeed's other ops lacks. Empty text means nothing."""
    announce("asking DeepSpeed's builders")
    result = _trial("DeepSpeed's builders", doctor_trial.survey_deepspeed)
    return dict(result.get("lacks") or {"all": " ".join(result["error"]["found"])})


def gather(ops: Sequence[Wanted]) -> dict[str, Any]:
    """With no `ops` named, it tries our two main ones and lists DeepSpeed's."""
    problems: list[str] = []

    def guarded(find: Callable[[], Any], otherwise: Any) -> Any:
        try:
            return find()
        except OpBuildError as error:
            parts = (error.summary, *error.found, error.needed and f"needed {error.needed}", error.fix)
            problems.append("; ".join(filter(None, parts)))
            return otherwise

    readers = (settings.no_compile, settings.lock_timeout, settings.max_jobs, settings.cuda_compiler)
    for setting in (settings.refuse_misspelt_names, *readers):
        guarded(setting, None)
    build = guarded(torch_build.probe, None)
    imported = _trial("torch", doctor_trial.import_torch)
    torch = {
        "version": build and build.version,
        "cuda": build and build.cuda and gpu.dotted(build.cuda),
        "nvrtc": _nvrtc() if build and build.cuda else None,
        "error": imported.get("error"),
    }
    policy, gpus = guarded(thread_policy.current, None), gpu_probe.probe()
    report: dict[str, Any] = {
        "report_format": 1,
        "opbuild": opbuild.__version__,
        "python": platform.python_version(),
        "cpu": guarded(_cpu, None),
        "gpus": [{"name": name, "capability": gpu.dotted(capability)} for name, capability in gpus.devices],
        "driver": {"cuda": gpus.driver and gpu.dotted(gpus.driver), "problem": gpus.problem},
        "compilers": guarded(_compilers, []),
        "toolkits": guarded(_toolkits, []),
        "torch": torch,
        "deepspeed": _deepspeed(),
        "threads": _threads(policy, imported.get("threads")),
        "settings": {name: settings.text(name) for name in settings.OWN + settings.BORROWED if settings.text(name)},
        "ops": {op.label: _wanted_op(op, gpus, torch) for op in ops or map(names.wanted, ("cpu_adam", "fused_adam"))},
        "deepspeed_ops": _deepspeed_ops() if _deepspeed() and not ops and not torch["error"] else {},
        "stores": guarded(_stores, []),
        "warnings": guarded(places.problems, []),
    }
    failed = bool(problems) or any(op["status"] == FAILED for op in report["ops"].values())
    return report | {"problems": list(dict.fromkeys(problems)), "ok": not failed}
