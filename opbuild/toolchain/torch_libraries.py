"""Tells which shared libraries are torch's, from its installation. A name alone does not: a user's may look alike."""

from __future__ import annotations

import functools
import re

from opbuild.base.system import elf
from opbuild.toolchain import torch_build


@functools.cache
def _in_its_folder() -> frozenset[str]:
    return frozenset(path.name for path in torch_build.probe().folder.glob("lib/lib*.so*"))


@functools.cache
def _held_or_needed() -> frozenset[str]:
    """Return those in torch's folder, and those elsewhere that they name, as under conda or with NVIDIA's wheels."""
    own = torch_build.probe().folder.glob("lib/libtorch*.so")
    return _in_its_folder().union(*map(elf.libraries_needed_by, own))


def is_torchs(library: str) -> bool:
    return bool(re.match(r"lib(?:torch|c10|shm)", library)) and library in _held_or_needed()


def is_torchs_cuda(library: str) -> bool:
    """Return whether it is one of CUDA's that torch brings. The driver is not among those."""
    return bool(re.match(r"lib(?!cuda\.so|nvidia-)(?:cu|nv|nccl|\w+_cuda)", library)) and library in _held_or_needed()
