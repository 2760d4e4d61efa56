"""An op of your own: python examples/own_op/softsign.py"""

import torch

from opbuild import OpBuilder


class SoftsignBuilder(OpBuilder):
    NAME = "softsign"

    def sources(self) -> list[str]:
        return ["softsign.cpp"]

    def cxx_args(self) -> list[str]:
        return ["-O3", self.cpu_arch()]  # with cpu_arch(), each kind of node gets a variant of its own


if __name__ == "__main__":
    print(SoftsignBuilder().load().apply(torch.tensor([-3.0, 0.0, 1.0])))
