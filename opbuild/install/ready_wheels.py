"""Tells when a wheel that was not built just now should give way to a build.

pip keeps each wheel that it has built, and gives it out again whatever the torch and the GPUs are by then.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from opbuild.installed.check import Verdict
from opbuild.installed.packages import Package
from opbuild.store import places
from opbuild.store.layout import SHORT, Store
from opbuild.system import digest, records
from opbuild.targets.gpu import Gpus
from opbuild.toolchain import torch_build

_INCOMPLETE = "that left out ops"


def _note(cache: Store, name: str) -> Path:
    return cache.home / "limits" / f"package-{digest.for_value(name)[:SHORT]}.json"


def note_builds(built: Collection[str], incomplete: Collection[str], torch: str) -> None:
    """Remember for which torch these packages were built, and which left out ops. pip may have cached their wheels."""
    for name in {*built, *incomplete}:
        earlier = records.read(path := _note(places.writable(), name))
        records.write(
            path, earlier | {f"for torch {torch}": True} | ({_INCOMPLETE: True} if name in incomplete else {})
        )


def why_unfit(package: Package, verdict: Verdict | None, gpus: Gpus) -> str:
    """Return a clause against the wheel, or nothing."""
    if package.is_from_a_wheel_file:  # the user has named it, and there is no source
        return ""
    if verdict and verdict.faults:
        return f"{verdict.faults[0].cause.value} ({verdict.faults[0].evidence})"
    if package.is_published:
        return ""
    if package.is_for_a_platform and not package.libraries:
        return "has no library"
    if verdict and gpus.devices and not verdict.gpu_code:
        return "has no GPU code"
    builds = {build for cache in places.caches()[0] for build in records.read(_note(cache, package.name))}
    unfit = sorted(builds - {f"for torch {torch_build.probe().version}"})
    return f"may be from a build {unfit[-1]}" if unfit else ""
