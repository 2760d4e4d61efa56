"""opbuild doctor --installed"""

from __future__ import annotations

import os
import sys
from typing import Any

from opbuild.base.targets import gpu
from opbuild.cli import output
from opbuild.packages.check import checker, stamp
from opbuild.packages.check.verdict import Verdict
from opbuild.toolchain import torch_build

_LOADS, _UNSURE, _BROKEN = "loads", "unsure", "BROKEN"
_NEVER_SEEN = (
    "a package's Python code, and what its operators compute: nothing was imported or run",
    "a library for another torch whose symbols all still exist, unless opbuild has built it",
)


def _fields(verdict: Verdict) -> dict[str, Any]:
    package, faults = verdict.package, verdict.faults
    return {
        "name": package.name,
        "version": package.version,
        "status": _BROKEN if faults else _UNSURE if verdict.doubts else _LOADS,
        "libraries": list(map(str, package.op_libraries)),
        "gpu_code": gpu.label(verdict.gpu_code),
        "built_for": str(package.stamp) if package.stamp else None,
        "cause": faults[0].cause.value if faults else None,
        "evidence": [fault.evidence for fault in faults],
        "doubts": verdict.doubts,
        "fix": verdict.mend if faults or verdict.may_be_stale else None,
    }


def gather() -> dict[str, Any]:
    torch = torch_build.probe()
    if os.path.abspath(sys.path[0]) == os.getcwd():  # `python -m` has added it
        del sys.path[0]
    verdicts = checker.of_installed()
    has_unchecked_gpu_code = any(verdict.gpu_code for verdict in verdicts) and not stamp.gpus_for(()).devices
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
        output.print_rows([("built", each["built_for"] and f"for {each['built_for']}"), *rows, ("fix", each["fix"])])
    print("" if report["packages"] else "none\n")
    output.print_rows([("not seen", text) for text in report["not_seen"]], indent=0, width=10)
