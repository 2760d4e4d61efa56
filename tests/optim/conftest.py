import pytest

import opbuild


@pytest.fixture(params=["CPUAdam", "FusedAdam"])
def make(request):
    return getattr(opbuild, request.param)
