"""A three-line C op with an entry for each CPU target, for the tests of the builder. It builds in a blink."""

import opbuild
from opbuild.jit.loading.loader import load_once
from opbuild.jit.spec import LoadResult


class Builder(opbuild.OpBuilder):
    NAME = "tiny"

    def sources(self):
        return ["native/tiny.c"]

    def cxx_args(self):
        return [self.cpu_arch()]

    def _spec(self):
        return super()._spec()._replace(uses_torch=False, serves_any_toolchain=True, result=LoadResult.LIBRARY)


def spec():
    return Builder()._spec()


def load():
    op = load_once(spec())
    assert op.handle.answer() == 42
    return op
