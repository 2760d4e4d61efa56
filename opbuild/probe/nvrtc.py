"""Finds the NVRTC that came with torch: NVIDIA's compiler as a library, which needs no toolkit."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass

from opbuild import settings
from opbuild.probe import nvrtc_library, toolkit, tools, torch_build
from opbuild.problems import Kind, Problem
from opbuild.targets.gpu import Version, dotted


@dataclass(frozen=True)
class Nvrtc:
    """One libnvrtc, and what it can build."""

    path: str  # a bare name leaves the search to the system's loader
    version: Version = (0, 0)
    capabilities: tuple[Version, ...] = ()
    problem: Problem | None = None

    def __str__(self) -> str:
        return f"NVRTC {dotted(self.version) + ' ' if any(self.version) else ''}(torch's: {self.path})"


def find() -> str | None:
    """The library of torch's CUDA version, with nothing run yet. None for a torch without CUDA."""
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
    answer = tools.ask([sys.executable, "-I", "-S", nvrtc_library.__file__, path])
    if answer.problem and answer.problem.kind is Kind.SHARED_LIBRARY:
        return Nvrtc(path, problem=answer.problem._replace(kind=Kind.UNSUITED_TOOLKIT))
    if answer.problem:
        return Nvrtc(path, problem=answer.problem)
    (major, minor), numbers = json.loads(answer.output.rpartition("\nNVRTC ")[2].splitlines()[0])
    return Nvrtc(path, (major, minor), tuple(sorted(divmod(number, 10) for number in numbers)))
