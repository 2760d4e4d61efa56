import os
import shutil

import pytest

from opbuild.base import settings
from tests import support

# The workers share the cores, so a thread that spins while it waits only delays the others. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keep a third of the selected `long` tests, if .ci/run has chosen one."""
    if third := os.environ.get("THIRD_OF_LONG_TESTS"):
        long = sorted((item for item in items if item.get_closest_marker("long")), key=lambda item: item.nodeid)
        left_out = [item for number, item in enumerate(long) if number % 3 != int(third)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One folder for all workers of a run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base


@pytest.fixture(scope="session", autouse=True)
def _own_cache(shared):
    with pytest.MonkeyPatch.context() as patch:
        for name in (*settings.OWN, "CXX", "TORCH_CUDA_ARCH_LIST", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME"):
            patch.delenv(name, raising=False)
        patch.setenv("OPBUILD_CACHE_DIR", str(shared / "cache"))
        # The last-resort cache lies in the temporary folder, and must not be the user's.
        (shared / "tmp").mkdir(mode=0o700, exist_ok=True)
        patch.setenv("TMPDIR", str(shared / "tmp"))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def portable(shared):
    """Gives a cache that holds an op for every CPU target. Tests only read it."""

    def cache_with(op):
        def prebuild(folder):
            support.cli("prebuild", support.TINY if op == "tiny" else op, "--portable", OPBUILD_CACHE_DIR=folder)

        # cpu_adam goes into the run's own cache, where the tests of the optimizers find it too.
        return support.made_once(shared / ("cache" if op == "cpu_adam" else op), prebuild)

    return cache_with


@pytest.fixture
def fill(portable, cache):
    """Copies an op's entries for the named targets into the empty cache, and returns their libraries."""

    def copy(*targets, op="tiny"):
        for target in targets:
            shutil.copytree(*(root / "opbuild-v1/ops" / op / target for root in (portable(op), cache)))
        return support.libraries(cache)

    return copy


@pytest.fixture
def unoptimised(tmp_path, monkeypatch):
    """Shortens a build on torch's headers, for a test that does not care how fast the op is."""
    monkeypatch.setenv("OPBUILD_FAST_BUILD", "1")
    quick = 'case "$*" in *TORCH_EXTENSION_NAME*) set -- "$@" -O0 -g0;; esac'
    monkeypatch.setenv("CXX", str(support.script(tmp_path / "quick/g++", f'{quick}\nexec {support.need("g++")} "$@"')))


@pytest.fixture
def unbound():
    """Makes the next optimizer bind its kernel anew, for a test that changes how that is done."""
    from opbuild.optim.kernels import device_kernel

    device_kernel.kernel_of.cache_clear()
    yield
    device_kernel.kernel_of.cache_clear()


@pytest.fixture(params=[*support.RUNNABLE, "generic"])
def target(request, monkeypatch, portable):
    portable("cpu_adam")
    monkeypatch.setenv("OPBUILD_CPU_TARGET", request.param)
    return request.param


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """Makes the variables that give a process a stand-in CUDA driver that lists these devices."""
    folder = tmp_path_factory.mktemp("driver")
    support.run(
        support.need("g++"), "-shared", "-fPIC", support.NATIVE / "listing_driver.cpp", "-o", folder / "libcuda.so.1"
    )
    return lambda devices, version=support.NEWEST_DRIVER: {
        "LD_LIBRARY_PATH": folder,
        "FAKE_GPUS": devices,
        "FAKE_DRIVER": version,
    }
