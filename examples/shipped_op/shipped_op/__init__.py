"""A package whose wheel holds its op, prebuilt for every CPU target."""

import functools
from typing import Any

import torch

from opbuild import OpBuilder


class Builder(OpBuilder):
    """Builds the operators in torch.ops.shipped_op."""

    NAME = "shipped_op"

    def sources(self) -> list[str]:
        return ["csrc/ops.cpp"]

    def cxx_args(self) -> list[str]:
        return ["-O3", self.cpu_arch(), self.simd_width()]


@functools.cache  # each load checks the sources again, which a call in a loop should not pay for
def _ops() -> Any:
    return Builder().load()


def cube(x: torch.Tensor) -> torch.Tensor:
    return _ops().cube(x)
