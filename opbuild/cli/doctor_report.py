"""Gathers the doctor's report. A failing probe does not stop the others, and only child processes import torch."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import opbuild
from opbuild.base import settings
from opbuild.base.system import programs, tools
from opbuild.base.targets import gpu, macros
from opbuild.cache.store import places
from opbuild.cache.store.layout import Origin
from opbuild.cli import doctor_trial, output
from opbuild.errors import OpBuildError, announce
from opbuild.jit.building import runner
from opbuild.optim.kernels.definitions import BUILT_IN
from opbuild.optim.threads import policy as thread_policy
from opbuild.prebuild import batch, wanted
from opbuild.prebuild.wanted import WantedOp
from opbuild.toolchain import compiler, torch_build
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain.cuda import gpu as gpu_probe
from opbuild.toolchain.cuda import nvrtc, toolkit

OK, FAILED = "OK", "FAILED"
_OP_FIELDS = ("status", "target", "origin", "path", "error", "plan", "plan_error")
_TIMEOUT_FOR_OTHER_OPS = 6 * 3600  # seconds; a user's op or a DeepSpeed op may take hours to compile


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


def _version_and_problem(found: Any) -> dict[str, Any]:
    return {"version": gpu.dotted(found.version) if any(found.version) else None, "problem": str(found.problem or "")}


def _toolkits() -> list[dict[str, Any]]:
    host_compiler = programs.cxx() or ("c++",)
    toolkits = (toolkit.inspect(candidate, host_compiler) for candidate in toolkit.candidates())
    return [{"nvcc": each.nvcc, "origin": each.origin, **_version_and_problem(each)} for each in toolkits]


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


def _deepspeed_version() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="deepspeed")), None)


def _try_op(op: WantedOp, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    """Test the op as far as this machine allows, and return the op's section of the report."""
    report: dict[str, Any] = dict.fromkeys(_OP_FIELDS)
    timeout = doctor_trial.TIMEOUT if op.is_built_in else _TIMEOUT_FOR_OTHER_OPS
    if op.is_built_in:
        try:
            [planned] = batch.plan_for(op.make_request(), batch.Machines())
            report["plan"] = output.plan_fields(planned, runner.commands_for(planned.plan))
        except OpBuildError as error:
            report["plan_error"] = error
    if not op.is_built_in:
        trial, success = functools.partial(doctor_trial.build_or_open, op), "opened, not run"
    elif not BUILT_IN[op.label].cuda:
        trial, success = functools.partial(doctor_trial.load_and_step, op.label, ["cpu"]), OK
    elif gpus.devices and torch["cuda"]:
        # Skip any GPU that is too old for this torch, such as a display card: the op is not at fault there.
        usable = gpu.within_reach(gpus, torch_build.probe().cuda or (0, 0)).devices
        devices = [f"cuda:{ordinal}" for ordinal, device in enumerate(gpus.devices) if device in usable]
        trial, success = functools.partial(doctor_trial.load_and_step, op.label, devices), OK
    elif report["plan"] and not torch["error"]:
        trial, success = functools.partial(doctor_trial.build_only, op), "built, not run"
    else:
        return report | {"status": "not applicable"}
    announce(f"trying {op.label}")
    result = doctor_trial.run_in_child(op.label, trial, timeout)
    return report | result | {"status": FAILED if "error" in result else success}


def _deepspeed_ops() -> dict[str, str]:
    """Return what is missing to build each DeepSpeed op, by name. The text is empty if nothing is missing."""
    announce("asking DeepSpeed's builders")
    result = doctor_trial.run_in_child("DeepSpeed's builders", doctor_trial.survey_deepspeed)
    return dict(result.get("lacks") or {"all": " ".join(result["error"].found)})


def gather(ops: Sequence[WantedOp]) -> dict[str, Any]:
    """Return the whole report. If `ops` is empty, try cpu_adam and fused_adam, and list DeepSpeed's ops."""
    problems: list[str] = []

    def guarded(probe: Callable[[], Any], fallback: Any = None) -> Any:
        try:
            return probe()
        except OpBuildError as error:
            parts = (error.summary, *error.found, error.needed and f"needed {error.needed}", error.fix)
            problems.append("; ".join(filter(None, parts)))
            return fallback

    readers = (settings.no_compile, settings.lock_timeout, settings.max_jobs, settings.cuda_compiler)
    for setting in (settings.refuse_misspelt_names, *readers):
        guarded(setting)
    build = guarded(torch_build.probe)
    imported = doctor_trial.run_in_child("torch", doctor_trial.import_torch)
    nvrtc_found = nvrtc.inspect() if build and build.cuda else None
    torch = {
        "version": build and build.version,
        "cuda": build and build.cuda and gpu.dotted(build.cuda),
        "nvrtc": nvrtc_found and {"path": nvrtc_found.path, **_version_and_problem(nvrtc_found)},
        "error": imported.get("error"),
    }
    policy, gpus = guarded(thread_policy.current), gpu_probe.probe()
    report: dict[str, Any] = {
        "report_format": 1,
        "opbuild": opbuild.__version__,
        "python": platform.python_version(),
        "cpu": guarded(_cpu),
        "gpus": [{"name": name, "capability": gpu.dotted(capability)} for name, capability in gpus.devices],
        "driver": {"cuda": gpus.driver and gpu.dotted(gpus.driver), "problem": gpus.problem},
        "compilers": guarded(_compilers, []),
        "toolkits": guarded(_toolkits, []),
        "torch": torch,
        "deepspeed": _deepspeed_version(),
        "threads": _threads(policy, imported.get("threads")),
        "settings": {name: settings.text(name) for name in settings.OWN + settings.BORROWED if settings.text(name)},
        "ops": {op.label: _try_op(op, gpus, torch) for op in ops or map(wanted.named, ("cpu_adam", "fused_adam"))},
        "deepspeed_ops": _deepspeed_ops() if _deepspeed_version() and not ops and not torch["error"] else {},
        "stores": guarded(_stores, []),
        "warnings": guarded(places.problems, []),
    }
    failed = bool(problems) or any(op["status"] == FAILED for op in report["ops"].values())
    return report | {"problems": list(dict.fromkeys(problems)), "ok": not failed}
