"""`opbuild pip`, with real installers and made-up packages."""

import os
import signal
import sysconfig

import pytest

from tests import projects, support
from tests.projects import FROM_ANOTHER_TORCH, Environment, module, project

pytestmark = pytest.mark.slow

TWO = "[CppExtension(name, [name + '.cpp']) for name in ('demo', 'other')]"
BACKEND = "[build-system]\nbuild-backend = {!r}\nrequires = ['setuptools', {!r}]\n"
IS_IN_PRIVATE = "import helper; assert 'opbuild-build' in helper.__file__, helper.__file__"


def test_two_packages_build_with_private_requirements(each_env, tmp_path, index):
    env = each_env
    projects.wheel(index, "helper", "1", {"helper.py": ""}, requires=["torch"])
    requires = ["setuptools", "torch<1", "helper"]
    projects.sdist(project(tmp_path / "demo", before=IS_IN_PRIVATE, requires=requires), index)
    projects.wheel(index, "late", "1", {"late.py": ""})
    (unrelated := tmp_path / "unrelated").mkdir()
    (unrelated / "setup.py").write_text(
        "import sys, setuptools\nif 'bdist_wheel' in sys.argv: import late\n"
        "setuptools.setup(name='unrelated', version='1', setup_requires=['late'])"
    )
    (tmp_path / "wanted.txt").write_text(f"\ufeff--find-links ./index  # ours\r\ndemo\r\n{unrelated}\r\n")

    said = env.install("-r", "wanted.txt", cwd=tmp_path)
    assert said.count("asks for torch<1 to build; it gets the installed torch") == 1
    assert said.splitlines()[-1].startswith("opbuild: demo 1: built 1 library for the CPU and torch ")
    assert f"in the environment {env.folder}/venv; 0 of 1 objects from the cache; " in said.splitlines()[-1]
    assert (env.installed, env.number()) == (["demo-1", "unrelated-1"], 1)


def test_a_failed_install_ends_with_one_message_and_resumes_in_any_folder_and_environment(env, tmp_path):
    files = {"other.cpp": "int a = oops;\nint b = again;\n", "demo.cpp": module("demo", "sizeof __FILE__ > 0")}
    options = {"extensions": TWO, "command": "BuildExtension.with_options(use_ninja=False)"}
    said = env.install(projects.sdist(project(tmp_path / "a", files=files, **options), tmp_path / "i"), ok=False)
    *_, message = said.split("\nopbuild: ")
    assert message.startswith("cannot build demo\n  found   other.cpp:1:9: error:")
    assert "int b = again;" in message
    assert said.count("int b = again;") == 1
    assert not env.installed

    mended = projects.sdist(
        project(tmp_path / "b", files=files | {"other.cpp": module("other")}, **options), tmp_path / "i"
    )
    assert "1 of 2 objects from the cache" in env.install(mended)
    second = Environment(tmp_path / "second")
    variables, log = projects.logging_tools(tmp_path / "tools")
    assert "0 of 2 objects" in second.install(mended, "--no-cache-dir", **variables)  # these are other compilers
    assert len(projects.compiles_in(log)) == 2
    third = Environment(tmp_path / "third")
    assert "2 of 2 objects" in third.install(mended, "--no-cache-dir", **variables)
    assert (projects.compiles_in(log), third.number("other")) == ({}, 1)


def test_ctrl_c_ends_as_with_pip_and_what_was_compiled_is_kept(env, tmp_path, cache):
    folder = project(tmp_path / "a", extensions=TWO, files={"other.cpp": module("other")})
    hold = (
        f'case "$*" in *"other.cpp -o"*.o) [ -e {tmp_path}/go ] || {{ echo $$ >{tmp_path}/pid; exec sleep 99; }};; esac'
    )
    variables = {"CXX": support.wrapper(tmp_path, first=hold)}
    process = env.start(folder, **variables)
    support.wait_for(lambda: (tmp_path / "pid").exists() and list(cache.glob("*/objects/*/*/*/unit.o")))
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said, "Operation cancelled by user" in said) == (1, False, True)
    support.wait_for(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cwd"))
    (tmp_path / "go").touch()
    assert "1 of 2 objects from the cache" in env.install(folder, **variables)


SWALLOWS = """
class Forgiving(BuildExtension):
    def build_extensions(self):
        try:
            super().build_extensions()
        except Exception:
            self.extensions = []
"""


def test_a_swallowed_failure_is_reported_again_though_pip_has_cached_the_wheel(env, tmp_path):
    options = {"before": SWALLOWS, "command": "Forgiving", "files": {"demo.cpp": "#include <THC/THC.h>"}}
    folder, index = project(tmp_path / "a", **options), tmp_path / "index"
    (folder / "build/lib").mkdir(parents=True)
    (folder / "setup.cfg").write_text("[build]\nbuild_lib = build/lib")
    (folder / f"build/lib/demo{sysconfig.get_config_var('EXT_SUFFIX')}").write_text("from an earlier build")
    projects.sdist(folder, index)
    said = env.install("-f", index, "demo")
    assert "gone on after this failure" in said
    assert "include <ATen/cuda/CUDAContext.h> in its place" in said.split("\nopbuild: ")[-1]
    assert not list(env.packages.glob("*.so"))

    said = env.install("-f", index, "--force-reinstall", "demo")
    assert "pip's cached wheel of demo left out some ops" in said
    assert "gone on after this failure" in said


AS_PLAIN_PIP_TAKES_IT = """
from build import mine
from setuptools import Extension
plain = Extension("plain", ["plain.cpp"], include_dirs=["include"], extra_compile_args=["-std=c++11"])
unlinkable = CppExtension("unlinkable", ["demo.cpp"], libraries=["nowhere"], optional=True)
"""


def test_what_plain_pip_installs_is_installed(env, tmp_path):
    files = {"build.py": "mine = 1", "plain.cpp": module("plain", 1, "void f() throw(int) {}")}
    files |= {"pyproject.toml": BACKEND.format("setuptools.build_meta:__legacy__", "wheel; python_version < '3'")}
    extensions = "[CppExtension('demo', ['demo.cpp']), plain, unlinkable]"
    folder = project(tmp_path / "a", files=files, extensions=extensions, before=AS_PLAIN_PIP_TAKES_IT)
    (folder / "examples").mkdir()
    (folder / "examples/old.so").write_bytes(projects.library(tmp_path / "old", FROM_ANOTHER_TORCH))
    projects.wheel(tmp_path / "index", "backend", "1", {"backend.py": "from setuptools.build_meta import *"})
    (other := tmp_path / "other").mkdir()
    (other / "pyproject.toml").write_text(f"{BACKEND.format('backend', 'backend')}[project]\nname='other'\nversion='1'")
    said = env.install("-f", tmp_path / "index", "-e", folder, "-e", other)
    assert "cannot find -lnowhere" in said
    assert (env.number(), env.number("plain"), env.installed) == (1, 1, ["demo-1", "other-1"])


def test_an_editable_install_that_does_not_load_leaves_the_old_library_in_the_checkout(env, tmp_path, index, broken):
    env.install("-e", folder := project(tmp_path / "a"))
    (folder / "demo.cpp").write_text(module("demo", 2, FROM_ANOTHER_TORCH))
    said = env.install("-e", folder, ok=False)
    assert "demo 1 was built, but cannot run here" in said
    assert env.number() == 1

    (folder / "demo.cpp").write_text(module("demo", 3))
    env.install("-e", folder, projects.package_wheel(index, {"op.so": broken}, name="other"), ok=False)
    assert env.number() == 1


DOWNLOADS = """
import shutil, urllib.error, urllib.request
from setuptools.command.bdist_wheel import bdist_wheel
class Downloading(bdist_wheel):
    def run(self):
        try:
            urllib.request.urlretrieve(os.environ["READY_WHEEL"], "ready")
        except urllib.error.HTTPError:
            return super().run()
        os.makedirs(self.dist_dir, exist_ok=True)
        shutil.move("ready", os.path.join(self.dist_dir, os.path.basename(os.environ["READY_WHEEL"])))
"""


@pytest.mark.parametrize(("ready", "number"), [("fits", 7), ("for another torch", 1), ("out of reach", 1)])
def test_a_wheel_that_setup_py_downloads_is_taken_only_if_it_fits(env, tmp_path, ready, number):
    opening = projects.USES_TORCH if ready == "fits" else FROM_ANOTHER_TORCH
    url = projects.native_wheel(tmp_path / "ready", module("demo", 7, opening)).as_uri()
    url = f"http://127.0.0.1:{support.free_port()}/demo.whl" if ready == "out of reach" else url
    folder = project(tmp_path / "a", before=DOWNLOADS, command="BuildExtension, 'bdist_wheel': Downloading")
    said = env.install(folder, READY_WHEEL=url, no_proxy="127.0.0.1")
    assert (env.number(), "used a prebuilt wheel" in said) == (number, ready == "fits")


@pytest.mark.parametrize("words", [("wheel", "-w"), ("install", "--target")])
def test_a_broken_wheel_with_no_source_is_not_left_in_a_folder(env, tmp_path, words):
    projects.native_wheel(index := tmp_path / "index", module("demo", 7, FROM_ANOTHER_TORCH))
    said = env.opbuild("pip", *words, tmp_path / "out", "--no-index", "-f", index, "demo", ok=False).stderr
    assert "demo 1 was built for another torch" in said.split("\nopbuild: ")[-1]
    assert not projects.files_in(tmp_path / "out")


def test_a_broken_wheel_does_not_take_the_place_of_an_earlier_one(env, tmp_path):
    words = ("pip", "wheel", "--no-index", "-w", tmp_path / "out", folder := project(tmp_path / "a"))
    env.opbuild(*words)
    [(wheel, good)] = [(path, path.read_bytes()) for path in (tmp_path / "out").iterdir()]
    (folder / "demo.cpp").write_text(module("demo", 7, FROM_ANOTHER_TORCH))
    assert "was built, but cannot run here" in env.opbuild(*words, ok=False).stderr
    assert wheel.read_bytes() == good


def test_a_script_that_imports_pkg_resources_gets_it_and_the_environment_does_not(tmp_path, cache):
    env = Environment(tmp_path / "env", without=["pkg_resources"])
    folder = project(tmp_path / "a", before="import pkg_resources; assert pkg_resources.get_distribution('torch')")
    assert env.opbuild("pip", "install", folder).stderr.count("imports pkg_resources") == 1
    assert env.installed == ["demo-1"]


def test_a_package_whose_library_opens_and_whose_python_code_fails_is_not_called_checked(env, tmp_path):
    files = {"old/__init__.py": "print('noise'); from torch import _six", "setup.cfg": "[options]\npackages = old"}
    said = env.install(project(tmp_path / "a", files=files, extensions="[CppExtension('old.demo', ['demo.cpp'])]"))
    assert "objects from the cache; but `import old` fails with ImportError: cannot import name '_six'" in said
    assert "noise" not in said


@pytest.mark.parametrize("words", [("help", "install"), ("uninstall", "wheel"), ()])
def test_any_other_command_is_refused(words):
    assert "pip needs a command" in support.cli("pip", *words, ok=False).stderr


def test_pips_own_failure_keeps_its_status(env):
    assert env.opbuild("pip", "install", "--no-such-option", ok=False).returncode == 2


def test_with_no_torch_a_build_that_wants_it_says_to_install_that_first(tmp_path, index):
    env, plain = Environment(tmp_path / "env", without=["torch"]), projects.wheel(index, "demo", "1", {"demo.py": ""})
    said = env.install(projects.source_of(plain, tmp_path / "a", before="import torch"), ok=False)
    assert "install torch first" in said.split("\nopbuild: ")[-1]
    env.install(projects.wheel(index, "demo", "1", {"demo.py": ""}))
    assert env.installed == ["demo-1"]


def test_an_absent_requirement_excuses_a_missing_library_and_not_a_missing_symbol(env, tmp_path):
    code = module("demo", 1, f"{projects.USES_TORCH}int left_out();\nint f() {{ return left_out(); }}\n")
    lacks_a_symbol = projects.native_wheel(tmp_path / "i", code, requires=["absent"])
    assert "needs left_out(), which nothing defines" in env.install("--no-deps", lacks_a_symbol, ok=False)
    assert not env.installed

    (its_library := tmp_path / "libabsent.so").write_bytes(projects.library(tmp_path, "int left_out() { return 1; }"))
    flags = ("-Wl,--no-as-needed", f"-L{its_library.parent}", "-labsent")
    lacks_a_library = projects.native_wheel(tmp_path / "i", code, *flags, version="2", requires=["absent"])
    assert "that may be in absent, which it requires" in env.install("--no-deps", lacks_a_library)
    assert env.installed == ["demo-2"]


def test_a_failure_in_setuptools_itself_gets_one_message_at_the_end(env, tmp_path):
    folder = project(tmp_path / "demo", extensions="[CppExtension('demo', [os.path.abspath('demo.cpp')])]")
    (folder / "pyproject.toml").write_text(
        "[project]\nname = 'demo'\nversion = '1'\n[tool.setuptools]\npackages = ['plain']"
    )
    (folder / "plain").mkdir()
    (folder / "plain/__init__.py").touch()  # setuptools objects while it collects the data of Python packages
    said = env.install(folder, ok=False)
    assert said.count("\nopbuild: ") == 1
    assert said.split("\nopbuild: ")[-1].startswith("cannot build demo\n")
    assert "setup script specifies an absolute path" in said.split("\nopbuild: ")[-1]


@support.on_x86
def test_the_line_names_the_cpu_that_a_wheel_needs(env, tmp_path):
    folder = project(tmp_path / "a", extensions="[CppExtension('demo', ['demo.cpp'], extra_compile_args=['-mavx2'])]")
    assert "built 1 library for CPUs with avx2, avx, " in env.opbuild("pip", "wheel", "-w", tmp_path, folder).stderr
