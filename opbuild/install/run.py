"""Runs one command of pip's, checks what is new, and builds from source what does not fit."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence

from opbuild import settings
from opbuild.errors import OpBuildError, announce
from opbuild.install import backup, channel, installer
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
        del self._words[self._words.index(arguments.command, 1)]
        self._destination: Environment | WheelFolder
        if arguments.command == "wheel":
            assert arguments.destination
            self._destination = WheelFolder(arguments.destination, folder)
        else:
            self._destination = Environment(arguments.destination, folder)
            self._words += installer.torch_constraint(folder)
        old = self._destination.at_the_start if isinstance(self._destination, Environment) else []
        stamps = {str(package.folder): backup.stamp(package) for package in old}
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
            command = self._installer.command([*self._words, "--dry-run", "--color=never"])
            variables = self._variables() | {"UV_NO_PROGRESS": "1"}
            loud = [word for word in command if not re.fullmatch(r"-q+|--quiet", word)]
            names = re.findall(r"(?m)^ [-~] ([\w.-]+)", children.run(loud, variables, timeout=float("inf")).output)
            may_go = [package for package in self._destination.at_the_start if package.name in names]
        for package in may_go:
            self._destination.backup_of(package).keep(package)

    def _install(self, more_words: Sequence[str] = ()) -> tuple[int, list[Package], list[Verdict]]:
        """Return the installer's status, the new packages, and the verdicts on those that use torch."""
        command = self._installer.command([*self._words, *more_words])
        status = children.run_in_the_foreground(command, self._variables(), self._relay)
        new = self._destination.new_packages()
        for package in new:
            package.is_from_torchs_builder = package.name in self._report.built
        installed = [*new, *packages.in_folders(packages.environment_folders())]
        return status, new, self._checker.verdicts(new, installed)

    def _may_fit_if_built(self, verdict: Verdict) -> bool:
        """Return whether the package came as a ready wheel that is broken, or that a build for no GPU may have left."""
        package = verdict.package
        if package.is_from_torchs_builder or package.is_from_a_wheel_file or self._arguments.forbids_sources:
            return False
        return bool(verdict.faults or (self._gpus.devices and not verdict.gpu_code and not package.is_published))

    def _install_from_source(self, unfit: Sequence[Verdict]) -> tuple[int, list[Package], list[Verdict]]:
        more_words = ["--no-cache-dir"]
        for verdict in unfit:
            fault = verdict.faults[0] if verdict.faults else None
            why = f"{fault.cause.value} ({fault.evidence})" if fault else "has no GPU code"
            announce(f"the ready wheel of {verdict.package} {why}, so its source is tried")
            more_words += ["--no-binary", verdict.package.name] if fault else []
            self._destination.undo(verdict.package)
        self._channel.order = self._channel.order._replace(allows_downloads=False)
        status, new, verdicts = self._install(more_words)
        for verdict in unfit if status and not self._report.failures else ():
            if verdict.faults:
                self._errors.append(verdict.error("find a wheel for this torch, or its source; it is not installed"))
        return status, new, verdicts

    def _take_away_the_broken(self, new: Sequence[Package], verdicts: Sequence[Verdict]) -> list[Package]:
        """Return the packages that stay."""
        broken = {verdict.package: verdict for verdict in verdicts if verdict.faults}
        staying = []
        for package in new:
            if package in broken:
                self._errors.append(self._error_for(broken[package], self._destination.undo(package)))
            elif self._report.failures and self._has_lost_libraries(package):
                summary = f"{package} lacks libraries that it had; {self._destination.undo(package)}"
                self._errors.append(OpBuildError(summary, fix="mend the failure above, or uninstall it first"))
            else:
                staying.append(package)
        return staying

    def _has_lost_libraries(self, package: Package) -> bool:
        return len(package.op_libraries) < len(self._destination.backup_of(package).op_libraries)

    def _error_for(self, verdict: Verdict, state: str) -> OpBuildError:
        if not verdict.package.is_from_torchs_builder:
            return verdict.error(f"install it from its source, or from a wheel for this torch; {state}")
        evidence = [fault.evidence for fault in verdict.faults]
        fix = verdict.faults[0].fix_after_a_build
        return OpBuildError(f"{verdict.package} was built, but cannot run here; {state}", found=evidence, fix=fix)

    def _line_about(self, package: Package, verdict: Verdict | None) -> str:
        count, built = len(package.op_libraries), self._report.built.get(package.name)
        libraries = f"{count} {'library' if count == 1 else 'libraries'}"
        gpus = gpu.label(verdict.gpu_code) if verdict and verdict.gpu_code else "the CPU"
        parts = [
            f"{package}: {'built' if built else 'took'} {libraries} for {gpus} and torch {torch_build.probe().version}"
        ]
        parts += [f"{built.reused} of {built.compiled + built.reused} objects from the cache"] if built else []
        parts += (verdict.doubts or ["checked"]) if verdict else []
        return "; ".join(parts)

    def _finish(self, status: int, staying: Sequence[Package], verdicts: Sequence[Verdict]) -> None:
        report, verdict_on = self._report, {verdict.package: verdict for verdict in verdicts}
        for text in () if status else report.warnings:
            announce(text)
        for package in staying:
            if package in verdict_on or package.is_from_torchs_builder:
                announce(self._line_about(package, verdict_on.get(package)))
        if report.failures and not status:
            announce("a setup.py has gone on after this failure, so its package lacks those ops:")
        for error in (*(report.failures or (report.suspicions if status else {})).values(), *self._errors):
            print(error, file=sys.stderr)

    def run(self) -> int:
        """Return the installer's exit status, or 1 if that is 0 and a package had to be taken away."""
        self._keep_what_may_go()
        status, new, verdicts = self._install()
        if not status and (unfit := list(filter(self._may_fit_if_built, verdicts))):
            status, new, verdicts = self._install_from_source(unfit)
        self._finish(status, self._take_away_the_broken(new, verdicts), verdicts)
        return status or int(bool(self._errors))
