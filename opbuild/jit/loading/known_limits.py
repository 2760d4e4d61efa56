"""Remembers that these tools cannot build the best entry, so that they are not asked again on every load."""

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
    """Return the path of the note for today's tools. Another compiler, or an edited one, looks under another name."""
    used, archs = list(command), ""
    if required.gpus:
        used += [*_cuda_compilers(required), *(host[0] for host in compiler.alternatives())]
        archs = settings.text("TORCH_CUDA_ARCH_LIST")
    name = digest.for_value([required.identity, archs, tools.file_identity(used)])[:SHORT]
    return store.home / "limits" / f"{required.op}-{name}.json"


def record(
    store: Store, required: LoadRequirements, rank: Rank, rejections: Sequence[Problem], reasons: Sequence[str]
) -> None:
    """Note that these tools build no better than `rank`.

    A tool that was killed, starved or failed in an unknown way has shown nothing about what it can build.
    """
    if (command := programs.cxx()) and all(problem.kind.is_lasting for problem in rejections):
        parts = compiler.parts(command)
        limit = {"rank": rank, "reasons": reasons, "parts": parts, "parts_identity": tools.file_identity(parts)}
        records.write(_path(store, required, command), limit)


def why_nothing_can_be_built(required: LoadRequirements) -> str:
    """Return which tool for a build this machine lacks, or nothing. No tool runs."""
    if not programs.cxx():
        return "there is no compiler"
    return "there is no CUDA toolkit" if required.gpus and not _cuda_compilers(required) else ""


def why_no_better(stores: Sequence[Store], required: LoadRequirements, rank: Rank) -> str:
    """Return why no entry better than `rank` can be built, or nothing if one might be. No tool runs."""
    command, lack = programs.cxx(), why_nothing_can_be_built(required)
    if lack or not command:
        return lack
    for store in stores:
        limit = records.read(_path(store, required, command))
        try:
            if rank <= Rank(*limit["rank"]) and tools.file_identity(limit["parts"]) == limit["parts_identity"]:
                return "; ".join(limit["reasons"]) or "the tools build nothing better"
        except (LookupError, TypeError, ValueError):
            continue  # no record, a damaged one, or one from a release that did not record the parts
    return ""
