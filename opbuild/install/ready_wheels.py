"""Tells when a wheel that was not built just now should give way to a build.

pip keeps each wheel that it has built, and gives it out again whatever the torch and the GPUs are by then.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from opbuild.installed.check import Verdict
from opbuild.installed.packages import Package
from opbuild.store import places
from opbuild.store.layout import SHORT, Store
from opbuild.system import digest, records
from opbuild.targets.gpu import Gpus


def _note(cache: Store, name: str) -> Path:
    return cache.home / "limits" / f"package-{digest.for_value(name)[:SHORT]}.json"


def note_incomplete(names: Iterable[str]) -> None:
    """Remember that a build of these packages has left out ops. Its wheel may be in pip's cache now."""
    for name in names:
        records.write(_note(places.writable(), name), {"incomplete": name})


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
    was_incomplete = any(_note(cache, package.name).exists() for cache in places.caches()[0])
    return "may be from a build that left out ops" if was_incomplete else ""
