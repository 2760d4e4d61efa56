"""Remembers that the installed tools cannot build the ideal entry, so that later loads do not probe the tools again."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Problem
from opbuild.base.system import digest, programs, records, tools
from opbuild.cache.store.layout import SHORT, Store
from opbuild.jit.loading.selection import LoadRequirements, Rank
from opbuild.toolchain import compiler
from opbuild.toolchain.cuda import nvrtc, toolkit


def _cuda_compilers(required: LoadRequirements) -> list[str]:
    cuda_home = required.sources[required.targets[0].name].inputs.cuda_home
    found = [candidate.nvcc for candidate in toolkit.candidates(cuda_home)] if "nvcc" in required.cuda_compilers else []
    library = nvrtc.find() if "nvrtc" in required.cuda_compilers else None
    return [*found, library] if library else found


def _path(store: Store, required: LoadRequirements, command: compiler.Words) -> Path:
    """Return the path of the note about today's tools. Replacing or editing a compiler changes the path."""
    used, archs = list(command), ""
    if required.gpus:
        used += [*_cuda_compilers(required), *(host[0] for host in compiler.alternatives())]
        archs = settings.text("TORCH_CUDA_ARCH_LIST")
    name = digest.for_value([required.identity, archs, tools.file_identity(used)])[:SHORT]
    return store.home / "limits" / f"{required.op}-{name}.json"


def record(
    store: Store, required: LoadRequirements, rank: Rank, rejections: Sequence[Problem], reasons: Sequence[str]
) -> None:
    """Note that today's tools can build nothing better than `rank`, but only if every rejection is sure to recur."""
    if (command := programs.cxx()) and all(problem.kind.is_lasting for problem in rejections):
        parts = compiler.parts(command)
        limit = {"rank": rank, "reasons": reasons, "parts": parts, "parts_identity": tools.file_identity(parts)}
        records.write(_path(store, required, command), limit)


def why_nothing_can_be_built(required: LoadRequirements) -> str:
    """Return a message if this machine has no C++ compiler or no needed CUDA compiler, or "". This runs no tool."""
    if not programs.cxx():
        return "there is no compiler"
    return "there is no CUDA toolkit" if required.gpus and not _cuda_compilers(required) else ""


def why_no_better(stores: Sequence[Store], required: LoadRequirements, rank: Rank) -> str:
    """Return why no entry better than `rank` can be built, or "" if a build might do better. This runs no tool."""
    command, lack = programs.cxx(), why_nothing_can_be_built(required)
    if lack or not command:
        return lack
    for store in stores:
        limit = records.read(_path(store, required, command))
        try:
            if rank <= Rank(*limit["rank"]) and tools.file_identity(limit["parts"]) == limit["parts_identity"]:
                return "; ".join(limit["reasons"]) or "the tools build nothing better"
        except (LookupError, TypeError, ValueError):
            continue  # the note is missing or damaged, or comes from a release that did not store "parts"
    return ""
