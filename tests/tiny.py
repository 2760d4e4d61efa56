"""A three-line C op with an entry for each CPU target, for the tests of the builder. It builds in a blink."""

import opbuild
from opbuild.jit.load import load_once
from opbuild.ops.definition import Result


class Builder(opbuild.OpBuilder):
    NAME = "tiny"

    def sources(self):
        return ["native/tiny.c"]

    def cxx_args(self):
        return [self.cpu_arch()]

    def _definition(self):
        return super()._definition()._replace(torch_headers=False, torch_libraries=False, result=Result.LIBRARY)


def definition():
    return Builder()._definition()


def load():
    op = load_once(definition())
    assert op.handle.answer() == 42
    return op
