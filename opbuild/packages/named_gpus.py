"""Reads the values of --cuda-arch."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opbuild.base.targets import gpu
from opbuild.errors import OpBuildError
from opbuild.toolchain import torch_build


def parse(lists: Sequence[str]) -> tuple[tuple[gpu.CudaArch, ...], bool]:
    """Return the listed architectures, and whether `native` is among the values. This needs no torch."""
    if not all(text.strip(" ,;") for text in lists):
        raise OpBuildError("--cuda-arch is empty", fix="give it a list such as 9.0, or native; or leave it out")
    listed, natives = re.subn(r"(?i)\bnative\b", "", " ".join(lists))
    return gpu.parse_list(listed, "--cuda-arch"), bool(natives)


def for_this_torch(lists: Sequence[str]) -> tuple[gpu.CudaArch, ...]:
    """Return the architectures to build. `native` stands for the visible GPUs."""
    if not lists:
        return ()
    (archs, wants_native), torch = parse(lists), torch_build.probe()
    if not torch.cuda:
        fix = "install a CUDA build of torch first, or leave the option out"
        raise OpBuildError("--cuda-arch cannot be met", "a CUDA build of torch", f"torch {torch.version}", fix)
    if wants_native:
        from opbuild.toolchain.cuda import gpu as gpu_probe

        if not (gpus := gpu_probe.probe()).devices:
            raise OpBuildError("--cuda-arch native cannot be met", "a GPU", str(gpus), "name the GPUs, as 9.0 does")
        archs += tuple(map(gpu.CudaArch, gpu.within_reach(gpus, torch.cuda).capabilities))
    return gpu.merged(archs)
