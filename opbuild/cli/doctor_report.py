"""Gathers the doctor's findings. No part may take the others down, and torch is never imported here."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import opbuild
from opbuild import settings
from opbuild.cli import doctor_trial, output
from opbuild.errors import OpBuildError, announce
from opbuild.jit import prebuild
from opbuild.kernels import threads
from opbuild.ops.built_in import BUILT_IN
from opbuild.probe import compiler, nvrtc, toolkit, tools, torch_build
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import gpu as gpu_probe
from opbuild.store import places
from opbuild.targets import gpu, macros

OK, BUILT, NOT_APPLICABLE, FAILED = "OK", "built, not run", "not applicable", "FAILED"
OPENED = "opened, not run"
_OP_FIELDS = ("status", "target", "origin", "path", "error", "plan", "plan_error")
_PATIENCE, _PATIENCE_WITH_ANY_OP = 900, 6 * 3600


def _trial(*arguments: str, patience: float = _PATIENCE) -> dict[str, Any]:
    """A crash or an illegal instruction ends only the child."""
    command = tools.python_command(doctor_trial.__name__, *arguments)
    answer = tools.ask(command, variables=settings.environment(), patience=patience)
    _, marker, rest = answer.output.rpartition(doctor_trial.MARKER)
    if marker and not answer.problem:
        return dict(json.loads(rest.splitlines()[0]))
    subject = arguments[1] if len(arguments) > 1 else "torch"
    found = [f"the process {answer.problem or 'gave no result'}", *answer.output.strip().splitlines()[-1:]]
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


def _threads(policy: threads.Policy | None, torch_threads: int | None) -> dict[str, Any]:
    if policy is None:
        return {"count": None, "reason": "OPBUILD_NUM_THREADS is not valid"}
    if policy.fixed:
        return {"count": policy.most, "reason": policy.reason}
    if torch_threads is None:
        return {"count": None, "reason": "it depends on torch, which cannot be imported"}
    return {"count": policy.count_for(torch_threads), "reason": policy.reason_for(torch_threads)}


def _compilers() -> list[dict[str, Any]]:
    chosen = compiler.find()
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
    host = compiler.find() or ("c++",)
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
    first_cache = next((store for store in stores if store.origin == "cache"), None)
    return [
        {
            "origin": store.origin,
            "path": str(store.root),
            "entries": len(list(store.folders())),
            "problem": places.why_not_a_store(store) if store.origin == "prebuilt" else "",
        }
        for store in stores
        if store.origin == "prebuilt" or store is first_cache or os.path.isdir(store.home)
    ]


def _deepspeed() -> str | None:
    try:
        return importlib.metadata.version("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return None


def _op(name: str, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = dict.fromkeys(_OP_FIELDS)
    definition = BUILT_IN[name]
    try:
        report["plan"] = output.job_fields(prebuild.jobs_for(definition, prebuild.Request())[0])
    except OpBuildError as error:
        report["plan_error"] = output.error_fields(error)
    if not definition.cuda:
        action, success = ["run", name, "cpu"], OK
    elif gpus.devices and torch["cuda"]:
        # A display card that is too old for this torch is no fault of the op's.
        usable = gpu.within_reach(gpus, torch_build.probe().cuda or (0, 0)).devices
        action, success = ["run", name, *(f"cuda:{i}" for i, each in enumerate(gpus.devices) if each in usable)], OK
    elif report["plan"] and not torch["error"]:
        action, success = ["build", name], BUILT
    else:
        return report | {"status": NOT_APPLICABLE}
    announce(f"trying {name}")
    result = _trial(*action)
    return report | result | {"status": FAILED if "error" in result else success}


def _named_op(name: str, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    if name in BUILT_IN:
        return _op(name, gpus, torch)
    announce(f"trying {name}")
    result = _trial("open", name, patience=_PATIENCE_WITH_ANY_OP)
    return dict.fromkeys(_OP_FIELDS) | result | {"status": FAILED if "error" in result else OPENED}


def _deepspeed_ops() -> dict[str, str]:
    """What each of DeepSpeed's other ops lacks. Empty text means nothing."""
    announce("asking DeepSpeed's builders")
    result = _trial("survey")
    return dict(result.get("lacks") or {"all": " ".join(result["error"]["found"])})


def gather(ops: Sequence[str]) -> dict[str, Any]:
    """With no `ops` named, it tries our own and lists DeepSpeed's."""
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
    imported = _trial("torch")
    torch = {
        "version": build and build.version,
        "cuda": build and build.cuda and gpu.dotted(build.cuda),
        "nvrtc": _nvrtc() if build and build.cuda else None,
        "error": imported.get("error"),
    }
    policy, gpus = guarded(threads.policy, None), gpu_probe.probe()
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
        "ops": {name: _named_op(name, gpus, torch) for name in ops or BUILT_IN},
        "deepspeed_ops": _deepspeed_ops() if _deepspeed() and not ops and not torch["error"] else {},
        "stores": guarded(_stores, []),
        "warnings": guarded(places.problems, []),
    }
    failed = bool(problems) or any(op["status"] == FAILED for op in report["ops"].values())
    return report | {"problems": list(dict.fromkeys(problems)), "ok": not failed}
