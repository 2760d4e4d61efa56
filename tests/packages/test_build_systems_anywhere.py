"""CMake and Meson under uv, and under a setup.py that the user runs."""

import re
import sys
import textwrap

import pytest

from tests import projects, support
from tests.packages.test_build_systems import KINDS, REBUILDS, backends, project  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def with_uv(work, backends):  # noqa: F811
    """Installs with uv, and returns what opbuild has said. uv finds only a made-up torch for its isolated builds."""
    return lambda env, *words: work.uv("pip", "install", *work.from_index, "-f", backends, "-p", env.python, *words)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_uv_builds_against_the_environments_torch_and_objects_are_reused(kind, with_uv, tmp_path):
    for name, reused in (("first", 0), ("second", 2)):
        env = projects.Environment(tmp_path / name / "env")
        said = with_uv(env, project(tmp_path / name / "demo", kind))
        assert re.search(f"demo 1: built 1 library .*; {reused} of 2 objects from the cache; checked", said)
        assert env.number() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_an_editable_install_under_uv_works_once_uvs_build_venv_has_gone(kind, with_uv, env, tmp_path):
    folder, env.variables["SKBUILD_EDITABLE_VERBOSE"] = project(tmp_path / "my demo", kind), 0
    assert "; checked" in with_uv(env, "-e", folder, *REBUILDS.get(kind, ()))
    assert env.number() == 1
    if kind != "by hand":
        (folder / "op.cpp").write_text(projects.module("op", 2))
        with open(folder / ("meson.build" if kind == "meson-python" else "CMakeLists.txt"), "a") as file:
            file.write("# This edit makes the tool configure again.\n")
        assert env.number() == 2


def test_an_editable_install_that_was_built_before_its_torch_is_built_again(work, backends, tmp_path):  # noqa: F811
    lists = textwrap.dedent("""
        project('demo', 'cpp')
        py = import('python').find_installation(pure: false)
        torch = run_command(py, '-c', 'import torch; print(torch.__path__[0])', check: true).stdout().strip()
        py.install_sources('demo/__init__.py', subdir: 'demo')
        c10 = meson.get_compiler('cpp').find_library('c10', dirs: torch / 'lib')
        py.extension_module('op', 'op.cpp', dependencies: c10, install: true, subdir: 'demo')
    """)
    work.make_venv()
    folder = project(tmp_path / "demo", "meson-python", meson_build=lists)
    said = work.uv("pip", "install", *work.from_index, "-f", backends, "torch==2.20.0", "-e", folder)
    assert "demo was built before torch was installed" in said
    assert (said.endswith("; checked\n"), work.numbers()) == (True, (20, 1))


def test_a_setup_py_that_the_user_runs_is_served(tmp_path, cache):
    words = ("run", "--", sys.executable, "setup.py", "build_ext", "--inplace")
    said = support.cli(*words, cwd=(folder := project(tmp_path / "demo", "by hand"))).stderr
    assert ("-std=c++14 is raised" in said, "0 of 2 objects came from the cache" in said) == (True, True)
    support.python("import demo", cwd=folder)
