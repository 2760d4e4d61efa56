"""Shows a setup.py the GPUs that --cuda-arch names, and notes whether it looks for one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from opbuild.base import settings
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch


def pretend(archs: Sequence[CudaArch]) -> None:
    """Make torch report one GPU of each kind. The first is the oldest, whose code is likeliest to serve the others."""
    import torch

    devices = gpu.named(archs).devices

    def properties(device: Any = None) -> SimpleNamespace:
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        name, (major, minor) = devices[index or 0]
        return SimpleNamespace(name=name, major=major, minor=minor)

    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: len(devices),
        current_device=lambda: 0,
        get_device_properties=properties,  # torch's functions for the name and the capability ask this one
    )
    settings.export(TORCH_CUDA_ARCH_LIST=";".join(map(str, archs)), FORCE_CUDA=settings.text("FORCE_CUDA") or "1")


class Looks:
    """What code other than torch's has been told about GPUs."""

    saw_one = saw_none = False


def watch() -> Looks:
    import torch

    looks = Looks()

    def noting(name: str) -> None:
        @functools.wraps(ask := getattr(torch.cuda, name))
        def answer() -> object:
            found = ask()
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
                setattr(looks, "saw_one" if found else "saw_none", True)
            return found

        setattr(torch.cuda, name, answer)

    noting("is_available")
    noting("device_count")
    return looks
