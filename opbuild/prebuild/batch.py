"""Plans and builds several ops. The command and the wheel builds all come here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.cache.objects.scheduler import job_count
from opbuild.errors import OpBuildError, announce
from opbuild.jit.loading.op import LoadedOp
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.prebuild import entries
from opbuild.prebuild.entries import Machines, PlannedEntry
from opbuild.toolchain.cuda import gpu as gpu_probe


class Wanted(NamedTuple):
    """One op to build ahead of time. It pickles."""

    label: str
    define: Callable[[], OpRequest]
    is_optional: bool = False  # it is left out where it cannot be built, or has no use
    is_ours: bool = False  # its label is then its name


def _refuse_idle_options(specs: Sequence[OpSpec], machines: Machines) -> None:
    names = ", ".join(spec.name for spec in specs)
    if machines.cuda_archs and not any(spec.cuda for spec in specs):
        raise OpBuildError(f"--cuda-arch does not apply to {names}", fix="leave it out, or name a CUDA op")
    if machines.cpu_targets and not any(spec.tuned for spec in specs):
        raise OpBuildError(f"--cpu-target does not apply to {names}", fix="leave it out: one entry serves every CPU")


def _require_a_use_here(op: str) -> None:
    if not (settings.cuda_archs() or settings.wants_every_cuda_arch() or (found := gpu_probe.probe()).devices):
        fix = f"to build for other machines: prebuild {op} --cuda-arch LIST"
        raise OpBuildError(f"{op} has no use here", found=str(found), fix=fix)


@contextlib.contextmanager
def _as_our_error(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, OpBuildError):
            raise
        raise diagnose.from_os_error(error, error.filename or label).error(f"cannot build {label}") from None


class Batch:
    """Making one plans it. Without `keeps_going`, the first op that fails raises."""

    def __init__(self, wanted: Sequence[Wanted], machines: Machines, *, keeps_going: bool = False) -> None:
        self._keeps_going = keeps_going
        self.jobs: list[tuple[str, PlannedEntry]] = []  # with the label of each one's op
        self.left_out: dict[str, OpBuildError] = {}
        self.failed: dict[str, OpBuildError] = {}
        settings.refuse_misspelt_names()
        defined = []
        for op in wanted:
            with self._judging(op):
                defined.append((op, op.define()))
        if not self.failed:
            _refuse_idle_options([request.spec for _, request in defined], machines)
        if any(request.spec.cuda for _, request in defined):
            settings.cuda_compiler()  # a bad value is an error, and no reason to leave an op out
        for op, request in defined:
            with self._judging(op):
                if op.is_optional and request.spec.cuda and not (machines.portable or machines.cuda_archs):
                    _require_a_use_here(op.label)
                self.jobs += [(op.label, job) for job in entries.plan_for(request, machines)]

    @contextlib.contextmanager
    def _judging(self, op: Wanted) -> Iterator[None]:
        try:
            with _as_our_error(op.label):
                yield
        except OpBuildError as error:
            if not (op.is_optional or self._keeps_going):
                raise
            (self.left_out if op.is_optional else self.failed)[op.label] = error

    def run(self, output: Path | None) -> list[LoadedOp | None]:
        """Return each job's op, not opened, or None if its build failed.

        Its origin is "built" unless it was there already.
        """
        with entries.store_at(output) as store:

            def run_one(number: int) -> LoadedOp | None:
                label, job = self.jobs[number]
                if label in self.failed:  # for another target
                    return None
                if self._keeps_going:
                    announce(f"[{number + 1}/{len(self.jobs)}] {label} for {job.plan.label}")
                try:
                    with _as_our_error(label):
                        return entries.run(job, store)
                except OpBuildError as error:
                    if not self._keeps_going:
                        raise
                    self.failed[label] = error
                return None

            # A source with torch's headers takes gigabytes to compile, so only ops without them are built at once.
            is_heavy = any(job.plan.spec.uses_torch for _, job in self.jobs)
            at_once = 1 if is_heavy else min(len(self.jobs), job_count())
            pool = ThreadPoolExecutor(max(1, at_once))
            try:
                return list((pool.map if at_once > 1 else map)(run_one, range(len(self.jobs))))
            finally:
                pool.shutdown(cancel_futures=True)
