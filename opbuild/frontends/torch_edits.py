"""Finds a program's changes to the globals of torch.utils.cpp_extension, so that opbuild obeys them as torch would."""

from __future__ import annotations

import ast
import functools
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.errors import Unsupported
from opbuild.toolchain.torch_build import CPP_EXTENSION


class Edits(NamedTuple):
    """A program's changes to cpp_extension's COMMON_NVCC_FLAGS and CUDA_HOME."""

    added_flags: tuple[str, ...] = ()
    removed_flags: tuple[str, ...] = ()
    cuda_home: str = ""  # empty unless the program has assigned a folder that torch would not have guessed


@functools.cache
def _nvcc_flags_as_written(file: str) -> list[str]:
    """Parse COMMON_NVCC_FLAGS from torch's source file. The list in memory may have been edited already."""
    written = re.search(r"^COMMON_NVCC_FLAGS = (\[[^\]]*\])", Path(file).read_text(encoding="utf-8"), re.MULTILINE)
    if not written:
        fix = "upgrade opbuild, or use a torch that its manual names"
        raise Unsupported("cannot tell which flags torch gives nvcc", "a plain list COMMON_NVCC_FLAGS", file, fix)
    return list(ast.literal_eval(written[1]))


def _torchs_own_guesses() -> set[str | None]:
    nvcc = shutil.which("nvcc")
    of_variables = (settings.environment().get(name) for name in ("CUDA_HOME", "CUDA_PATH"))
    return {None, "/usr/local/cuda", nvcc and os.path.dirname(os.path.dirname(nvcc)), *of_variables}


def find() -> Edits:
    module = sys.modules.get(CPP_EXTENSION)
    if not module or not module.__file__:
        return Edits()
    written, current = _nvcc_flags_as_written(module.__file__), list(module.COMMON_NVCC_FLAGS)
    home = module.CUDA_HOME and os.fspath(module.CUDA_HOME)
    return Edits(
        added_flags=tuple(flag for flag in current if flag not in written),
        removed_flags=tuple(flag for flag in written if flag not in current),
        cuda_home="" if not home or home in _torchs_own_guesses() else os.path.abspath(home),
    )
