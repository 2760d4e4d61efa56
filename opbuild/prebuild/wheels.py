"""Builds the entries that a wheel holds, for every CPU target."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.cache.store import layout
from opbuild.errors import OpBuildError, announce
from opbuild.optim.kernels.definitions import BUILT_IN
from opbuild.prebuild import names, replay
from opbuild.prebuild.batch import Batch, Wanted
from opbuild.prebuild.entries import Machines


def _fill(root: Path, wanted: Sequence[Wanted]) -> None:
    batch = Batch(wanted, Machines(portable=True))
    for name, reason in batch.left_out.items():
        announce(f"the wheel leaves out {name}:\n{reason}")
    for (label, job), op in zip(batch.jobs, batch.run(root), strict=True):
        announce(f"{label} for {job.plan.label} serves {op and op.manifest.runs_on.text}: {'; '.join(job.reasons)}")


def _asked_for_by(switches: Sequence[str]) -> list[Wanted]:
    if not switches:
        return []
    builders = names.deepspeeds_builders()
    for switch in set(switches) - {getattr(kind, "BUILD_VAR", "") for kind in builders.values()}:
        announce(f"{switch} names no op of this DeepSpeed")
    return [names.wanted(name) for name, kind in builders.items() if getattr(kind, "BUILD_VAR", "") in switches]


def fill_our_store(root: Path, switches: Sequence[str]) -> None:
    """Fill our own store with what OPBUILD_PREBUILD asks for, or these variables of DeepSpeed's."""
    listed = settings.wheel_ops(tuple(BUILT_IN))
    if listed is None:
        wanted = names.ours(needs_cuda=bool(settings.text("TORCH_CUDA_ARCH_LIST")))
    else:
        wanted = [names.wanted(name) for name in listed if name != "deepspeed"]
        if "deepspeed" in listed:
            wanted += [op for op in names.all_deepspeeds_ops() if op.label not in listed]
    _fill(root, [*wanted, *_asked_for_by(switches)])


def _package_for(op: Wanted, build_lib: Path, project: Path) -> str:
    """Return the top-level package that holds a recorded op's first source, or else the wheel's first."""
    packages = sorted(folder.name for folder in build_lib.iterdir() if folder.is_dir())
    holders = []
    for source in op.define().spec.inputs.sources:
        if source.is_relative_to(project) and not source.is_relative_to(sys.prefix) and layout.HOME not in source.parts:
            ends = (Path(*source.parts[start:]) for start in range(len(project.parts), len(source.parts) - 1))
            if not (shipped := next((end for end in ends if (build_lib / end).is_file()), None)):
                raise OpBuildError(
                    f"cannot ship {op.label}", "its sources in the wheel", str(source), "add it to the package data"
                )
            holders.append(shipped.parts[0])
    return next(iter([*holders, *packages]), op.label)


def fill_users_stores(build_lib: Path, builders: Sequence[str], recordings: Sequence[Path], project: Path) -> None:
    """Fill the store of each package.

    Builders come from the package as the wheel will hold it, so a source that is not shipped fails the build.
    """
    os.chdir(build_lib)
    sys.dont_write_bytecode = True  # it would end up in the wheel
    sys.path.insert(0, str(build_lib))
    by_package: dict[str, list[Wanted]] = {}
    for name in dict.fromkeys(builders):
        by_package.setdefault(name.partition(":")[0].partition(".")[0], []).append(names.wanted(name))
    for op in replay.wanted_in(recordings):
        if op.is_ours:
            announce(f"the wheel leaves out {op.label}, which is shipped in a prebuilt wheel of opbuild")
        else:
            by_package.setdefault(_package_for(op, build_lib, project), []).append(op)
    for store in build_lib.glob(f"*/prebuilt/{layout.HOME}"):  # setuptools reuses its build folder
        shutil.rmtree(store)
    for package, wanted in by_package.items():
        if not (build_lib / package).is_dir():
            raise OpBuildError(f"{package} is not a package in this wheel, so it cannot hold prebuilt ops")
        _fill(build_lib / package / "prebuilt", wanted)
