"""Finds the NVRTC that came with torch: NVIDIA's compiler as a library, which needs no toolkit."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import children
from opbuild.base.targets.gpu import Version, dotted
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import nvrtc_library, toolkit


@dataclass(frozen=True)
class Nvrtc:
    """One libnvrtc, with its version and the compute capabilities that it can build."""

    path: str  # a bare name leaves the search to the system's loader
    version: Version = (0, 0)
    capabilities: tuple[Version, ...] = ()
    problem: Problem | None = None

    def __str__(self) -> str:
        return f"NVRTC {dotted(self.version) + ' ' if any(self.version) else ''}(torch's: {self.path})"


def find() -> str | None:
    """Return the libnvrtc of torch's CUDA version, or None for a torch without CUDA. This runs no tool."""
    torch = torch_build.probe()
    if not torch.cuda:
        return None
    name = "libnvrtc.so.11.2" if torch.cuda[0] == 11 else f"libnvrtc.so.{torch.cuda[0]}"
    beside_torch = [*(torch.folder.parent / "nvidia").glob("*/lib"), torch.folder / "lib"]
    prefixes = filter(None, (sys.prefix, settings.text("CONDA_PREFIX")))
    folders = [*map(str, beside_torch), *(f"{folder}/lib" for folder in (*toolkit.wheel_folders(), *prefixes))]
    return next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), name)


def inspect() -> Nvrtc:
    if not (path := find()):
        return Nvrtc("libnvrtc", problem=Problem(Kind.UNSUITED_TOOLKIT, "torch is a CPU build"))
    try:
        with children.Python(settings.environment(), timeout=children.TIMEOUT, with_site=False) as child:
            answer = child.call(nvrtc_library.describe, path)
    except children.ChildFailed as failure:
        return Nvrtc(path, problem=failure.problem)
    if isinstance(answer, str):
        problem = diagnose.from_output(answer, os.path.dirname(path))
        is_missing = problem.kind is Kind.SHARED_LIBRARY
        return Nvrtc(path, problem=problem._replace(kind=Kind.UNSUITED_TOOLKIT) if is_missing else problem)
    version, numbers = answer
    return Nvrtc(path, version, tuple(sorted(divmod(number, 10) for number in numbers)))
