"""opbuild prebuild"""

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
from opbuild.prebuild import entries, names, replay
from opbuild.prebuild.batch import Batch, Wanted
from opbuild.toolchain import cpu as cpu_probe


def _machines(arguments: argparse.Namespace) -> entries.Machines:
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
    return entries.Machines(targets, archs, arguments.portable)


def _wanted(arguments: argparse.Namespace, machines: entries.Machines) -> list[Wanted]:
    named = [names.wanted(name) for name in dict.fromkeys(arguments.ops)]
    recorded = replay.wanted_in(map(settings.as_path, arguments.recordings))
    of_deepspeed = (
        [op for op in names.all_deepspeeds_ops() if op.label not in arguments.ops] if arguments.deepspeed else []
    )
    needs_cuda = bool(machines.cuda_archs or (machines.portable and settings.text("TORCH_CUDA_ARCH_LIST")))
    return [*named, *recorded, *of_deepspeed] or names.ours(needs_cuda=needs_cuda)


def _reports(batch: Batch, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Do what the arguments ask, and describe each job."""
    jobs = [job for _, job in batch.jobs]
    wants_commands = arguments.dry_run or arguments.compile_commands is not None
    commands = [runner.commands_for(job.plan) if wants_commands else None for job in jobs]
    if arguments.compile_commands is not None:
        clangd.write_database(filter(None, commands), settings.as_path(arguments.compile_commands))
    planned = {"status": "planned", "path": None, "runs_on": None}
    reports = [fields | planned for fields in map(output.job_fields, jobs, commands)]
    if arguments.dry_run:
        return reports
    done = []
    for report, op in zip(
        reports, batch.run(settings.as_path(arguments.output) if arguments.output else None), strict=True
    ):
        if op:
            status = "built" if op.origin is Origin.BUILT else "already built"
            done.append(report | {"status": status, "path": str(op.info.path), "runs_on": op.manifest.runs_on.text})
    return done


def _print(reports: list[dict[str, Any]], batch: Batch) -> None:
    for report in reports:
        print(f"{report['op']} for {report['target']}: {report['status']}")
        rows = output.job_rows(report)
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
        batch = Batch(_wanted(arguments, machines), machines, keeps_going=keeps_going)
        reports = _reports(batch, arguments)
    if arguments.json:
        errors = {"left_out": batch.left_out, "failed": batch.failed}
        as_fields = {
            key: {op: output.error_fields(error) for op, error in each.items()} for key, each in errors.items()
        }
        output.print_json({"ops": reports, **as_fields})
    else:
        _print(reports, batch)
    return 1 if batch.failed else 0
