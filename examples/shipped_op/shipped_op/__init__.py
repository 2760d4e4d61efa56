"""A package whose wheel holds one op on torch's stable ABI. Use it as `from shipped_op.ops import cube`."""

from pathlib import Path

import torch

from opbuild import OpBuilder

_HERE = Path(__file__).parent
# A wheel that was built with the CUDA kernel serves a CPU build of torch too. In a checkout, this torch decides.
WITH_CUDA = (_HERE / "csrc/cube.cu").exists() and bool(torch.version.cuda or (_HERE / "prebuilt").exists())
# The oldest torch that the library is to serve. 2.13 is the first that gives a stream without its CUDA libraries.
_TARGET = f"-DTORCH_TARGET_VERSION=0x02{13 if WITH_CUDA else 10:02x}000000000000"


class Builder(OpBuilder):
    """Builds the operators in torch.ops.shipped_op."""

    NAME = "shipped_op"

    def sources(self) -> list[str]:
        return ["csrc/ops.cpp", *(["csrc/cube.cu"] if WITH_CUDA else [])]

    def cxx_args(self) -> list[str]:
        return ["-O3", _TARGET, self.cpu_arch()]  # with cpu_arch(), each portable level gets an entry

    def nvcc_args(self) -> list[str]:
        return ["-O3", _TARGET]

    def libraries_args(self) -> list[str]:
        return ["cudart_static"] if WITH_CUDA else []  # torch's own libcudart would tie the op to one major version
