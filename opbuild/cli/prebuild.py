"""opbuild prebuild"""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from opbuild import prebuild
from opbuild.cli import output
from opbuild.errors import OpBuildError
from opbuild.probe import cpu as cpu_probe
from opbuild.targets import cpu, gpu


def _request(arguments: argparse.Namespace) -> prebuild.Request:
    names = re.findall(r"[^\s,;]+", " ".join(arguments.cpu_target or ()))
    targets = tuple(dict.fromkeys(cpu.parse(name, cpu_probe.probe().machine, "--cpu-target") for name in names))
    archs = gpu.parse_list(" ".join(arguments.cuda_arch or ()), "--cuda-arch")
    given = (arguments.cpu_target, arguments.cuda_arch, arguments.output)
    for option, raw, value in zip(
        ("--cpu-target", "--cuda-arch", "--output"), given, (targets, archs, given[2]), strict=True
    ):
        if raw is not None and not value:
            raise OpBuildError(f"{option} is empty", fix="give it a value, or leave it out")
    return prebuild.Request(tuple(arguments.ops), targets, archs, arguments.portable)


def main(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        jobs, left_out = prebuild.make_jobs(_request(arguments))
        reports = [output.job_fields(job) | {"status": "planned", "path": None} for job in jobs]
        if not arguments.dry_run:
            folder = Path(os.path.abspath(os.path.expanduser(arguments.output))) if arguments.output else None
            for report, (entry, built) in zip(reports, prebuild.run(jobs, folder), strict=True):
                report.update(status="built" if built else "already built", path=str(entry.library))
    if arguments.json:
        output.print_json({"ops": reports, "left_out": {op: output.error_fields(e) for op, e in left_out.items()}})
        return 0
    for report in reports:
        print(f"{report['op']} for {report['target']}: {report['status']}")
        rows = output.job_rows(report)
        output.print_rows(
            rows if arguments.dry_run else [*(r for r in rows if r[0] == "why"), ("path", str(report["path"]))]
        )
    for op, error in left_out.items():
        print(f"{op}: left out", *str(error).splitlines()[1:], sep="\n")
    return 0
