"""Remembers that a toolchain cannot build the best variant, so that it is not asked again on every load."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from opbuild import digest, manifest, settings
from opbuild.probe import compiler, toolkit, tools
from opbuild.selection import Need, Rank
from opbuild.store import publish
from opbuild.store.layout import SHORT, Store

# A tool that was killed or starved has shown nothing about what it can build.
_MAY_PASS = re.compile(
    r"killed|gave no answer|cannot be run|no space|quota|memory|unavailable|stale file", re.IGNORECASE
)


def _path(store: Store, need: Need, command: compiler.Command) -> Path:
    nvccs = [candidate.nvcc for candidate in toolkit.candidates()] if need.gpus else []
    archs = settings.text("TORCH_CUDA_ARCH_LIST") if need.gpus else ""
    name = digest.of_value([need.identity, archs, tools.file_identity([*command, *nvccs])])[:SHORT]
    return store.home / "limits" / f"{need.op}-{name}.json"


def record(store: Store, need: Need, rank: Rank, reasons: Sequence[str]) -> None:
    if (command := compiler.find()) and not any(map(_MAY_PASS.search, reasons)):
        publish.write_note(_path(store, need, command), {"rank": rank, "reasons": reasons})


def why_no_better(stores: Sequence[Store], need: Need, rank: Rank) -> str:
    """Empty if a variant better than `rank` might be built. Runs nothing."""
    if not (command := compiler.find()):
        return "there is no compiler"
    if need.gpus and not toolkit.candidates():
        return "there is no CUDA toolkit"
    for store in stores:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            limit = json.loads(manifest.read_small(_path(store, need, command)))
            if rank <= tuple(limit["rank"]):
                return "; ".join(limit["reasons"]) or "the toolchain builds nothing better"
    return ""
