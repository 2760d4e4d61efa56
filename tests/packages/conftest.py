import pytest

from tests import installers, projects, support


@pytest.fixture
def env(tmp_path, cache):
    return projects.Environment(tmp_path / "env")


@pytest.fixture(scope="session", params=projects.PIPS)
def pip(request, shared):
    """A folder that holds pip, at each end of the supported range."""
    return support.made_once(shared / request.param, lambda folder: projects.fetch_pip(request.param, folder))


@pytest.fixture
def each_env(tmp_path, cache, pip):
    return projects.Environment(tmp_path / "env", pip=pip)


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "index").mkdir()
    return folder


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """The bytes of a module `op` whose number is 1."""
    return projects.library(tmp_path_factory.mktemp("sound"), projects.module("op", 1))


@pytest.fixture(scope="session")
def broken(tmp_path_factory):
    """The bytes of a module `op` that needs a symbol which torch lacks."""
    return projects.library(tmp_path_factory.mktemp("broken"), projects.module("op", 2, projects.FROM_ANOTHER_TORCH))


@pytest.fixture
def work(tmp_path, cache):
    return installers.Workplace(tmp_path)
