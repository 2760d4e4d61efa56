"""Examines an environment after uv has run. This code runs in that environment's Python, beside its torch."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError, announce
from opbuild.packages import channel, named_gpus, outcome
from opbuild.packages.channel import Destination, Report
from opbuild.packages.check import scanning, stamp
from opbuild.packages.check.package import Package, first_of_each_name, turns_to_rebuild


def _report() -> Report:
    channel.of_this_process().relay_to(report := Report(prints_notes=False))
    return report


def _why_stale(package: Package, named: Sequence[CudaArch], *, is_from_the_cache: bool, has_new_torch: bool) -> str:
    """Return why a package that uv has built, now or earlier, must be built again; or ""."""
    if package.stamp:
        return package.stamp.why_not_reusable(named) if is_from_the_cache else package.stamp.why_outdated(named)
    is_doubtful = (is_from_the_cache or has_new_torch) and scanning.installed_with_ops([package.name])
    return stamp.UNSTAMPED if is_doubtful and package.op_libraries else ""


def find_stale(facts_as_json: str) -> None:
    """Write to stale.json the packages to build again, each with the fields of `session._Stale`."""
    facts, ours, built = json.loads(facts_as_json), channel.of_this_process(), _report().wheels
    try:
        named = named_gpus.for_this_torch(ours.request.typed_archs)
    except OpBuildError:  # `check` reports it
        return
    stale, installed = {}, first_of_each_name(facts["other_folders"] or sys.path)
    for name, package in installed.items():
        if not package.is_built_by_uv or (name in built and not package.stamp):
            continue
        is_from_the_cache = name in facts["new"] and name not in built
        if built.get(name):
            stale[name] = ["was built before torch was installed, and rebuilds on import", ""]
        elif reason := _why_stale(
            package, named, is_from_the_cache=is_from_the_cache, has_new_torch=facts["has_new_torch"]
        ):
            stale[name] = [reason, package.stamp.gpus_to_keep(named) if package.stamp else ""]
    described = {name: [*stale[name], turn] for name, turn in turns_to_rebuild(stale, installed).items()}
    (ours.folder / "stale.json").write_text(json.dumps(described))


def _mend(package: Package, *, is_project: bool) -> str:
    """Return the advice for a broken package that this command has not built."""
    if package.is_built_by_uv:
        return "run `opbuild doctor --installed --fix`"
    option = f"--no-binary{'-package' if is_project else ''} {package.name} --reinstall-package {package.name}"
    return f"use a release for this torch, or build its source: run this command with `{option}`"


def _check(facts_as_json: str) -> int:
    facts, request, report = json.loads(facts_as_json), channel.of_this_process().request, _report()
    named = named_gpus.for_this_torch(request.typed_archs)
    installed = first_of_each_name(facts["other_folders"] or sys.path)
    suspects = scanning.installed_with_ops(installed if facts["has_new_torch"] else facts["new"])
    if request.no_check or not suspects:
        return 0
    from opbuild.packages.check import checker

    place = ", from ".join([*facts["other_folders"][:1], f"the environment {sys.prefix}"])
    verdicts = checker.of_new(suspects, request._replace(cuda_archs=named, destination=Destination.of_this_python()))
    errors = []
    for verdict in verdicts:
        name = verdict.package.name
        if verdict.faults:
            error = verdict.refusal(was_built=name in report.wheels)
            fix = error.fix if name in report.wheels else _mend(installed[name], is_project=facts["is_project"])
            errors.append(OpBuildError(error.summary, error.needed, error.found, fix))
        elif name in facts["new"] or verdict.may_be_stale:
            announce(outcome.line_about(verdict, report.built.get(name), place, is_new_wheel=name in report.wheels))
    outcome.show_errors(errors, f"it is installed in {place}, as uv cannot be stopped before that", has_failed=True)
    return int(bool(errors))


def check(facts_as_json: str) -> int:
    """Print a line for each new package that has ops, and return 1 if any cannot work. A new torch makes all new."""
    try:
        return _check(facts_as_json)
    except OpBuildError as error:
        outcome.show_errors([error], has_failed=True)
        return 1
