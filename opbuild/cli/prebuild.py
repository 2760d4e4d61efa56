"""Implements `opbuild prebuild`."""

from __future__ import annotations

import argparse
import re
from typing import Any

from opbuild.base import settings
from opbuild.base.targets import cpu, gpu
from opbuild.cache.store.layout import Origin
from opbuild.cli import output
from opbuild.errors import OpBuildError
from opbuild.jit.building import clangd, runner
from opbuild.prebuild import wanted
from opbuild.prebuild.batch import Batch, Machines
from opbuild.toolchain import cpu as cpu_probe


def _machines(arguments: argparse.Namespace) -> Machines:
    listed = re.findall(r"[^\s,;]+", " ".join(arguments.cpu_target or ()))
    targets = tuple(dict.fromkeys(cpu.parse(name, cpu_probe.probe().machine, "--cpu-target") for name in listed))
    archs = gpu.parse_list(" ".join(arguments.cuda_arch or ()), "--cuda-arch")
    options = {
        "--cpu-target": (arguments.cpu_target, targets),
        "--cuda-arch": (arguments.cuda_arch, archs),
        "--output": (arguments.output, arguments.output),
    }
    for option, (typed, value) in options.items():
        if typed is not None and not value:
            raise OpBuildError(f"{option} is empty", fix="give it a value, or leave it out")
    return Machines(targets, archs, portable=arguments.portable)


def _ops(arguments: argparse.Namespace, machines: Machines) -> list[wanted.WantedOp]:
    ops = [wanted.named(name) for name in dict.fromkeys(arguments.ops)]
    ops += wanted.recorded_in(map(settings.as_path, arguments.recordings))
    ops += wanted.all_of_deepspeed(except_for=arguments.ops) if arguments.deepspeed else []
    needs_cuda = bool(machines.cuda_archs or (machines.portable and settings.text("TORCH_CUDA_ARCH_LIST")))
    return ops or wanted.built_in(needs_cuda=needs_cuda)


def _build_and_report(batch: Batch, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Build the batch, unless this is a dry run, and return a report for each entry that did not fail."""
    entries = [planned for _, planned in batch.entries]
    wants_commands = arguments.dry_run or arguments.compile_commands is not None
    commands = [runner.commands_for(planned.plan) if wants_commands else None for planned in entries]
    if arguments.compile_commands is not None:
        clangd.write_database(filter(None, commands), settings.as_path(arguments.compile_commands))
    plans = list(map(output.plan_fields, entries, commands))
    if arguments.dry_run:
        return [plan | {"status": "planned", "path": None, "runs_on": None} for plan in plans]
    reports, folder = [], settings.as_path(arguments.output) if arguments.output else None
    for plan, op in zip(plans, batch.run(folder), strict=True):
        if op:
            status = "built" if op.origin is Origin.BUILT else "already built"
            reports.append(plan | {"status": status, "path": str(op.info.path), "runs_on": op.manifest.runs_on.text})
    return reports


def _print(reports: list[dict[str, Any]], batch: Batch) -> None:
    for report in reports:
        print(f"{report['op']} for {report['target']}: {report['status']}")
        rows = output.plan_rows(report)
        if report["path"]:
            rows = [*(row for row in rows if row[0] == "why"), ("serves", report["runs_on"]), ("path", report["path"])]
        output.print_rows(rows)
    for label, error in batch.left_out.items():
        print(f"{label}: left out", *str(error).splitlines()[1:], sep="\n")
    for label, error in batch.failed.items():
        print(f"{label}: FAILED: {str(error).removeprefix('opbuild: ')}")


def main(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        machines = _machines(arguments)
        keeps_going = bool(arguments.recordings or arguments.deepspeed)
        batch = Batch(_ops(arguments, machines), machines, keeps_going=keeps_going)
        reports = _build_and_report(batch, arguments)
    if arguments.json:
        output.print_json({"ops": reports, "left_out": batch.left_out, "failed": batch.failed})
    else:
        _print(reports, batch)
    return 1 if batch.failed else 0
