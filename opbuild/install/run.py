"""Runs one command of pip's, checks what is new, and builds from source what does not fit."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opbuild import settings
from opbuild.errors import OpBuildError, announce
from opbuild.install import backup, channel, installer, ready_wheels
from opbuild.install.arguments import Arguments
from opbuild.install.channel import Channel, Order, Report
from opbuild.install.destinations import Environment, WheelFolder
from opbuild.installed import check, packages
from opbuild.installed.check import Verdict
from opbuild.installed.packages import Package
from opbuild.system import children, hooking, scratch
from opbuild.targets import gpu
from opbuild.targets.gpu import CudaArch, Gpus
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe

_FOR_INSTALLERS = {
    "PIP_USE_PEP517": "1",  # or an old pip runs a bare setup.py itself, and no backend starts
    "UV_CONCURRENT_BUILDS": "1",  # each build takes all the cores, and counts on all the memory
}
_MAY_REPLACE_TORCH = re.compile(r"--force-reinstall|--reinstall|--ignore-installed|-I|torch(?![\w.-]).*")


class Attempt(NamedTuple):
    """What came of one run of the installer."""

    status: int
    new: list[Package]
    verdicts: Mapping[Package, Verdict]  # on those that use torch


class Installation:
    """One command. Its private folder and its child processes last as long as `stack`."""

    def __init__(self, arguments: Arguments, cuda_archs: tuple[CudaArch, ...], stack: contextlib.ExitStack) -> None:
        folder = stack.enter_context(scratch.private_folder())
        self._arguments, self._installer = arguments, installer.find()
        self._channel, self._report = Channel(folder), Report()
        self._gpus = gpu.named(cuda_archs) if cuda_archs else gpu_probe.probe() if torch_build.probe().cuda else Gpus()
        self._checker = check.Checker(self._gpus, stack)
        self._errors: list[OpBuildError] = []
        self._words = [arguments.command, *arguments.words, "--no-build-isolation"]
        self._destination: Environment | WheelFolder
        stamps = {}
        if arguments.command == "wheel":
            assert arguments.destination
            self._destination = WheelFolder(arguments.destination, folder)
        else:
            self._destination = Environment(arguments.destination, folder)
            self._words += installer.torch_constraint(folder, any_variant=bool(arguments.destination))
            stamps = {str(package.folder): backup.stamp(package) for package in self._destination.at_the_start}
        self._channel.order = Order(str(settings.as_path(".")), arguments.index_options, cuda_archs, installed=stamps)

    def _variables(self) -> dict[str, str]:
        return _FOR_INSTALLERS | hooking.environment() | {channel.VARIABLE: str(self._channel.folder)}

    def _relay(self) -> None:
        for kind, value in self._channel.new_events():
            if kind == "note" and sys.stderr.isatty():
                sys.stderr.write("\r\x1b[K")  # pip's spinner may be on this line
            self._report.take(kind, value)
            if kind == "built" and not self._report.failures:
                self._checker.warm_up()

    def _keep_what_may_go(self) -> None:
        """Back up what pip removes without reading its RECORD, and what uv removes, in which no code of ours runs."""
        if isinstance(self._destination, WheelFolder):
            self._destination.keep_old_wheels()
            return
        may_go = self._destination.at_the_start if self._arguments.destination else []
        if self._installer.uv and not may_go:
            loud = [word for word in self._words if not re.fullmatch(r"-q+|--quiet", word)]
            command = self._installer.command([*loud, "--dry-run", "--color=never"])
            names = re.findall(
                r"(?m)^ [-~] ([\w.-]+)", children.run(command, self._variables(), timeout=math.inf).output
            )
            may_go = [package for package in self._destination.at_the_start if package.name in names]
        for package in may_go:
            self._destination.backup_of(package).keep(package)

    def _attempt(self, more_words: Sequence[str] = ()) -> Attempt:
        command = self._installer.command([*self._words, *more_words])
        try:
            status = children.run_in_the_foreground(command, self._variables(), self._relay)
        finally:
            ready_wheels.note_builds(self._report.built, self._report.incomplete, torch_build.probe().version)
        new = self._destination.new_packages()
        for package in new:
            package.is_from_torchs_builder = package.name in self._report.built
        verdicts = self._checker.verdicts(new, [*new, *packages.in_folders(packages.environment_folders())])
        return Attempt(status, new, {verdict.package: verdict for verdict in verdicts})

    def _came_ready(self, package: Package, verdict: Verdict | None) -> bool:
        """Return whether the wheel may be one that was not compiled in this command."""
        has_run_its_script = package.name in self._report.incomplete or package.is_from_a_folder
        may_be_downloaded = bool(verdict and verdict.faults)
        return not package.is_from_torchs_builder and (may_be_downloaded or not has_run_its_script)

    def _again_from_source(self, first: Attempt) -> Attempt:
        """Return a second attempt if a ready wheel of the first may be worse than a build, and else the first."""
        unfit, refused, more_words = [], [], ["--no-cache-dir"]
        for package in () if first.status or self._arguments.forbids_sources else first.new:
            verdict = first.verdicts.get(package)
            if not self._came_ready(package, verdict):
                continue
            if why := ready_wheels.why_unfit(package, verdict, self._gpus):
                announce(f"the ready wheel of {package} {why}, so its source is tried")
                unfit.append(package)
            if why and verdict and verdict.faults:
                more_words += ["--no-binary", package.name]
                refused.append(verdict.error("find a wheel for this torch, or its source; it is not installed"))
        if not unfit:
            return first
        for package in unfit:
            self._destination.undo(package)
        self._channel.order = self._channel.order._replace(allows_downloads=False)
        second = self._attempt(more_words)
        if second.status and not self._report.failures:
            self._errors += refused
        return second

    def _has_lost_libraries(self, package: Package) -> bool:
        had = self._destination.backup_of(package).op_libraries if self._report.failures else []
        return len(package.op_libraries) < len(had)

    def _take_away_the_broken(self, attempt: Attempt) -> list[Package]:
        """Return the packages that stay. If an old one comes back, so does all that it was installed with."""
        faulty = {package: verdict for package, verdict in attempt.verdicts.items() if verdict.faults}
        broken = [package for package in attempt.new if package in faulty or self._has_lost_libraries(package)]
        is_in_environment = isinstance(self._destination, Environment)
        restores_any = self._errors or any(self._destination.backup_of(package).exists for package in broken)
        going = attempt.new if is_in_environment and restores_any else broken
        for package in going:
            state = self._destination.undo(package)
            if package in faulty:
                self._errors.append(_error_for(faulty[package], state))
            elif package in broken:
                fix = "mend the failure above, or uninstall it first"
                self._errors.append(OpBuildError(f"{package} lacks libraries that it had; {state}", fix=fix))
            else:
                announce(f"{package} came with a broken package; {state}")
        return [package for package in attempt.new if package not in going]

    def _line_about(self, package: Package, verdict: Verdict | None) -> str:
        count, built = len(package.op_libraries), self._report.built.get(package.name)
        libraries = f"{count} {'library' if count == 1 else 'libraries'}"
        gpus = gpu.label(verdict.gpu_code) if verdict and verdict.gpu_code else "the CPU"
        parts = [f"{'built' if built else 'took'} {libraries} for {gpus} and torch {torch_build.probe().version}"]
        parts += [f"{built.reused} of {built.compiled + built.reused} objects from the cache"] if built else []
        failed = self._checker.failed_imports(package) if built and verdict else []
        parts += ([*verdict.doubts, *(f"but {text}" for text in failed)] or ["checked"]) if verdict else []
        return f"{package}: {'; '.join(parts)}"

    def _finish(self, attempt: Attempt, staying: Sequence[Package]) -> None:
        report, status = self._report, attempt.status
        for text in () if status else report.warnings:
            announce(text)
        for package in staying:
            if package in attempt.verdicts or package.is_from_torchs_builder:
                announce(self._line_about(package, attempt.verdicts.get(package)))
        if report.failures and not status:
            announce("a setup.py has gone on after this failure, so its package lacks those ops:")
        errors = [*(report.failures or (report.suspicions if status else {})).values(), *self._errors]
        if status and not errors and any(map(_MAY_REPLACE_TORCH.fullmatch, self._arguments.words)):
            announce("the installed torch is never replaced here; change it with pip itself, or give --no-deps")
        for error in errors:
            announce(str(error).removeprefix("opbuild: "))

    def run(self) -> int:
        """Return the installer's exit status, or 1 if that is 0 and a package had to be taken away."""
        self._keep_what_may_go()
        attempt = self._again_from_source(self._attempt())
        self._finish(attempt, self._take_away_the_broken(attempt))
        return attempt.status or int(bool(self._errors))


def _error_for(verdict: Verdict, state: str) -> OpBuildError:
    if not verdict.package.is_from_torchs_builder:
        return verdict.error(f"install it from its source, or from a wheel for this torch; {state}")
    evidence, fix = [fault.evidence for fault in verdict.faults], verdict.faults[0].fix_after_a_build
    return OpBuildError(f"{verdict.package} was built, but cannot run here; {state}", found=evidence, fix=fix)
