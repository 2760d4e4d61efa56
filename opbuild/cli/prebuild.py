"""opbuild prebuild"""

from __future__ import annotations

import argparse
import re

from opbuild import settings
from opbuild.cli import op_names, output
from opbuild.compile import clangd
from opbuild.compile.adapter import runner
from opbuild.errors import OpBuildError
from opbuild.jit import prebuild
from opbuild.kernels.definitions import BUILT_IN
from opbuild.probe import cpu as cpu_probe
from opbuild.store.layout import Origin
from opbuild.targets import cpu, gpu


def _request(arguments: argparse.Namespace) -> prebuild.Request:
    names = re.findall(r"[^\s,;]+", " ".join(arguments.cpu_target or ()))
    targets = tuple(dict.fromkeys(cpu.parse(name, cpu_probe.probe().machine, "--cpu-target") for name in names))
    archs = gpu.parse_list(" ".join(arguments.cuda_arch or ()), "--cuda-arch")
    options = {
        "--cpu-target": (arguments.cpu_target, targets),
        "--cuda-arch": (arguments.cuda_arch, archs),
        "--output": (arguments.output, arguments.output),
    }
    for option, (typed, value) in options.items():
        if typed is not None and not value:
            raise OpBuildError(f"{option} is empty", fix="give it a value, or leave it out")
    ops = tuple(map(op_names.definition_named, dict.fromkeys(arguments.ops)))
    return prebuild.Request(ops or tuple(BUILT_IN.values()), targets, archs, arguments.portable, are_named=bool(ops))


def main(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        jobs, left_out = prebuild.make_jobs(_request(arguments))
        wants_commands = arguments.dry_run or arguments.compile_commands is not None
        commands = [runner.commands_for(job.plan) if wants_commands else None for job in jobs]
        if arguments.compile_commands is not None:
            clangd.write_database(filter(None, commands), settings.as_path(arguments.compile_commands))
        reports = [fields | {"status": "planned", "path": None} for fields in map(output.job_fields, jobs, commands)]
        if not arguments.dry_run:
            folder = settings.as_path(arguments.output) if arguments.output else None
            for report, op in zip(reports, prebuild.run(jobs, folder), strict=True):
                report.update(status="built" if op.origin is Origin.BUILT else "already built", path=str(op.info.path))
    if arguments.json:
        output.print_json(
            {"ops": reports, "left_out": {name: output.error_fields(error) for name, error in left_out.items()}}
        )
        return 0
    for report in reports:
        print(f"{report['op']} for {report['target']}: {report['status']}")
        rows = output.job_rows(report)
        if not arguments.dry_run:
            rows = [*((label, text) for label, text in rows if label == "why"), ("path", str(report["path"]))]
        output.print_rows(rows)
    for name, error in left_out.items():
        print(f"{name}: left out", *str(error).splitlines()[1:], sep="\n")
    return 0
