"""opbuild doctor --installed"""

from __future__ import annotations

import contextlib
from typing import Any

from opbuild.cli import output
from opbuild.installed import check, packages
from opbuild.installed.check import Verdict
from opbuild.targets import gpu
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe

_LOADS, _UNSURE, _BROKEN = "loads", "unsure", "BROKEN"
_NEVER_SEEN = (
    "a package's Python code, and what its operators compute: nothing was imported or run",
    "a library for another torch whose symbols all still exist",
    "instructions other than vector ones, and those of a library that asks what the CPU has",
)


def _fields(verdict: Verdict) -> dict[str, Any]:
    package, faults = verdict.package, verdict.faults
    return {
        "name": package.name,
        "version": package.version,
        "status": _BROKEN if faults else _UNSURE if verdict.doubts else _LOADS,
        "libraries": list(map(str, package.op_libraries)),
        "gpu_code": gpu.label(verdict.gpu_code),
        "cause": faults[0].cause.value if faults else None,
        "evidence": [fault.evidence for fault in faults],
        "doubts": verdict.doubts,
        "fix": verdict.mend if faults else None,
    }


def gather() -> dict[str, Any]:
    torch = torch_build.probe()
    gpus = gpu_probe.probe() if torch.cuda else gpu.Gpus()
    # Of two packages of one name, Python finds the first.
    installed = {each.name: each for each in reversed(packages.in_folders(packages.environment_folders()))}
    in_order = [installed[name] for name in sorted(installed)]
    with contextlib.ExitStack() as stack:
        checker = check.Checker(gpus, stack)
        checker.warm_up()
        verdicts = checker.verdicts(in_order, in_order)
    has_unchecked_gpu_code = not gpus.devices and any(verdict.gpu_code for verdict in verdicts)
    return {
        "report_format": 1,
        "ok": not any(verdict.faults for verdict in verdicts),
        "torch": torch.version,
        "packages": list(map(_fields, verdicts)),
        "not_seen": [*_NEVER_SEEN, *(["whether GPU code fits: no GPU is visible"] if has_unchecked_gpu_code else [])],
    }


def print_report(report: dict[str, Any]) -> None:
    print(f"Packages whose libraries use torch, checked against torch {report['torch']}:")
    for each in report["packages"]:
        cause, code = each["cause"] and f": it {each['cause']}", each["gpu_code"] and f" ({each['gpu_code']})"
        print(f"\n{each['name']} {each['version']}: {each['status']}{cause or code}")
        rows = [*(("found", text) for text in each["evidence"]), *(("note", text) for text in each["doubts"])]
        output.print_rows([*rows, ("fix", each["fix"])])
    print("" if report["packages"] else "none\n")
    output.print_rows([("not seen", text) for text in report["not_seen"]], indent=0, width=10)
