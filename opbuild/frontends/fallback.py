"""Leaves to torch or DeepSpeed an op that opbuild cannot build as they would."""

from __future__ import annotations

from opbuild import settings
from opbuild.errors import OpBuildError, announce


def allow(op: object, builder: str, why: str) -> None:
    """Raise if nothing may be compiled, as their builders know nothing of that setting."""
    if settings.no_compile():
        summary = f"{op} needs {builder}, and OPBUILD_NO_COMPILE is set"
        raise OpBuildError(summary, found=why, fix="run this program with `OPBUILD_NO_COMPILE=0`")


def announce_and_allow(op: object, builder: str, refusal: OpBuildError) -> None:
    reason = refusal.summary.partition(": ")[2] or f"opbuild needs {refusal.needed}"
    allow(op, builder, reason)
    announce(f"{op} is left to {builder}: {reason}")
