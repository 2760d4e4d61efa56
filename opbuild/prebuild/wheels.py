"""Builds the prebuilt ops of a wheel, for every CPU target."""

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
from opbuild.prebuild import wanted
from opbuild.prebuild.batch import Batch, Machines
from opbuild.prebuild.wanted import WantedOp


def _fill(root: Path, ops: Sequence[WantedOp]) -> None:
    batch = Batch(ops, Machines(portable=True))
    for name, reason in batch.left_out.items():
        announce(f"the wheel leaves out {name}:\n{reason}")
    for (label, planned), op in zip(batch.entries, batch.run(root), strict=True):
        serves = op and op.manifest.runs_on.text
        announce(f"{label} for {planned.plan.label} serves {serves}: {'; '.join(planned.reasons)}")


def fill_our_store(root: Path, switches: Sequence[str]) -> None:
    """Fill the store in opbuild's own wheel with the ops that OPBUILD_PREBUILD or the DS_BUILD_ `switches` ask for."""
    listed = settings.wheel_ops(tuple(BUILT_IN))
    if listed is None:
        ops = wanted.built_in(needs_cuda=bool(settings.text("TORCH_CUDA_ARCH_LIST")))
    else:
        ops = [wanted.named(name) for name in listed if name != "deepspeed"]
        ops += wanted.all_of_deepspeed(except_for=listed) if "deepspeed" in listed else []
    if switches:
        switch_of = {name: getattr(kind, "BUILD_VAR", "") for name, kind in wanted.deepspeed_builders().items()}
        for switch in set(switches) - set(switch_of.values()):
            announce(f"{switch} names no op of this DeepSpeed")
        ops += [wanted.named(name) for name, switch in switch_of.items() if switch in switches]
    _fill(root, ops)


def _package_for(op: WantedOp, build_lib: Path, project: Path) -> str:
    """Return the top-level package that ships a recorded op's sources, or else the first package in the wheel."""
    packages = sorted(folder.name for folder in build_lib.iterdir() if folder.is_dir())
    holders = []
    for source in op.make_request().spec.inputs.sources:
        if source.is_relative_to(project) and not source.is_relative_to(sys.prefix) and layout.HOME not in source.parts:
            tails = (Path(*source.parts[start:]) for start in range(len(project.parts), len(source.parts) - 1))
            if not (shipped := next((tail for tail in tails if (build_lib / tail).is_file()), None)):
                fix = "add it to the package data"
                raise OpBuildError(f"cannot ship {op.label}", "its sources in the wheel", str(source), fix)
            holders.append(shipped.parts[0])
    return next(iter([*holders, *packages]), op.label)


def fill_users_stores(build_lib: Path, builders: Sequence[str], recordings: Sequence[Path], project: Path) -> None:
    """Fill the `prebuilt` store of each top-level package in a user's wheel.

    Builders are imported from `build_lib`, so the build fails if the wheel lacks one of their sources.
    """
    os.chdir(build_lib)
    sys.dont_write_bytecode = True  # .pyc files would end up in the wheel
    sys.path.insert(0, str(build_lib))
    by_package: dict[str, list[WantedOp]] = {}
    for name in dict.fromkeys(builders):
        by_package.setdefault(name.partition(":")[0].partition(".")[0], []).append(wanted.named(name))
    for op in wanted.recorded_in(recordings):
        if op.is_built_in:
            announce(f"the wheel leaves out {op.label}, which is shipped in a prebuilt wheel of opbuild")
        else:
            by_package.setdefault(_package_for(op, build_lib, project), []).append(op)
    for store in build_lib.glob(f"*/prebuilt/{layout.HOME}"):  # left by an earlier build in the same folder
        shutil.rmtree(store)
    for package, ops in by_package.items():
        if not (build_lib / package).is_dir():
            raise OpBuildError(f"{package} is not a package in this wheel, so it cannot hold prebuilt ops")
        _fill(build_lib / package / "prebuilt", ops)
