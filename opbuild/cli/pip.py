"""opbuild pip install and opbuild pip wheel"""

from __future__ import annotations

import argparse
import contextlib
import re

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.install import arguments as pips_arguments
from opbuild.install.run import Installation
from opbuild.targets import gpu
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe


def _cuda_archs(text: str) -> tuple[gpu.CudaArch, ...]:
    listed, wants_native = re.subn(r"(?i)\bnative\b", "", text)
    archs, torch = gpu.parse_list(listed, "--cuda-arch"), torch_build.probe()
    if text and not torch.cuda:
        fix = "install a CUDA build of torch first, or leave the option out"
        raise OpBuildError("--cuda-arch cannot be met", "a CUDA build of torch", f"torch {torch.version}", fix)
    if wants_native:
        if not (gpus := gpu_probe.probe()).devices:
            raise OpBuildError("--cuda-arch native cannot be met", "a GPU", str(gpus), "name the GPUs, as 9.0 does")
        archs += tuple(map(gpu.CudaArch, gpu.within_reach(gpus, torch.cuda or (0, 0)).capabilities))
    return gpu.merged(archs)


def main(arguments: argparse.Namespace) -> int:
    settings.refuse_misspelt_names()
    given = pips_arguments.parse(arguments.words)
    try:
        torch_build.probe()
    except OpBuildError as error:
        fix = "install torch first, with pip itself: packages are built for the torch that is installed"
        raise OpBuildError(error.summary, error.needed, error.found, fix) from None
    with contextlib.ExitStack() as stack:
        try:
            return Installation(given, _cuda_archs(given.cuda_archs), stack).run()
        except KeyboardInterrupt as stop:
            return int(stop.args[0]) if stop.args else 1  # as pip has ended, or would have
