"""Gathers the doctor's findings. No part may take the others down, and torch is never imported here."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import opbuild
from opbuild import prebuild, settings, spec, threads
from opbuild.cli import doctor_trial, output
from opbuild.errors import OpBuildError, announce
from opbuild.probe import compiler, toolkit, tools, torch_build
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import gpu as gpu_probe
from opbuild.store import places
from opbuild.targets import gpu, macros

OK, BUILT, NOT_APPLICABLE, FAILED = "OK", "built, not run", "not applicable", "FAILED"
_PATIENCE = 900


def _trial(*arguments: str) -> dict[str, Any]:
    """A crash or an illegal instruction ends only the child."""
    environment = settings.environment() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-m", doctor_trial.__name__, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        found = [f"no result in {_PATIENCE} s"]
    else:
        _, marker, rest = done.stdout.rpartition(doctor_trial.MARKER)
        if marker and done.returncode == 0:
            return dict(json.loads(rest.splitlines()[0]))
        found = [f"the process {tools.ending(done.returncode)}", *done.stderr.strip().splitlines()[-1:]]
    return {
        "error": output.error_fields(
            OpBuildError(f"the trial of {' '.join(arguments[1:2]) or 'torch'} crashed", found=found)
        )
    }


def _cpu() -> dict[str, Any]:
    cpu = cpu_probe.probe()
    try:
        import cpuinfo

        name = cpuinfo.get_cpu_info().get("brand_raw")
    except Exception:
        name = None
    facts = {"machine": cpu.machine, "features": sorted(cpu.features), "probed_by": cpu.probed_by}
    return {"name": name or "unknown", **facts, "glibc": gpu.dotted(cpu.glibc)}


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
                "problem": answer.problem,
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
            "problem": t.problem,
        }
        for t in (toolkit.inspect(candidate, host) for candidate in toolkit.candidates())
    ]


def _stores() -> list[dict[str, Any]]:
    stores = places.readable()
    first_cache = next((store for store in stores if store.origin == "cache"), None)
    return [
        {"origin": store.origin, "path": str(store.root), "entries": len(list(store.folders()))}
        for store in stores
        if store.origin == "prebuilt" or store is first_cache or os.path.isdir(store.home)
    ]


def _deepspeed() -> str | None:
    try:
        return importlib.metadata.version("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return None


def _op(name: str, gpus: gpu.Gpus, torch: dict[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = dict.fromkeys(("status", "target", "origin", "path", "error", "plan", "plan_error"))
    recipe = spec.BUILT_IN[name]
    try:
        report["plan"] = output.job_fields(prebuild.jobs_for(recipe, prebuild.Request())[0])
    except OpBuildError as error:
        report["plan_error"] = output.error_fields(error)
    if not recipe.cuda:
        action, success = ["run", name, "cpu"], OK
    elif gpus.devices and torch["cuda"]:
        action, success = ["run", name, *(f"cuda:{i}" for i in range(len(gpus.devices)))], OK
    elif report["plan"] and not torch["error"]:
        action, success = ["build", name], BUILT
    else:
        return report | {"status": NOT_APPLICABLE}
    announce(f"trying {name}")
    result = _trial(*action)
    return report | result | {"status": FAILED if "error" in result else success}


def gather() -> dict[str, Any]:
    problems: list[str] = []

    def guarded(find: Callable[[], Any], otherwise: Any) -> Any:
        try:
            return find()
        except OpBuildError as error:
            problems.append(
                "; ".join(
                    filter(None, (error.summary, *error.found, error.needed and f"needed {error.needed}", error.fix))
                )
            )
            return otherwise

    for setting in (settings.refuse_misspelt_names, settings.no_compile, settings.lock_timeout, settings.max_jobs):
        guarded(setting, None)
    build = guarded(torch_build.probe, None)
    imported = _trial("torch")
    torch = {
        "version": build and build.version,
        "cuda": build and build.cuda and gpu.dotted(build.cuda),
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
        "threads": {
            "count": policy.count(imported["threads"]) if policy and "threads" in imported else None,
            "reason": policy and policy.reason,
        },
        "settings": {name: settings.text(name) for name in settings.OWN + settings.BORROWED if settings.text(name)},
        "ops": {name: _op(name, gpus, torch) for name in spec.BUILT_IN},
        "stores": guarded(_stores, []),
        "warnings": guarded(places.problems, []),
    }
    failed = bool(problems) or any(op["status"] == FAILED for op in report["ops"].values())
    return report | {"problems": list(dict.fromkeys(problems)), "ok": not failed}
