"""Small programs that CMake or Meson builds come out as they do without opbuild, whatever their folders remember."""

import sys
import textwrap

import pytest

from tests import support
from tests.packages.test_build_systems import backends  # noqa: F401

pytestmark = pytest.mark.slow

SETUP = """
# opbuild serves a script that mentions torch and cmake.
import os, subprocess
from setuptools import setup
from setuptools.command.build_ext import build_ext

def run(*words, **variables):
    subprocess.run(words, check=True, env=os.environ | variables)

class Build(build_ext):
    def run(self):
        {steps}

setup(name="demo", version="1", py_modules=[], cmdclass={{"build_ext": Build}})
"""
WITH_CMAKE = "run('cmake', '-B', b := os.getenv('FOLDER', 'build')); run('cmake', '--build', b, '-j2')"
START = "cmake_minimum_required(VERSION 3.20)\nproject(demo CXX)\n"
PRINTS_VALUE = "#include <cstdio>\nint main() { std::puts(VALUE); }\n"
REMEMBERS = f"""{START}
set({{0}} $ENV{{{{VALUE}}}} CACHE STRING "")
add_compile_definitions(VALUE="${{{{{{0}}}}}}")
add_executable(program main.cpp)
"""


@pytest.fixture
def project(tmp_path, cache):
    support.need("cmake")

    def write(steps, files):
        for name, text in {"setup.py": SETUP.format(steps=steps), "CMakeLists.txt": START, **files}.items():
            (path := tmp_path / "demo" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return tmp_path / "demo"

    return write


def build(folder, **variables):
    return support.cli("run", "--", sys.executable, "setup.py", "build_ext", cwd=folder, **variables).stderr


def printed_by(program):
    return support.run(program).stdout.strip()


def test_another_step_may_write_where_a_running_compile_looks(project, tmp_path):
    wait = f"touch {tmp_path}/began; until [ -d demo ]; do sleep 0.05; done"
    compiler = support.wrapper(tmp_path, first=f'case "$*" in *" -c "*main.cpp*) {wait};; esac')
    lists = f"""{START}
add_executable(program main.cpp)
target_include_directories(program PRIVATE ${{CMAKE_BINARY_DIR}} include)
add_custom_target(data ALL sh -c "until [ -e {tmp_path}/began ]; do sleep 0.05; done; mkdir demo" VERBATIM)
"""
    files = {"include/demo/value.h": '#define VALUE "1"', "main.cpp": f'#include "demo/value.h"\n{PRINTS_VALUE}'}
    build(folder := project(WITH_CMAKE, files | {"CMakeLists.txt": lists}), CXX=compiler)
    assert printed_by(folder / "build/program") == "1"


def test_a_failed_compile_does_not_cancel_the_others_under_make_k(project, tmp_path):
    compiler = support.wrapper(tmp_path, first='case "$*" in *" -c "*wrong.cpp*) sleep 2;; esac')
    lists = f"""{START}
add_executable(optional wrong.cpp)
add_custom_target(pause sleep 1)
add_executable(program main.cpp)
add_dependencies(program pause)
"""
    steps = "run('cmake', '-B', 'build'); subprocess.run(['make', '-C', 'build', '-k', '-j3'])"
    files = {"CMakeLists.txt": lists, "wrong.cpp": "wrong", "main.cpp": PRINTS_VALUE.replace("VALUE", '"1"')}
    build(folder := project(steps, files), CXX=compiler, MAX_JOBS=1)
    assert printed_by(folder / "build/program") == "1"


def test_make_clean_with_no_makefile_is_no_failure(project):
    assert "opbuild: cannot" not in build(project(f"subprocess.run(['make', 'clean']); {WITH_CMAKE}", {}))


def test_a_generated_source_names_its_own_build_folder(project):
    lists = f"{START}configure_file(main.in main.cpp)\nadd_executable(program main.cpp)"
    folder = project(WITH_CMAKE, {"CMakeLists.txt": lists, "main.in": PRINTS_VALUE.replace("VALUE", "__FILE__")})
    for name in ("first", "second"):
        build(folder, FOLDER=name)
        assert printed_by(folder / name / "program") == str(folder / name / "main.cpp")


def test_make_in_a_folder_that_uses_no_torch_keeps_its_owners_options(project):
    files = {"tool/CMakeLists.txt": REMEMBERS.format("OPTION"), "tool/main.cpp": PRINTS_VALUE}
    folder = project("run('make', '-C', 'tool/build')", files)
    support.run("cmake", "-S", "tool", "-B", "tool/build", "-DOPTION=mine", cwd=folder)
    build(folder)
    assert printed_by(folder / "tool/build/program") == "mine"


def test_a_folder_that_starts_afresh_keeps_a_copy_of_its_owners_options(project):
    support.run("cmake", "-B", "build", "-DOPTION=mine", cwd=(folder := project(WITH_CMAKE, {})))
    kept = folder / "build/CMakeCache.txt.before-opbuild"
    assert str(kept) in build(folder)
    build(folder, CXX="g++ -DOTHER_TOOLS")
    assert "=mine" in kept.read_text()


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_an_external_project_starts_afresh_with_its_build_folder(generator, project):
    lists = f"""{START}
include(ExternalProject)
ExternalProject_Add(inner SOURCE_DIR ${{CMAKE_SOURCE_DIR}}/inner BINARY_DIR "in ner" INSTALL_COMMAND "")
"""
    files = {"inner/CMakeLists.txt": REMEMBERS.format("Torch_VERSION"), "inner/main.cpp": PRINTS_VALUE}
    folder = project(WITH_CMAKE, files | {"CMakeLists.txt": lists})
    support.run(sys.executable, "setup.py", "build_ext", cwd=folder, VALUE="old", CMAKE_GENERATOR=generator)
    build(folder, VALUE="new", CMAKE_GENERATOR=generator)
    assert printed_by(folder / "build/in ner/program") == "new"


@pytest.fixture
def with_meson(project, backends):  # noqa: F811
    """A project whose script gives Meson a compiler, and the command that runs Meson."""
    meson = (sys.executable, "-m", "mesonbuild.mesonmain")
    wheel = str(next(backends.glob("meson-[0-9]*.whl")))
    setup = f"run(*{meson}, 'setup', '--reconfigure', 'build', CXX='g++ -DVALUE=__FILE__', PYTHONPATH={wheel!r})"
    files = {"meson.build": "project('demo', 'cpp')\nexecutable('program', 'main.cpp')", "main.cpp": PRINTS_VALUE}
    folder = project(f"{setup}; run('ninja', '-C', 'build')", files)
    return folder, lambda *words: support.run(*meson, *words, cwd=folder, PYTHONPATH=wheel)


def test_meson_uses_the_compiler_that_the_script_names(with_meson):
    folder, _ = with_meson
    assert "0 of 1 objects came from the cache" in build(folder)
    assert printed_by(folder / "build/program") == "../main.cpp"


def test_a_folder_of_mesons_keeps_a_copy_of_its_owners_options(with_meson):
    folder, meson = with_meson
    meson("setup", "build", "-Dwarning_level=3")
    kept = folder / "build/meson-private/cmd_line.txt.before-opbuild"
    assert str(kept) in build(folder)
    assert "warning_level = 3" in kept.read_text()
