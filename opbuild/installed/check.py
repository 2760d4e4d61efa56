"""Decides whether packages suit this torch, this CPU and the GPUs, and gives the cause and the evidence if not."""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.diagnostics import diagnose
from opbuild.diagnostics.problems import Kind
from opbuild.errors import OpBuildError, shorten
from opbuild.installed import machine_code, opening
from opbuild.installed.packages import Package
from opbuild.system import children, tools
from opbuild.targets import gpu
from opbuild.targets.gpu import CudaArch, Gpus
from opbuild.toolchain import cpu, torch_build


class Cause(enum.Enum):
    """Why a package is broken. Each value completes "it ..."."""

    TORCH = "was built for another torch"
    ABI = "was built for another C++ ABI"
    CUDA = "was built for another major version of CUDA"
    LIBSTDCXX = "was built for a newer libstdc++"
    GLIBC = "was built for a newer C library"
    PYTHON = "was built for another Python"
    CPU = "was built for another CPU"
    GPU = "was built for another GPU"
    MISSING = "needs something that is not here"
    DAMAGED = "has a library that does not open"


_FIXES_AFTER_A_BUILD = {
    Cause.ABI: "take -D_GLIBCXX_USE_CXX11_ABI=0 out of its flags, and out of CFLAGS and CXXFLAGS",
    Cause.LIBSTDCXX: Kind.OLD_LIBSTDCXX.value[1],
    Cause.GLIBC: Kind.OLD_GLIBC.value[1],
    Cause.CPU: "take the -m flags that this CPU lacks out of its flags, or install it on a CPU that has them",
    Cause.GPU: "use a release that supports this GPU",
    Cause.MISSING: "if that is a library, add its folder to LD_LIBRARY_PATH; or else tell the package's authors",
}


class Finding(NamedTuple):
    """One thing against a package."""

    cause: Cause
    evidence: str

    @property
    def fix_after_a_build(self) -> str:
        """Return the advice for a package that has just been built here, so that another build would not help."""
        return _FIXES_AFTER_A_BUILD.get(self.cause, "use a release that supports this torch, or tell its authors")


class Verdict(NamedTuple):
    """What the check has found out about one package."""

    package: Package
    gpu_code: tuple[CudaArch, ...]
    faults: tuple[Finding, ...]
    doubts: tuple[str, ...]  # what could not be seen, or may not matter

    @property
    def mend(self) -> str:
        package, wanted = self.package, self.package.requirements.get("torch")
        if package.is_published and wanted and not wanted.specifier.contains(torch_build.probe().version, True):
            return f"opbuild pip install {package.name}"  # which takes the release that is made for this torch
        return package.mend

    def error(self, fix: str) -> OpBuildError:
        summary = f"{self.package} {self.faults[0].cause.value}"
        needed = f"libraries that run with torch {torch_build.probe().version} on this machine"
        return OpBuildError(summary, needed, [fault.evidence for fault in self.faults], fix)


_OF_THE_DRIVER = re.compile(r"lib(?:cuda|nvidia-\w+)\.so")
_OF_CUDA = re.compile(r"lib(?:cu(?:dart|blas|fft|rand|solver|sparse|pti)|nvrtc|nvJitLink|nvjpeg)\w*\.so")
_FOR_ONE_CPU = re.compile(r"(?i)avx|amx|sve")


def _about_symbol(symbol: str) -> Finding:
    name = diagnose.demangled(symbol)
    evidence = f"needs {shorten(name, 200)}, which nothing defines"
    if re.search(r"(?:^|\s)(?:c10|at|torch|caffe2|pybind11)::|^(?:aoti_)?torch_|^THP", name):
        has_old_strings = re.search(r"std::(?:basic_)?(?:o?string|list)", name)  # the others are in std::__cxx11
        return Finding(Cause.ABI if has_old_strings else Cause.TORCH, evidence)
    if re.match(r"_?Py[A-Z_]", name):
        return Finding(Cause.PYTHON, evidence)
    return Finding(Cause.LIBSTDCXX if re.match(r"std::|__cxa_", name) else Cause.MISSING, evidence)


def _about_library(name: str) -> Finding:
    torch = torch_build.probe()
    kind = f"for CUDA {gpu.dotted(torch.cuda)}" if torch.cuda else "without CUDA"
    if re.match(r"lib(?:torch|c10)", name) or _OF_CUDA.match(name):
        cause = Cause.CUDA if torch.cuda and _OF_CUDA.match(name) else Cause.TORCH
        return Finding(cause, f"needs {name}, and torch {torch.version} is built {kind}")
    return Finding(Cause.MISSING, f"needs {name}, which the loader does not find")


def _explain(library: Path, complaint: str) -> Finding:
    text = complaint.removeprefix(f"{library}: ")
    problem = diagnose.from_output(f"error: {text}", library.parent)
    if problem.kind is Kind.SYMBOL:
        return _about_symbol(problem.subject)
    if problem.kind is Kind.SHARED_LIBRARY:
        return _about_library(problem.subject)
    if problem.kind in (Kind.OLD_LIBSTDCXX, Kind.OLD_GLIBC):
        cause = Cause.LIBSTDCXX if problem.kind is Kind.OLD_LIBSTDCXX else Cause.GLIBC
        return Finding(cause, f"needs {problem.subject}, which {text.partition(':')[0]} lacks")
    return Finding(Cause.CPU if "SIGILL" in text else Cause.DAMAGED, f"does not open: {shorten(text)}")


def _is_optional(package: Package, library: Path, finding: Finding) -> bool:
    """Return whether the package probably opens the library only where it can.

    One that is published for any torch must expect a failure, and some bring a library for each version of a codec.
    """
    if finding.cause is Cause.CPU and _FOR_ONE_CPU.search(library.name):
        return True
    is_one_of_many = finding.cause is Cause.MISSING and len(package.op_libraries) > 1
    return package.is_published and ("torch" not in package.requirements or is_one_of_many)


def _judge(package: Package, complaints: Mapping[Path, str], gpus: Gpus, installed: Sequence[Package]) -> Verdict:
    absent = sorted(package.requirements.keys() - {each.name for each in installed} - {"torch"})
    faults, doubts, archs = [], [], list[CudaArch]()
    for library in package.op_libraries:
        complaint, finding = complaints[library], None
        if _OF_THE_DRIVER.match(complaint) and not gpus.driver:
            doubts.append(f"{library.name} needs NVIDIA's driver, so it cannot be opened here")
        elif complaint:
            finding = _explain(library, complaint)
        try:
            if not finding and (reason := machine_code.why_not_for(cpu.probe(), library)):
                finding = Finding(Cause.CPU, f"never asks what the CPU has; {reason}")
        except machine_code.CannotDisassemble as obstacle:
            doubts.append(f"{library.name} may need a newer CPU, and {obstacle}")
        if not finding:
            archs += machine_code.gpu_code_in(library)
        elif finding.cause is Cause.MISSING and absent and "undefined symbol" not in complaint:
            doubts.append(f"{library.name} {finding.evidence}; that may be in {', '.join(absent)}, which it requires")
        elif _is_optional(package, library, finding):
            doubts.append(f"{library.name} {finding.evidence}; the package may work without it")
        else:
            faults.append(finding._replace(evidence=f"{library.name} {finding.evidence}"))

    gpu_code = gpu.merged(archs)
    if gpu_code and (reason := gpu.why_not_runnable(gpu_code, torch_build.probe().cuda or (0, 0), gpus)):
        finding = Finding(Cause.GPU, f"its GPU code: {reason}")
        if _is_optional(package, package.op_libraries[0], finding):
            doubts.append(f"{finding.evidence}; the package may work without it")
        else:
            faults.append(finding)
    return Verdict(package, gpu_code, tuple(faults), tuple(doubts))


class Checker:
    """Checks packages for these GPUs, in a child process that lasts as long as `stack`."""

    def __init__(self, gpus: Gpus, stack: contextlib.ExitStack) -> None:
        self._gpus, self._stack = gpus, stack
        self._child: children.Python | None = None
        self._import_of_torch: Callable[[], None] | None = None

    def warm_up(self) -> children.Python:
        """Start the child. It takes seconds to import torch, which it can do while this process waits for pip."""
        if not self._child:
            self._child = self._stack.enter_context(tools.python_for_a_trial())
            self._import_of_torch = self._child.begin(opening.import_torch)
        return self._child

    def _complaints(self, packages: Sequence[Package], installed: Sequence[Package]) -> dict[Path, str]:
        neighbours_of: dict[Path, list[Path]] = {}
        for package in packages:
            required = (each for each in installed if each.name in package.requirements and each.name != "torch")
            neighbours = [*package.libraries, *(library for each in required for library in each.libraries)]
            neighbours_of |= dict.fromkeys(package.op_libraries, neighbours)
        for _ in range(2):  # pip may have been replacing a module while the first child imported torch
            try:
                child = self.warm_up()
                wait, self._import_of_torch = self._import_of_torch, None
                if wait:
                    wait()
                return child.call(opening.complaints, neighbours_of)
            except children.ChildFailed as failure:
                self._child, found = None, str(failure)
        raise OpBuildError("torch cannot be imported", found=found, fix="reinstall torch")

    def verdicts(self, packages: Sequence[Package], installed: Sequence[Package]) -> list[Verdict]:
        """Check those of the packages that use torch. They may need libraries of `installed` ones that they require."""
        packages = [package for package in packages if package.op_libraries]
        complaints = self._complaints(packages, installed) if packages else {}
        return [_judge(package, complaints, self._gpus, installed) for package in packages]

    def failed_imports(self, package: Package) -> list[str]:
        """Import a package whose libraries open, and return what fails. Its Python code may be too old for torch."""
        reasons = {
            path.name: self.warm_up().call(opening.why_not_importable, path) for path in package.folders_with_ops
        }
        return [f"`import {name}` {shorten(' '.join(reason.split()))}" for name, reason in reasons.items() if reason]
