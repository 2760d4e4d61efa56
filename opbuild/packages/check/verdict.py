"""Decides from the results of trial imports and library loads whether one package works here."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import elf
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Gpus
from opbuild.errors import OpBuildError, shorten
from opbuild.packages import project
from opbuild.packages.check import machine_code
from opbuild.packages.check.causes import Cause, Finding, explain
from opbuild.packages.check.package import Package, module_defined_by
from opbuild.packages.check.preview import Import
from opbuild.toolchain import cpu, torch_build

_LACKS_THE_DRIVER = re.compile(r"lib(?:cuda|nvidia-\w+)\.so")
_USES_CUDA = re.compile(r"libcudart|_cuda\.so|__cudaRegisterFatBinary")


class Evidence(NamedTuple):
    """The results of importing one package and of opening its libraries."""

    complaints: Mapping[Path, str]  # the dynamic loader's error for each op library; empty if the library opens
    absent: Sequence[str]  # the requirements that are not installed
    imports: Mapping[str, Import] | None  # by name; None if nothing was imported
    after_torch: Sequence[str] = ()  # the modules that import only if torch is imported first
    kept: Sequence[Path] = ()  # old files and folders that the installer will not replace


class Verdict(NamedTuple):
    """The result of checking one package. A fault means that the package is refused; a doubt is only reported."""

    package: Package
    gpu_code: tuple[CudaArch, ...]
    faults: tuple[Finding, ...]
    doubts: tuple[str, ...]  # what could not be checked, and problems that may be harmless
    may_be_stale: bool  # rebuilding the package for this torch might remove a doubt

    def refusal(self, *, was_built: bool) -> OpBuildError:
        cause, found = self.faults[0].cause, [fault.evidence for fault in self.faults]
        if was_built:
            return OpBuildError(f"{self.package} was built, but cannot run here", "", found, cause.fix_after_a_build)
        needed = f"libraries that run with torch {torch_build.probe().version} on this machine"
        fix = "find a wheel for this torch, or this version's source; --no-check installs it as it is"
        return OpBuildError(f"{self.package} {cause.value}", needed, found, fix)


class Judge:
    """The rules that sort the evidence on one package into faults and doubts."""

    def __init__(self, package: Package, evidence: Evidence, gpus: Gpus, *, must_serve_gpus: bool = False) -> None:
        """With `must_serve_gpus`, a lack of code for those GPUs is a fault in any package."""
        self._package, self._evidence, self._gpus = package, evidence, gpus
        self._must_serve_gpus = must_serve_gpus
        self.doubts = [package.unreadable] if package.unreadable else []
        self.doubts += [f"but pip keeps the old {path}, unless it gets --upgrade" for path in evidence.kept[:1]]
        findings = (
            (library, self._why_unusable(library, evidence.complaints[library])) for library in package.op_libraries
        )
        self._unusable = {library: finding for library, finding in findings if finding}
        self._mismatches_torch = any(finding.cause.concerns_torch for finding in self._unusable.values())
        self._has_other_stamp = bool(package.stamp and not package.stamp.is_for_this_torch)

    def _why_unusable(self, library: Path, complaint: str) -> Finding | None:
        """Return why the library cannot be used, or None. A missing GPU driver or dependency only adds a doubt."""
        finding, absent = explain(library, complaint) if complaint else None, ", ".join(self._evidence.absent)
        if _LACKS_THE_DRIVER.match(complaint) and not self._gpus.driver:
            self.doubts.append("it needs NVIDIA's driver, so it cannot all be opened here")
            return None
        if finding and finding.cause is Cause.MISSING and absent and "undefined symbol" not in complaint:
            self.doubts.append(f"it {finding.evidence}; that may be in {absent}, which it requires")
            return None
        is_imported = "PyInit_" in complaint or (not complaint and library in self._package.native_modules.values())
        if is_imported and (defined := module_defined_by(library)) not in ("", library.name.partition(".")[0]):
            finding = Finding(Cause.MISNAMED, f"defines the module {defined}")
        try:
            if not finding and (reason := machine_code.why_cpu_cannot_run(cpu.probe(), library)):
                finding = Finding(Cause.CPU, f"never asks what the CPU has; {reason}")
        except machine_code.CannotDisassemble as obstacle:
            self.doubts.append(f"{library.name} may need a newer CPU, and {obstacle}")
        return finding and finding._replace(evidence=f"{library.name} {finding.evidence}")

    def _faults_of_imports(self) -> Iterator[Finding]:
        own = {os.path.realpath(library): library for library in self._package.libraries}
        for name, outcome in (self._evidence.imports or {}).items():
            said = f"`import {name}` {shorten(' '.join(outcome.error.split()))}"
            library = own.get(outcome.failed_library)
            is_alone = name not in self._package.native_modules or len(self._package.op_libraries) == 1
            if outcome.has_died and is_alone:
                yield Finding(Cause.CPU if "SIGILL" in said else Cause.DAMAGED, said)
            elif library and name in self._package.python_names:
                complaint = outcome.complaints.get(outcome.failed_library, outcome.error)
                yield from filter(None, [self._unusable.get(library) or self._why_unusable(library, complaint)])
            elif outcome.is_absent:
                fix = "add an __init__.py to its folder, and name that among the packages in setup.py"
                self.doubts.append(f"but {said}, as the project installs no such package; {fix}")
            elif outcome.error and not library:
                self.doubts.append(f"but {said}")
            for path in map(Path, outcome.opened):
                if project.is_gone_after_the_command(path):
                    self.doubts.append(f"but it opens {path.name} in {path.parent}, which goes when the build ends")
        self.doubts += [f"import torch first: `import {name}` needs that" for name in self._evidence.after_torch]

    def _is_fatal(self, library: Path, cause: Cause) -> bool:
        """Return whether the library's failure is fatal: the package's Python code can neither fix nor tolerate it."""
        package, imports = self._package, self._evidence.imports
        is_for_any_torch = package.is_published and "torch" not in package.requirements
        if is_for_any_torch and _USES_CUDA.search(elf.dynamic_names(library)):
            return False  # such a package (torchao, for example) must already cope with GPU ops that do not open
        if library in package.native_modules.values() and cause is not Cause.CPU:
            return True
        has_others = len(package.op_libraries) > 1
        if imports is None:  # nothing was imported, and a library may fail until a dependency has been imported
            return cause is not Cause.MISSING and not (cause is Cause.DAMAGED and has_others)
        has_tried_none = not any(each.error or each.complaints for each in imports.values())
        return cause.concerns_torch and not (package.is_published and has_others and has_tried_none)

    def _is_useless(self) -> bool:
        """Return whether the libraries alone show that the package cannot work."""
        if len(self._unusable) < len(self._package.op_libraries):  # the package may need only the usable libraries
            return self._evidence.imports is None and self._has_other_stamp and self._mismatches_torch
        names = {library.name for library in self._unusable}
        lacked = {each: self._evidence.complaints[each].partition(":")[0] for each in self._unusable}
        first_to_fail = (each for each in self._unusable if lacked[each] not in names)
        return all(self._is_fatal(library, self._unusable[library].cause) for library in first_to_fail)

    def _gpu_code(self) -> tuple[tuple[CudaArch, ...], list[Finding]]:
        """Return the GPU architectures in the usable libraries, with a fault if no library's code runs on the GPUs."""
        usable = (each for each in self._package.op_libraries if each not in self._unusable)
        code = {each: machine_code.gpu_code_in(each) for each in usable}
        reasons = {}
        for library in filter(code.get, code):
            toolkit = machine_code.cuda_of_ptx_in(library) or torch_build.probe().cuda or (0, 0)
            reasons[library] = gpu.why_not_runnable(code[library], toolkit, self._gpus)
        everything = gpu.merged(arch for archs in code.values() for arch in archs)
        # A user may want a prebuilt wheel just for its CPU ops, so this is a fault only in a local build.
        is_strict = self._package.stamp or (self._evidence.imports is None and not self._package.is_published)
        if self._must_serve_gpus and self._package.stamp and self._package.stamp.cuda_left_out:
            return everything, [Finding(Cause.GPU, "its build left out its CUDA ops")]
        if (is_strict or self._must_serve_gpus) and reasons and all(reasons.values()):
            return everything, [Finding(Cause.GPU, f"its GPU code: {reason}") for reason in {*reasons.values()}]
        self.doubts += [f"the GPU code of {each.name}: {reason}" for each, reason in reasons.items() if reason]
        return everything, []

    def verdict(self) -> Verdict:
        faults, unusable = list(self._faults_of_imports()), list(self._unusable.values())
        if unusable and self._is_useless():
            faults = [*unusable, *faults]
        elif unusable:
            more = f", and {len(unusable) - 1} more cannot be used" if len(unusable) > 1 else ""
            self.doubts.append(f"{unusable[0].evidence}{more}; the package may work without")
        gpu_code, gpu_faults = self._gpu_code()
        self.doubts += [f"it was built for {self._package.stamp}"] if self._has_other_stamp else []
        may_be_stale = self._has_other_stamp or (self._mismatches_torch and not self._package.is_published)
        faults, doubts = [*dict.fromkeys(faults), *gpu_faults], dict.fromkeys(self.doubts)
        return Verdict(self._package, gpu_code, tuple(faults), tuple(doubts), may_be_stale)
