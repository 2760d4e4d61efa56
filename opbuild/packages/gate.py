"""Decides whether pip may install a set of wheels, and reports the outcome. Only pip changes the environment."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.base import settings
from opbuild.base.system import scratch
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, named_gpus, outcome, pip_torch
from opbuild.packages.channel import Channel, Destination, InstallRequest
from opbuild.packages.check import scanning
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.check.verdict import Verdict


class Gate:
    """The state of one `opbuild pip` command. Its temporary folder is removed when `stack` closes.

    Most commands have nothing to do with torch, so the checker is imported only when a wheel may hold ops.
    """

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.errors: list[OpBuildError] = []
        self.checks_afterwards = False
        self._channel = Channel(stack.enter_context(scratch.private_folder()))
        self._relay = self._channel.keep_relaying(stack)
        self._variables, self._place, self._checks = hooking.without_run(settings.environment()), "", False
        self._verdicts: dict[str, Verdict] = {}  # by name, for the packages that pip is about to install
        self._built: Collection[str] = ()  # the names of the packages that this command has built
        self._refused_wheels: dict[str, OpBuildError] = {}  # why each prebuilt wheel was refused, by name
        self._warnings: list[str] = []
        self._has_passed = False
        self._new_torch = ""  # the version that this command has installed ahead of the other packages

    def start(
        self, options: hooking.Options, *, checks: bool, fetches_requirements: bool, has_constraints: bool
    ) -> None:
        """Pass the options on to the builds that pip will start."""
        options = options.within_run()
        self._typed_archs, self._checks = options.cuda_arch, checks and not options.no_check
        named_gpus.parse(self._typed_archs)
        self._channel.request = InstallRequest(str(settings.as_path(".")), (), fetches_requirements, has_constraints)
        self._place, variables = f"the environment {sys.prefix}", hooking.for_an_installer(self._channel.folder)
        os.environ.clear()
        os.environ.update(variables)

    def settle_torch(self) -> None:
        """Read --cuda-arch, now that the installed torch is the one to build for."""
        self._channel.request = self._channel.request._replace(cuda_archs=named_gpus.for_this_torch(self._typed_archs))

    def note_new_torch(self, version: str) -> None:
        self._new_torch = version
        self._relay().failures.clear()  # those builds had the old torch
        torch_build.probe.cache_clear()
        importlib.invalidate_caches()

    def go_on_without_torch(self, *, builds: bool, installs_torch: bool) -> None:
        """Let pip go on by itself, as there is no torch to build for or to check against."""
        self._has_passed = True
        if builds and installs_torch:
            self.check_afterwards("torch was not installed when pip built its packages")

    def suspect_the_lack_of_torch(self) -> None:
        fix = "if a build wants torch, install torch first, or name it in this command"
        self._channel.suspect(OpBuildError("pip has built without torch", found="no torch is installed", fix=fix))

    def note_sources(self, urls: Mapping[str, str]) -> None:
        self._channel.request = self._channel.request._replace(source_urls=urls)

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

    def check_nothing(self, reason: str) -> None:
        self._checks, self._channel.request = False, self._channel.request._replace(destination=None)
        announce(f"{reason}, so nothing is checked")

    def may_reuse(self, name: str, wheel: Path) -> bool:
        """Return whether a wheel from pip's cache can be used instead of building the package again."""
        if not scanning.may_have_ops(wheel):
            return True
        from opbuild.packages.check import stamp

        archs = self._channel.request.cuda_archs
        if reason := stamp.why_not_reusable(wheel, archs) if pip_torch.installed() else "may be for another torch":
            self._channel.say(f"pip's cached wheel of {name} {reason}, so it is built again")
        return not reason

    def note_resolution(self, chosen: Collection[str], kept: Collection[str]) -> None:
        """Record the packages that pip has `chosen` to install. Warn of broken packages among the `kept` ones.

        A package is kept if the user has named it and the installed version already satisfies pip.
        """
        self._channel.request = request = self._channel.request._replace(is_only_package=len(chosen) == 1)
        self._relay().verdicts.clear()
        if request.destination and (self._new_torch or (suspects := scanning.installed_with_ops(kept))):
            from opbuild.packages.check import checker
            from opbuild.packages.rebuilding import Rebuild

            verdicts = checker.of_installed(request.cuda_archs, only=None if self._new_torch else suspects)
            broken = (each for each in verdicts if each.faults and each.package.name not in chosen)
            self._warnings = [
                f"{each.package} is installed already, and it {each.faults[0].cause.value};"
                f" mend it with `{Rebuild(each, request.cuda_archs).advice}`"
                for each in broken
            ]

    def has_a_faulty_build(self) -> bool:
        return any(verdict.faults for verdict in self._relay().verdicts.values())

    def check_wheels(self, wheels: Mapping[str, Path], prebuilt: Collection[str]) -> dict[str, str]:
        """Check the wheels that pip is about to install. Return the version of each refused package, by name."""
        request, self._built = self._channel.request, wheels.keys() - prebuilt
        # Each build has checked its own wheel. A clean result stands if the other wheels only add files.
        disturbing = scanning.not_only_adding(wheels) if len(wheels) > 1 and self._relay().verdicts else set()
        self._verdicts = {
            name: verdict
            for name, verdict in self._relay().verdicts.items()
            if request.is_only_package or not (verdict.faults or verdict.doubts or disturbing - {name})
        }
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

    def finish(self, status: int) -> None:
        """Print the outcome. If the check was not passed, restore the libraries that editable builds overwrote."""
        report = self._relay()
        if not self._has_passed:
            report.restore_checkouts()
        errors = [*report.errors(has_failed=bool(status)), *self.errors]
        errors = errors or (list(self._refused_wheels.values()) if status and not self._has_passed else [])
        package_lines = [
            outcome.line_about(verdict, report.built.get(name), self._place, is_new_wheel=name in self._built)
            for name, verdict in ({} if status else self._verdicts).items()
        ]
        for text in (*self._warnings, *(() if status else report.warnings), *package_lines):
            announce(text)
        if not status:
            ending = f"pip has run in {self._place}{'' if self._checks else ', with no check'}"
        elif self._has_passed:
            ending = f"pip has failed in {self._place}"
        elif self._new_torch:
            ending = f"torch {self._new_torch} is installed, and nothing else changed in {self._place}"
        else:
            ending = f"nothing changed in {self._place}"
        outcome.show_errors(errors, ending if self._place else "", has_failed=bool(status))
        if self._place and not (errors or package_lines):
            announce(ending)


def refuse_a_tool_environment() -> None:
    if hooking.is_in_a_tools_environment():
        fix = f"run `opbuild run -- {hooking.users_python() or 'ITS_PYTHON'} -m pip ...`, or `opbuild uv pip ...`"
        raise OpBuildError("opbuild would install into its own environment", found=f"{sys.prefix}, a tool's", fix=fix)
