"""Decides whether an op that opbuild cannot build may fall back to torch's or DeepSpeed's own builder."""

from __future__ import annotations

from opbuild.base import settings
from opbuild.errors import OpBuildError, announce


def check_allowed(op: object, builder: str, why: str) -> None:
    """Raise if OPBUILD_NO_COMPILE or OPBUILD_RECORD is set, because the fallback builder would ignore both."""
    if settings.no_compile():
        summary = f"{op} needs {builder}, and OPBUILD_NO_COMPILE is set"
        raise OpBuildError(summary, found=why, fix="run this program with `OPBUILD_NO_COMPILE=0`")
    if settings.recording():
        summary = f"{op} needs {builder}, so it cannot be recorded, and the job would always need a compiler"
        raise OpBuildError(summary, found=why, fix="run this program with `OPBUILD_RECORD=`")


def announce_and_allow(op: object, builder: str, refusal: OpBuildError) -> None:
    reason = refusal.summary.partition(": ")[2] or f"opbuild needs {refusal.needed}"
    check_allowed(op, builder, reason)
    announce(f"{op} is left to {builder}: {reason}")
