"""Decides whether pip may install a set of wheels, and reports the outcome. Only pip changes the environment."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.base import settings
from opbuild.base.system import scratch
from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError, announce
from opbuild.packages import channel, hooking
from opbuild.packages.channel import Channel, Destination, InstallRequest, Report
from opbuild.packages.check import scanning
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.check.verdict import Verdict

_POLL_INTERVAL = 0.05  # seconds between polls for messages from the builds


def _cuda_archs(lists: Sequence[str]) -> tuple[gpu.CudaArch, ...]:
    """Parse the values of --cuda-arch. `native` stands for the visible GPUs."""
    if not all(text.strip(" ,;") for text in lists):
        raise OpBuildError("--cuda-arch is empty", fix="give it a list such as 9.0, or native; or leave it out")
    listed, wants_native = re.subn(r"(?i)\bnative\b", "", " ".join(lists))
    archs, torch = gpu.parse_list(listed, "--cuda-arch"), torch_build.probe()
    if lists and not torch.cuda:
        fix = "install a CUDA build of torch first, or leave the option out"
        raise OpBuildError("--cuda-arch cannot be met", "a CUDA build of torch", f"torch {torch.version}", fix)
    if wants_native:
        from opbuild.toolchain.cuda import gpu as gpu_probe

        if not (gpus := gpu_probe.probe()).devices:
            raise OpBuildError("--cuda-arch native cannot be met", "a GPU", str(gpus), "name the GPUs, as 9.0 does")
        archs += tuple(map(gpu.CudaArch, gpu.within_reach(gpus, torch.cuda or (0, 0)).capabilities))
    return gpu.merged(archs)


class Gate:
    """The state of one `opbuild pip` command. Its temporary folder is removed when `stack` closes.

    Most commands have nothing to do with torch, so the checker is imported only when a wheel may hold ops.
    """

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.errors: list[OpBuildError] = []
        self.checks_afterwards = False
        self._channel, self._report = Channel(stack.enter_context(scratch.private_folder())), Report()
        self._variables, self._place, self._checks = settings.environment(), "", False
        self._verdicts: dict[str, Verdict] = {}  # by name, for the packages that pip is about to install
        self._built: Collection[str] = ()  # the names of the packages that this command has built
        self._refused_wheels: dict[str, OpBuildError] = {}  # why each prebuilt wheel was refused, by name
        self._warnings: list[str] = []
        self._has_passed, self._relaying, self._is_over = False, threading.Lock(), threading.Event()
        stack.callback(self._is_over.set)

    def _relay(self) -> Report:
        with self._relaying:
            self._channel.relay_to(self._report)
        return self._report

    def _keep_relaying(self) -> None:
        while not self._is_over.wait(_POLL_INTERVAL):
            self._relay()

    def start(
        self, cuda_archs: Sequence[str], *, checks: bool, fetches_requirements: bool, has_constraints: bool
    ) -> None:
        """Pass the options on to the builds that pip will start, and begin to relay the builds' messages."""
        cwd, archs = str(settings.as_path(".")), _cuda_archs(cuda_archs)
        self._channel.request = InstallRequest(cwd, archs, fetches_requirements, has_constraints)
        self._checks, self._place = checks, f"the environment {sys.prefix}"
        settings.export(**hooking.environment() | {channel.VARIABLE: str(self._channel.folder)})
        threading.Thread(target=self._keep_relaying, daemon=True).start()

    def set_destination(
        self, prefix: Path, packages: Path, wheel_folder: str | None, index_options: bytes, *, keeps_old_folders: bool
    ) -> None:
        """Record where pip will install the packages, and pip's options for finding them."""
        if wheel_folder or prefix != Path(sys.prefix):
            self._place = f"{wheel_folder or prefix}, from the environment {sys.prefix}"
        place = Destination(prefix, packages, tuple(sys.path), self._variables, keeps_old_folders)
        request = self._channel.request._replace(index_options=index_options)
        self._channel.request = request._replace(destination=place) if self._checks else request

    def check_afterwards(self, reason: str) -> None:
        """Let pip go on unchecked. Ask for a later `doctor --installed` if it installs into this environment."""
        self.checks_afterwards = self._checks = self._checks and self._place == f"the environment {sys.prefix}"
        self._has_passed = True
        announce(f"{reason}, so {'the doctor checks afterwards' if self._checks else 'nothing is checked'}")

    def may_reuse(self, name: str, wheel: Path) -> bool:
        """Return whether a wheel from pip's cache can be used instead of building the package again."""
        if not scanning.may_have_ops(wheel):
            return True
        from opbuild.packages.check import stamp

        if reason := stamp.why_not_reusable(wheel, self._channel.request.cuda_archs):
            self._channel.say(f"pip's cached wheel of {name} {reason}, so it is built again")
        return not reason

    def note_resolution(self, chosen: Collection[str], kept: Collection[str]) -> None:
        """Record the packages that pip has `chosen` to install. Warn of broken packages among the `kept` ones.

        A package is kept if the user has named it and the installed version already satisfies pip.
        """
        self._channel.request = request = self._channel.request._replace(is_only_package=len(chosen) == 1)
        self._relay().verdicts.clear()
        if request.destination and (suspects := scanning.installed_with_ops(kept)):
            from opbuild.packages.check import checker

            broken = (each for each in checker.of_installed(request.cuda_archs, only=suspects) if each.faults)
            self._warnings = [
                f"{each.package} is installed already, and it {each.faults[0].cause.value}; mend it with `{each.fix}`"
                for each in broken
            ]

    def has_a_faulty_build(self) -> bool:
        return any(verdict.faults for verdict in self._relay().verdicts.values())

    def check_wheels(self, wheels: Mapping[str, Path], prebuilt: Collection[str]) -> dict[str, str]:
        """Check the wheels that pip is about to install. Return the version of each refused package, by name."""
        request, self._built = self._channel.request, wheels.keys() - prebuilt
        self._verdicts = dict(self._relay().verdicts) if request.is_only_package else {}
        unchecked = [wheel for name, wheel in wheels.items() if name not in self._verdicts]
        if request.destination and (suspects := list(filter(scanning.may_have_ops, unchecked))):
            from opbuild.packages.check import checker

            verdicts = checker.of_wheels(suspects, list(wheels.values()), request)
            self._verdicts |= {each.package.name: each for each in verdicts}
        refused = {name: each.package.release for name, each in self._verdicts.items() if each.faults}
        self._has_passed = not refused
        return refused

    def refusal(self, name: str) -> OpBuildError:
        return self._verdicts[name].refusal(was_built=name in self._built)

    def announce_source_builds(self, names: Collection[str]) -> None:
        for name in names:
            package, fault = self._verdicts[name].package, self._verdicts[name].faults[0]
            announce(f"the ready wheel of {package} {fault.cause.value} ({fault.evidence}), so its source is used")
            self._refused_wheels[name] = self.refusal(name)

    def _line_about(self, name: str, verdict: Verdict) -> str:
        count, built = len(verdict.package.op_libraries), self._report.built.get(name)
        was_built = built or (name in self._built and verdict.package.stamp)
        origin = "built" if was_built else "used a prebuilt wheel with"
        target = f"{gpu.label(verdict.gpu_code) or 'the CPU'} and torch {torch_build.probe().version}"
        parts = [f"{origin} {count} {'library' if count == 1 else 'libraries'} for {target}, in {self._place}"]
        parts += [f"{built.reused} of {built.compiled + built.reused} objects from the cache"] if built else []
        return f"{verdict.package}: {'; '.join([*parts, *(verdict.doubts or ['checked'])])}"

    def finish(self, status: int) -> None:
        """Print the outcome. If the check was not passed, restore the libraries that editable builds overwrote."""
        report = self._relay()
        for library, old in () if self._has_passed else report.replaced.items():
            shutil.move(old, library)
        errors = [*report.errors(has_failed=bool(status)), *self.errors]
        errors = errors or (list(self._refused_wheels.values()) if status and not self._has_passed else [])
        package_lines = [] if status else [self._line_about(*each) for each in self._verdicts.items()]
        for text in (*self._warnings, *(() if status else report.warnings), *package_lines):
            announce(text)
        if errors and not status:
            announce("a setup.py has gone on after this failure, so its package lacks those ops:")
        if status:
            ending = f"pip has failed in {self._place}" if self._has_passed else f"nothing changed in {self._place}"
        else:
            ending = f"pip has run in {self._place}{'' if self._checks else ', with no check'}"
        for error in errors:
            last_row = f"\n  result  {ending}" if error is errors[-1] and self._place else ""
            announce(str(error).removeprefix("opbuild: ") + last_row)
        if self._place and not (errors or package_lines):
            announce(ending)


def refuse_a_tool_environment() -> None:
    """Raise if opbuild runs from an environment of `uv tool`, uvx or pipx that the user has not activated."""
    marks = (os.path.join(sys.prefix, name) for name in ("uv-receipt.toml", "pipx_metadata.json"))
    is_a_tool = any(map(os.path.exists, marks)) or Path(sys.prefix).parent.name.startswith("archive-v")  # from uvx
    active = settings.text("VIRTUAL_ENV") or settings.text("CONDA_PREFIX")
    if is_a_tool and os.path.realpath(active or "/") != os.path.realpath(sys.prefix):
        python = os.path.join(active, "bin", "python") if active else "ITS_PYTHON"
        fix = f"install opbuild in {active or 'your environment'}, beside its torch, and run `{python} -m opbuild pip`"
        raise OpBuildError("opbuild would install into its own environment", found=f"{sys.prefix}, a tool's", fix=fix)
