"""Made-up projects that CMake or Meson builds, and real ones that are fetched now and never edited."""

import json
import os
import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from opbuild.cache.store import places
from opbuild.packages.build_systems import detection, tool_folder
from tests import cuda, projects, support

LISTS = """
cmake_minimum_required(VERSION 3.20)
project(demo CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Torch REQUIRED)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("this check must fail" HAS_NOTHING)
configure_file(made.h.in made.h)
file(GLOB kernels *.cu)
Python_add_library(op MODULE WITH_SOABI op.cpp other.cpp ${kernels})
target_include_directories(op PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(op PRIVATE ${TORCH_LIBRARIES})
target_compile_options(op PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-std=c++14 -march=native>)
install(TARGETS op DESTINATION demo)
"""
MESON = """
project('demo', 'cpp', {languages}default_options: ['cpp_std=c++14'])
py = import('python').find_installation(pure: false)
where = 'import importlib.util as u; print(u.find_spec("torch").origin[:-12])'
torch = run_command(py, '-c', where, check: true).stdout().strip()
cpp = meson.get_compiler('cpp')
assert(not cpp.compiles('this check must fail'))
configure_file(input: 'made.h.in', output: 'made.h', copy: true)
py.install_sources('demo/__init__.py', subdir: 'demo')
py.extension_module('op', 'op.cpp', 'other.cpp', {kernels}cpp_args: ['-I' + torch / 'include', '-march=native'],
  dependencies: [cpp.find_library('torch_cpu', dirs: torch / 'lib'), {libraries}], install: true, subdir: 'demo')
"""
SETUP = """
import os, subprocess, sys
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class WithCMake(build_ext):
    def build_extension(self, extension):
        source, library = os.getcwd(), os.path.abspath(self.get_ext_fullpath(extension.name))
        os.makedirs(folder := os.path.abspath("build/cmake"), exist_ok=True)
        configure = ["cmake", source, f"-DPython_EXECUTABLE={sys.executable}"]
        subprocess.run([*configure, f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={os.path.dirname(library)}"], cwd=folder, check=True)
        subprocess.run(["cmake", "--build", folder], check=True)

setup(name="demo", version="1", packages=["demo"], ext_modules=[Extension("demo.op", [])], cmdclass={"build_ext": WithCMake})
"""  # noqa: E501
PYPROJECT = """
[build-system]
requires = ["{requirement}", "torch"]
build-backend = "{backend}"
[project]
name = "demo"
version = "1"
"""
# This is how torch's own headers refuse an old standard.
OTHER = '#include "made.h"\n#if __cplusplus < 201703L\n#error C++17 or later\n#endif\nint other() { return MADE; }\n'
BACKENDS = {"scikit-build-core": "scikit_build_core.build", "meson-python": "mesonpy"}
KINDS = ("by hand", *BACKENDS)
REBUILDS = {"scikit-build-core": ("-Ceditable.rebuild=true", "-Cbuild-dir=build/editable")}


def project(folder, kind, *, with_cuda=False, **changed):
    """Write a project whose package `demo` has the module `op`. A keyword's `_` stands for the dot in a file's name."""
    for_meson = {"languages": "'cuda', ", "kernels": "'kernel.cu', ", "libraries": "dependency('cuda')"}
    files = {"demo/__init__.py": "import torch\nfrom .op import number\n", "op.cpp": projects.module("op")}
    files |= {
        "other.cpp": OTHER,
        "made.h.in": "#define MADE 1\n",
        **({"kernel.cu": projects.KERNEL} if with_cuda else {}),
    }
    if kind == "meson-python":
        files["meson.build"] = MESON.format(**(for_meson if with_cuda else dict.fromkeys(for_meson, "")))
    else:
        files["CMakeLists.txt"] = LISTS
    if kind in BACKENDS:
        files["pyproject.toml"] = PYPROJECT.format(requirement=kind, backend=BACKENDS[kind])
    else:
        files["setup.py"] = SETUP
    for name, text in (files | {name.replace("_", "."): text for name, text in changed.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="session")
def backends(shared):
    """A folder with the wheels of both backends, and of what they need."""

    def download(folder):
        support.run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "-d",
            folder,
            *BACKENDS,
            "patchelf",
            "cmake<4",
            "ninja",
            "setuptools",
        )

    support.need("cmake")
    return support.made_once(shared / "backends", download)


@pytest.fixture
def install(backends, tmp_path, cache, monkeypatch):
    """Installs into an environment of the given name, and returns that with what opbuild has said."""
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(cache / "with a space"))
    environments = {}

    def run(*words, into="env", **options):
        if into not in environments:
            environments[into] = projects.Environment(tmp_path / into)
        print(said := environments[into].install("-f", backends, *words, **options))
        return environments[into], said

    return run


def packages_in(env):
    report = json.loads(env.opbuild("doctor", "--installed", "--json", ok=None, cwd="/").stdout)
    return {each["name"]: each for each in report["packages"]}


def images_in(folder):
    return {image for library in folder.rglob("op.*.so") for image in cuda.images(library)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_install_from_another_folder_into_another_environment_compiles_nothing(kind, install, tmp_path):
    env, said = install(project(tmp_path / "first project", kind))
    assert "-std=c++14 is raised" in said
    assert re.search("demo 1: built 1 library .*; 0 of 2 objects from the cache; checked", said)
    assert env.number() == 1
    assert json.loads((env.packages / "demo-1.dist-info/opbuild.json").read_text())["cpu_features"]
    env, said = install(project(tmp_path / "second/first project", kind), into="other")
    assert "2 of 2 objects from the cache; checked" in said
    assert env.number() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_compilers_error_gives_one_message(kind, install, tmp_path):
    _, said = install(project(tmp_path / "a project", kind, other_cpp="#include <absent.h>\n"), ok=False)
    message = said[said.index("opbuild: cannot build demo") :]
    assert said.count("opbuild: cannot") == 1
    assert "needed  the header absent.h" in message
    assert "absent.h" in Path(re.search("log +(.*)", message)[1]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_configure_error_gives_one_message(kind, install, tmp_path):
    lists = {"CMakeLists_txt": LISTS.replace("Torch", "TorchAbsent")}
    meson = {"meson_build": "project('demo')\nerror('Absent is needed')"}
    _, said = install(project(tmp_path / "demo", kind, **(meson if kind == "meson-python" else lists)), ok=False)
    assert said.count("opbuild: cannot") == 1
    assert re.search(r"opbuild: cannot configure demo\n  found .*(CMakeLists.txt:5|meson.build:2).*\n?.*Absent", said)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_linkers_error_gives_one_message(kind, install, tmp_path):
    lists = f"{LISTS}target_link_libraries(op PRIVATE absent)"
    _, said = install(project(tmp_path / "demo", kind, CMakeLists_txt=lists), ok=False)
    assert "opbuild: cannot build demo\n  needed  the library libabsent" in said


@pytest.mark.slow
def test_a_failure_is_shown_even_if_the_script_goes_on(install, tmp_path):
    _, said = install(project(tmp_path / "demo", "by hand", other_cpp="wrong", setup_py=SETUP.replace("True", "False")))
    assert re.search(r"has gone on after this failure.*\nopbuild: cannot build demo\n.*other.cpp:1", said)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.long
def test_an_editable_install_rebuilds_on_import_with_its_mends_and_its_tools(kind, install, tmp_path):
    folder = project(tmp_path / "a project", kind)
    env, said = install("-e", folder, *REBUILDS.get(kind, ()))
    assert re.search("built 1 library .* 0 of 2 objects from the cache; checked", said)
    (folder / "op.cpp").write_text(projects.module("op", 2))
    (folder / "other.cpp").write_text(f"{OTHER}\n")
    for name in ("meson.build", "CMakeLists.txt"):  # this makes the build system itself run again
        (folder / name).touch()
    assert env.run("-c", "import demo; print(demo.number)", cwd="/").stdout.split()[-1] == "2"
    assert packages_in(env)["demo"]["status"] == "loads"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["by hand", "scikit-build-core"])
@pytest.mark.long
def test_an_editable_install_that_does_not_rebuild_is_checked(kind, install, tmp_path):
    env, said = install("-e", project(tmp_path / "a project", kind))
    assert re.search("built 1 library .*; checked", said)
    assert (env.number(), packages_in(env)["demo"]["status"]) == (1, "loads")


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACKENDS)
def test_a_broken_editable_install_is_refused_and_the_doctor_sees_it_without_a_stamp(kind, install, tmp_path):
    source = projects.module("op", 1, projects.FROM_ANOTHER_TORCH)
    words = ("-e", project(tmp_path / "demo", kind, op_cpp=source), *REBUILDS.get(kind, ()))
    env, said = install(*words, ok=False)
    assert "demo 1 was built, but cannot run here" in said
    assert not env.installed
    install(*words, "--no-check")
    (env.packages / "demo-1.dist-info/opbuild.json").unlink()
    assert packages_in(env)["demo"]["status"] == "BROKEN"


@pytest.mark.slow
def test_a_launcher_that_the_script_names_runs_behind_ours(install, tmp_path):
    theirs = support.script(tmp_path / "theirs", f'echo "$@" >>{tmp_path}/seen; exec "$@"')
    script = SETUP.replace('"cmake", source,', f'"cmake", source, "-DCMAKE_CXX_COMPILER_LAUNCHER={theirs}",')
    assert "0 of 2 objects from the cache" in install(project(tmp_path / "demo", "by hand", setup_py=script))[1]
    assert re.search(r"-std=c\+\+(17|20) .*other.cpp", (tmp_path / "seen").read_text())


@pytest.mark.slow
def test_a_project_that_replaces_the_launcher_is_told_what_it_loses(install, tmp_path):
    lists = LISTS.replace("c++14", "c++20") + "set_target_properties(op PROPERTIES CXX_COMPILER_LAUNCHER env)"
    _, said = install(project(tmp_path / "demo", "by hand", CMakeLists_txt=lists))
    assert "sets a compiler launcher of its own, so its compiles get no mends and no cache" in said


def configure_for_another_torch(folder, build_folder):
    """Configure as an earlier build might have. The torch that CMake remembers is there, and breaks the op."""
    (other := folder.parent / "other torch").mkdir()
    (other / "TorchConfig.cmake").write_text("add_compile_options(-Dget_num_threads=since_removed -std=c++17)")
    support.run(
        "cmake", "-S", folder, "-B", build_folder, f"-DTorch_DIR={other}", f"-DPython_EXECUTABLE={sys.executable}"
    )
    return build_folder / "CMakeCache.txt"


@pytest.mark.slow
def test_a_build_folder_for_another_torch_starts_afresh_and_the_owners_own_folder_is_left_alone(install, tmp_path):
    folder = project(tmp_path / "demo", "by hand")
    stale = configure_for_another_torch(folder, folder / "build/cmake")
    shutil.copytree(stale.parent, folder / "build/mine")
    before = stale.read_text()
    env, said = install(folder)
    assert "was configured with other tools, so it starts afresh" in said
    assert (env.number(), (folder / "build/mine/CMakeCache.txt").read_text()) == (1, before)
    assert "afresh" not in install(folder, "--force-reinstall")[1]


@pytest.mark.slow
def test_a_build_folder_for_another_torch_that_a_shell_has_used_is_refused_once(install, tmp_path):
    in_a_shell = SETUP.replace("[*configure,", "['sh', '-c', '\"$@\"', 'sh', *configure,")
    folder = project(tmp_path / "demo", "by hand", setup_py=in_a_shell)
    configure_for_another_torch(folder, folder / "build/cmake")
    assert "CMakeCache.txt from an earlier build; it is now removed" in install(folder, ok=False)[1]
    assert install(folder)[0].number() == 1


@pytest.mark.slow
def test_ctrl_c_ends_the_compilers_and_what_was_compiled_is_kept(env, tmp_path, cache):
    folder, pid = project(tmp_path / "demo", "by hand"), tmp_path / "pid"
    hold = f'case "$*" in *"other.cpp -o"*.o) [ -e {tmp_path}/go ] || {{ echo $$ >{pid}; exec sleep 99; }};; esac'
    variables = {"CXX": support.wrapper(tmp_path, first=hold), "CMAKE_BUILD_PARALLEL_LEVEL": 1}
    process = env.start(folder, **variables)
    support.wait_for(lambda: pid.exists() and pid.read_text())
    os.killpg(process.pid, signal.SIGINT)
    assert "opbuild: cannot" not in process.communicate(timeout=60)[1]
    support.wait_for(lambda: not os.path.exists(f"/proc/{pid.read_text().strip()}/cwd"))
    (tmp_path / "go").touch()
    assert "1 of 2 objects from the cache" in env.install(folder, **variables)


def test_only_an_old_tool_folder_whose_torch_is_gone_is_removed(cache, tmp_path):
    parent = places.writable().home / "tools"
    for name, torch in {"old": tmp_path / "gone", "recent": tmp_path / "gone", "old but in use": tmp_path}.items():
        (parent / name).mkdir(parents=True)
        (parent / name / "for-torch").symlink_to(torch)
        os.utime(parent / name, (0, 0) if "old" in name else None)
    new = tool_folder.provide(places.writable(), None)
    assert {path.name for path in parent.iterdir()} == {new.name, "recent", "old but in use"}


def test_a_project_whose_scripts_use_neither_tool_or_no_torch_is_left_alone(tmp_path):
    assert detection.inspect(project(tmp_path / "with", "by hand")) == (True, False)
    assert not detection.inspect(projects.project(tmp_path / "setuptools", files={"CMakeLists.txt": LISTS}))
    assert not detection.inspect(project(tmp_path / "no torch", "by hand", CMakeLists_txt="project(demo)"))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder.egg", "zipped.egg", "egg-info"])
def test_the_doctor_checks_what_setup_py_install_has_left(form, env, sound, broken):
    for name, library in {"good": sound, "bad": broken}.items():
        info = f"{name}-1-py3.egg-info" if form == "egg-info" else "EGG-INFO"
        files = {f"{name}/__init__.py": "", f"{name}/op.so": library, f"{info}/top_level.txt": f"{name}\n"}
        with zipfile.ZipFile(egg := env.folder / f"{name}-1-py3-linux.egg", "w") as archive:
            for path, data in (files | {f"{info}/PKG-INFO": f"Name: {name}\nVersion: 1\n"}).items():
                archive.writestr(path, data)
        if form == "zipped.egg":
            shutil.copy(egg, env.packages)
        else:
            shutil.unpack_archive(egg, env.packages if form == "egg-info" else env.packages / egg.name, "zip")
        (env.packages / f"{name}.pth").write_text(f"./{egg.name}\n")
    found = packages_in(env)
    assert (found["good"]["status"], found["bad"]["status"]) == ("loads", "BROKEN")
    assert "bad==1" not in json.dumps(found)  # it did not come from an index


@pytest.mark.nvcc
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_cuda_sources_are_built_for_the_named_gpu_and_are_reused_elsewhere(kind, install, tmp_path):
    cuda.major()
    for into, reused in {"env": 0, "other": 3}.items():
        env, said = install(
            "--cuda-arch", "9.0", project(tmp_path / f"for {into}/a b", kind, with_cuda=True), into=into
        )
        assert f"{reused} of 3 objects from the cache; checked" in said
        assert (images_in(env.packages), env.number()) == ({"sm_90"}, 1)


@pytest.mark.nvcc
@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.long
def test_an_editable_install_for_other_gpus_keeps_nothing_of_the_old_ones(kind, install, tmp_path):
    cuda.major()
    folder = project(tmp_path / "demo", kind, with_cuda=True)
    for arch in ("8.0", "9.0"):
        env, _ = install("--cuda-arch", arch, "-e", folder, *REBUILDS.get(kind, ()))
    (folder / "kernel.cu").write_text(projects.KERNEL.replace(" k", " edited"))
    env.run("-c", "import demo", cwd="/")
    assert all(b"edited" in library.read_bytes() for library in folder.rglob("op.*.so"))
    assert images_in(folder) == {"sm_90"}


@pytest.mark.nvcc
def test_with_no_nvcc_a_fetched_toolkit_serves_torchs_cmake_files(env, tmp_path):
    cuda.major()
    hide = cuda.HIDE_EVERY_NVCC.replace(
        'os.path.basename(path) != "nvcc"', '("nvcc" not in str(path) or "opbuild-" in str(path))'
    )
    (env.packages / "hide.py").write_text(hide)
    (env.packages / "hide.pth").write_text("import hide")
    folder = project(tmp_path / "demo", "by hand", with_cuda=True)
    assert "is fetched for the build" in env.opbuild("pip", "install", "--cuda-arch", "9.0", folder).stderr
    assert (images_in(env.packages), env.number()) == ({"sm_90"}, 1)


@pytest.mark.nvcc
def test_a_projects_own_architectures_give_way_in_its_device_link_too(install, tmp_path):
    cuda.major()
    own = 'set_target_properties(op PROPERTIES CUDA_ARCHITECTURES "75;80" CUDA_SEPARABLE_COMPILATION ON)\n'
    libraries = "target_link_libraries(op PRIVATE CUDA::cublas CUDA::cuda_driver)"
    folder = project(tmp_path / "demo", "scikit-build-core", with_cuda=True, CMakeLists_txt=LISTS + own + libraries)
    env, _ = install("--cuda-arch", "9.0", folder)
    assert images_in(env.packages) == {"sm_90"}


VESIN = """
from vesin_torch import NeighborList
points = torch.tensor([[0.0, 0, 0], [0, 0, 1], [0, 0, 5]], dtype=torch.float64)
found = NeighborList(cutoff=2.0, full_list=False).compute(points, torch.zeros(3, 3).double(), False, "ijd")
assert [each.tolist() for each in found] == [[0], [1], [1.0]]
"""
METATENSOR = """
from metatensor.torch import Labels
assert Labels(["a"], torch.tensor([[3], [5]])).position([5]) == 1
"""
OPEN = "torch.ops.load_library(*__import__('glob').glob(sys.prefix + '/lib/*/site-packages/{}'))"
CMAKES_CHECKS = ("CompilerId", "cmTC_", "a_dlink")  # these must really be compiled
# Each has the code that uses the package, and the requirements that this code needs.
ONCE = {
    "metatensor-torch==0.10.9": (METATENSOR, ["metatensor-core>=0.2.7,<0.3"]),
    "deepmd-gnn==0.2.0": (OPEN.format("deepmd_gnn/lib/libdeepmd_gnn.so"), []),
}


def install_real(requirement, folder, *, ok=True, settings=(), **how):
    """Install from the index for sm_80, and return the environment with what opbuild has said."""
    name = requirement.partition("=")[0]
    env = projects.Environment(folder / "env")
    variables, _ = projects.logging_tools(folder / "tools", cuda.find_toolkit("pip").nvcc, **how)
    words = (requirement, "--no-deps", "--no-binary", name, "--cuda-arch", "8.0")
    print(said := env.opbuild("pip", "install", *words, ok=ok, timeout=7200, **variables, **dict(settings)).stderr)
    return env, said


@pytest.mark.nvcc
def test_a_real_package_that_runs_cmake_computes_known_values(tmp_path, cache):
    env, said = install_real("vesin-torch==0.7.0", tmp_path, more_flags="-O0 -g0")  # for CI's sake
    assert re.search(r"vesin-torch 0.7.0: built 1 library .*; 0 of [1-9]\d+ objects from the cache; checked", said)
    env.run("-c", f"import torch\n{VESIN}", cwd="/")


@pytest.mark.packages
@pytest.mark.parametrize("requirement", ONCE)
def test_a_real_package_installs_whole(requirement, tmp_path, cache):
    env, said = install_real(requirement, tmp_path, more_flags="-O0 -g0")
    code, needs = ONCE[requirement]
    assert re.search(r"built \d+ librar.*; 0 of [1-9]\d* objects from the cache", said)
    if needs:
        env.run("-m", "pip", "install", *needs)
    assert packages_in(env)[requirement.partition("=")[0]]["status"] == "loads"
    env.run("-c", f"import sys, torch\n{code}", cwd="/")


@pytest.mark.packages
def test_natten_configures_and_one_kernel_compiles(tmp_path, cache):
    _, said = install_real("natten==0.21.7", tmp_path, ok=None, compiles_only=[*CMAKES_CHECKS, "reference/source_0.cu"])
    assert "opbuild: cannot" not in said
    real = [path for path in cache.glob("*/objects/*/*/*/unit.o") if path.stat().st_size > 100_000]
    assert list(map(cuda.images, real)) == [["sm_80"]]


@pytest.mark.packages
def test_deepmd_kit_configures_and_one_source_on_torchs_headers_compiles(tmp_path, cache):
    settings = {"DP_ENABLE_TENSORFLOW": 0, "CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"}
    _, said = install_real(
        "deepmd-kit==3.2.0", tmp_path, ok=None, settings=settings, compiles_only=[*CMAKES_CHECKS, "pt/print_summary"]
    )
    assert "opbuild: cannot" not in said
    assert any(b"enable_mpi" in path.read_bytes() for path in cache.glob("*/objects/*/*/*/unit.o"))
