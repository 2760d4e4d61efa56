"""Words the line that tells what became of one package."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError, announce
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.channel import Built
    from opbuild.packages.check.verdict import Verdict

_BEST_KNOWN = ("avx512f", "avx2", "avx", "sve2", "sve")


def _cpus_with(features: Collection[str]) -> str:
    """Describe the CPUs that have these features, or return "" if there is no such feature."""
    needed = list(dict.fromkeys([*(name for name in _BEST_KNOWN if name in features), *sorted(features)]))
    more = f" and {len(needed) - 3} more features" if len(needed) > 3 else ""
    return f"CPUs with {', '.join(needed[:3])}{more}" if needed else ""


def line_about(verdict: Verdict, built: Built | None, place: str, *, is_new_wheel: bool) -> str:
    count, stamp = len(verdict.package.op_libraries), verdict.package.stamp
    origin = "built" if built or (is_new_wheel and stamp) else "used a prebuilt wheel with"
    hardware = ", ".join(filter(None, (gpu.label(verdict.gpu_code), _cpus_with(stamp.cpu_features if stamp else ()))))
    target = f"{hardware or 'the CPU'} and torch {torch_build.probe().version}"
    parts = [f"{origin} {count} {'library' if count == 1 else 'libraries'} for {target}, in {place}"]
    parts += [f"{built.reused} of {built.compiled + built.reused} objects from the cache"] if built else []
    return f"{verdict.package}: {'; '.join([*parts, *(verdict.doubts or ['checked'])])}"


def show_errors(errors: list[OpBuildError], result: str = "", *, has_failed: bool) -> None:
    """Print the errors of a command's builds. The last one gets a row with the `result`."""
    if errors and not has_failed:
        announce("a setup.py has gone on after this failure, so its package lacks those ops:")
    for error in errors:
        last_row = f"\n  result  {result}" if error is errors[-1] and result else ""
        announce(str(error).removeprefix("opbuild: ") + last_row)
