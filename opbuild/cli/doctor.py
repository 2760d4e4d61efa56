"""Implements `opbuild doctor`: prints the report on this machine, or checks the installed packages."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from opbuild.base import settings
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch
from opbuild.cli import doctor_report, output
from opbuild.cli.run import become
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, named_gpus
from opbuild.packages.check import checker, machine_code, stamp
from opbuild.packages.check.package import first_of_each_name, turns_to_rebuild
from opbuild.packages.check.verdict import Verdict
from opbuild.packages.rebuilding import Rebuild
from opbuild.prebuild import wanted
from opbuild.toolchain import torch_build

_NEVER_SEEN = (
    "a package's Python code, and what its operators compute: nothing was imported or run",
    "a library for another torch whose symbols all still exist, unless opbuild has built it",
)


def _without_home(value: Any) -> Any:
    """Replace the home folder with ~ throughout. Reports get pasted in public, and the folder names the user."""
    if isinstance(value, OpBuildError):
        return OpBuildError(*_without_home(value.args))
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_home(item) for item in value]
    home = os.path.expanduser("~").rstrip("/")
    at_a_paths_start = rf"(?<![\w/])(-[A-Za-z]+)?{re.escape(home)}(?![\w.-])"  # also right after an option, such as -I
    return re.sub(at_a_paths_start, r"\1~", value) if home and isinstance(value, str) else value


def _store_text(store: dict[str, Any]) -> str:
    contents = store["problem"] or f"{store['entries']} stored"
    return f"{store['path']} ({store['origin']}, {contents})"


def _machine_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    cpu, torch, driver = report["cpu"], report["torch"], report["driver"]
    nvrtc = torch["nvrtc"]
    simd = cpu and " ".join(name for name in cpu["features"] if name in ("avx2", "fma", "f16c", "avx512f", "sve"))
    kind = f"CUDA {torch['cuda']}" if torch["cuda"] else "CPU only"
    compilers = [
        f"{c['version'] or c['problem']} ({c['command']}{', chosen' if c['chosen'] else ''})"
        for c in report["compilers"]
    ]
    toolkits = [
        f"nvcc {t['version'] or '?'} ({t['origin']}: {t['nvcc']}) {t['problem']}".strip() for t in report["toolkits"]
    ]
    return [
        ("opbuild", f"{report['opbuild']} on Python {report['python']}"),
        ("CPU", f"{cpu['name']}, {cpu['machine']} {simd}; glibc {cpu['glibc'] or 'absent'}" if cpu else "unsupported"),
        ("GPUs", ", ".join(f"{each['name']} ({each['capability']})" for each in report["gpus"]) or "none"),
        ("driver", "; ".join(filter(None, (driver["cuda"] and f"for CUDA {driver['cuda']}", driver["problem"])))),
        *(("compilers", text) for text in compilers or ["none"]),
        *(("toolkits", text) for text in toolkits or ["none"]),
        ("torch", f"{torch['version']}, {kind}" if torch["version"] else "not found"),
        ("torch", f"NVRTC {nvrtc['version'] or '?'} ({nvrtc['path']}) {nvrtc['problem']}".strip() if nvrtc else ""),
        ("torch", f"cannot be imported: {' '.join(torch['error'].found)}" if torch["error"] else ""),
        ("DeepSpeed", report["deepspeed"] or "not installed"),
        *(("stores", _store_text(store)) for store in report["stores"]),
        ("threads", f"{report['threads']['count'] or '?'}: {report['threads']['reason']}"),
        ("settings", " ".join(f"{name}={value}" for name, value in report["settings"].items())),
        *(("warning", text) for text in report["warnings"]),
        *(("PROBLEM", text) for text in report["problems"]),
    ]


def _print_op(name: str, op: dict[str, Any]) -> None:
    status = op["status"]
    colour = {doctor_report.OK: 32, doctor_report.FAILED: 31}.get(status)
    if colour and sys.stdout.isatty() and not settings.text("NO_COLOR"):
        status = f"\x1b[{colour}m{status}\x1b[0m"
    ran = ", stepped and checked" if op["status"] == doctor_report.OK else ""
    print(f"\n{name}: {status}" + (f" ({op['target']}, {op['origin']}{ran})" if op["target"] else ""))
    if op["plan"]:
        output.print_rows([("plan", op["plan"]["target"]), *output.plan_rows(op["plan"])])
    if error := op["error"] or op["plan_error"]:
        text = str(error).removeprefix("opbuild: ")
        print("  " + (f"a stored entry serves, but opbuild {text}" if ran else text))


def _package_fields(verdict: Verdict, named: Sequence[CudaArch]) -> dict[str, Any]:
    package, faults = verdict.package, verdict.faults
    return {
        "name": package.name,
        "version": package.version,
        "status": "BROKEN" if faults else "unsure" if verdict.doubts else "loads",
        "libraries": list(map(str, package.op_libraries)),
        "gpu_code": gpu.label(verdict.gpu_code),
        "built_for": str(package.stamp) if package.stamp else None,
        "cause": faults[0].cause.value if faults else None,
        "evidence": [fault.evidence for fault in faults],
        "doubts": verdict.doubts,
        "fix": Rebuild(verdict, named).advice if faults or verdict.may_be_stale else None,
    }


def _print_installed(report: dict[str, Any]) -> None:
    print(f"Packages whose libraries use torch, checked against torch {report['torch']}:")
    for each in report["packages"]:
        cause, code = each["cause"] and f": it {each['cause']}", each["gpu_code"] and f" ({each['gpu_code']})"
        print(f"\n{each['name']} {each['version']}: {each['status']}{cause or code}")
        rows = [*(("found", text) for text in each["evidence"]), *(("note", text) for text in each["doubts"])]
        output.print_rows([("built", each["built_for"] and f"for {each['built_for']}"), *rows, ("fix", each["fix"])])
    if report["torch_problem"]:
        print(f"\ntorch itself: BROKEN: {report['torch_problem']}")
    print("" if report["packages"] else "none\n")
    output.print_rows([("not seen", text) for text in report["not_seen"]], indent=0, width=10)


def _needs_a_build(verdict: Verdict) -> bool:
    return bool(verdict.faults or (verdict.package.stamp and not verdict.package.stamp.is_for_this_torch))


def _fix(verdicts: Sequence[Verdict], named: Sequence[CudaArch]) -> None:
    """Build again each package that is broken or is stamped for another torch."""
    stale = {each.package.name: each for each in verdicts if _needs_a_build(each)}
    turns = turns_to_rebuild(stale, first_of_each_name(sys.path))
    for verdict in (stale[name] for name in sorted(stale, key=turns.__getitem__)):
        if (rebuild := Rebuild(verdict, named)).is_possible:
            announce(f"{verdict.package} is built again")
            if (status := rebuild.run()) in (128 + signal.SIGINT, 128 + signal.SIGTERM):  # the user has stopped it
                sys.exit(status)
        else:
            why = "nothing says where its source lies. Run its fix with your index options"
            announce(f"{verdict.package} is left as it is: {why}")


def _why_torch_cannot_run(named: Sequence[CudaArch]) -> str:
    torch = torch_build.probe()
    library = torch.folder / "lib/libtorch_cuda.so"
    code = machine_code.gpu_code_in(library) if named and library.exists() else ()
    return gpu.why_not_runnable(code, torch.cuda or (0, 0), gpu.named(named)) if code else ""


def _check_installed(arguments: argparse.Namespace) -> int:
    if arguments.ops or arguments.recordings:
        raise OpBuildError("--installed checks packages, and takes no op or recording", fix="run the two apart")
    if hooking.is_in_a_tools_environment() and (python := hooking.users_python()):
        announce(f"opbuild is installed as a tool, so the packages of {python} are checked")
        words = [f"--{name}" for name in ("installed", "fix", "json") if getattr(arguments, name)]
        words += [f"--cuda-arch={each}" for each in arguments.cuda_arch]
        return become(hooking.call_in(python, "cli.main", "run", "doctor", *words), hooking.environment())
    torch = torch_build.probe()
    if os.path.abspath(sys.path[0]) == os.getcwd():  # `python -m` adds the working directory, which is not installed
        del sys.path[0]
    named = named_gpus.for_this_torch(arguments.cuda_arch)
    verdicts = checker.of_installed(named)
    if arguments.fix:
        _fix(verdicts, named)
        verdicts = checker.of_installed(named)
    has_fixed_all = not (arguments.fix and any(map(_needs_a_build, verdicts)))
    has_unchecked_gpu_code = any(verdict.gpu_code for verdict in verdicts) and not stamp.gpus_for(named).devices
    torch_problem = _why_torch_cannot_run(named)
    report = {
        "report_format": 1,
        "ok": has_fixed_all and not torch_problem and not any(verdict.faults for verdict in verdicts),
        "torch": torch.version,
        "torch_problem": torch_problem or None,
        "packages": [_package_fields(verdict, named) for verdict in verdicts],
        "not_seen": [*_NEVER_SEEN, *(["whether GPU code fits: no GPU is visible"] if has_unchecked_gpu_code else [])],
    }
    (output.print_json if arguments.json else _print_installed)(report)
    return 0 if report["ok"] else 1


def main(arguments: argparse.Namespace) -> int:
    if arguments.installed:
        return _check_installed(arguments)
    if arguments.fix or arguments.cuda_arch:
        raise OpBuildError("--fix and --cuda-arch concern installed packages", fix="add --installed")
    recorded = wanted.recorded_in(map(settings.as_path, arguments.recordings))
    report = _without_home(doctor_report.gather([*map(wanted.named, arguments.ops), *recorded]))
    if arguments.json:
        output.print_json(report)
    else:
        output.print_rows(_machine_rows(report), indent=0, width=11)
        for name, op in report["ops"].items():
            _print_op(name, op)
        if report["deepspeed_ops"]:
            print("\nDeepSpeed's other ops, which were not built:")
            output.print_table([("", name, lack or "lacks no tool") for name, lack in report["deepspeed_ops"].items()])
        print("\n`opbuild doctor --installed` checks the packages that were built under pip.")
    return 0 if report["ok"] else 1
