import pytest

from tests import projects


@pytest.fixture
def env(tmp_path, cache):
    return projects.Environment(tmp_path / "env")
