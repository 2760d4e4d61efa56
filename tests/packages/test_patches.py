"""When the build of a package changes its process, and the guards that look at a caller."""

import sys

import pytest

from opbuild.toolchain import torch_build
from tests import support
from tests.projects import KERNEL, project

pytestmark = pytest.mark.slow
SETUP = (sys.executable, "setup.py", "build_ext", "--inplace")
STATE = """
import os, urllib.request, torch, torch.utils.cpp_extension as torchs

def state():
    owners = (urllib.request.OpenerDirector, torch.cuda, torchs, *torchs.BuildExtension.__mro__)
    return [dict(vars(owner)) for owner in owners], dict(os.environ)
"""


@pytest.mark.every_torch
def test_importing_a_name_changes_nothing_and_the_end_of_a_build_undoes_all(tmp_path):
    (tmp_path / "k.cu").touch()
    script = f"""{STATE}
import opbuild.cpp_extension as ours
before = state()
assert all(hasattr(ours, name) for name in ("BuildExtension", "CppExtension", "CUDAExtension"))
assert state() == before
ours.CppExtension("demo", ["demo.cpp"])
assert state() != before
from opbuild.packages import build
build.of_this_process().stack.close()
assert state() == before
"""
    (tmp_path / "setup.py").write_text(script)
    support.run(sys.executable, "setup.py", cwd=tmp_path)


@pytest.mark.every_torch
@pytest.mark.parametrize(("name", "begins"), [("setup.py", True), ("train.py", False)])
def test_importing_torch_begins_a_build_only_in_a_setup_script(tmp_path, name, begins):
    (tmp_path / name).write_text("import sys, torch; print('opbuild.packages.build' in sys.modules)")
    assert support.cli("run", "--", sys.executable, name, cwd=tmp_path).stdout == f"{begins}\n"


@pytest.fixture
def cuda_torch():
    if not torch_build.probe().cuda:
        pytest.skip("needs a CUDA build of torch")


@pytest.mark.every_torch
@pytest.mark.parametrize(("question", "is_the_scripts"), [("torch.cuda.is_available()", True), ("", False)])
def test_only_a_scripts_own_question_about_gpus_counts(cuda_torch, tmp_path, question, is_the_scripts):
    (tmp_path / "k.cu").touch()
    (tmp_path / "setup.py").write_text(f"import torch\ntorch.cuda.get_arch_list()  # which asks too\n{question}")
    said = support.cli("run", "--", sys.executable, "setup.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stderr
    assert ("saw no GPU" in said) == is_the_scripts


@pytest.mark.nvcc
@pytest.mark.parametrize("installs", [False, True])
def test_a_script_that_asks_for_the_toolkit_first_gets_it_or_the_fix(cuda_torch, tmp_path, cache, installs):
    before = f"""
        import opbuild.cpp_extension, torch.utils.cpp_extension as torchs
        torchs.CUDA_HOME = None  # as where only NVIDIA's wheels have a toolkit
        if {installs}: opbuild.cpp_extension.install()
    """
    extensions = "[CUDAExtension('demo', ['k.cu']) if torchs.CUDA_HOME else CppExtension('demo', ['demo.cpp'])]"
    options = {"before": before, "extensions": extensions, "origin": "opbuild.cpp_extension"}
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, **options)
    said = support.run(*SETUP, cwd=folder, TORCH_CUDA_ARCH_LIST="8.0").stderr
    assert ("CUDA sources get nvcc" in said, "call opbuild.cpp_extension.install()" in said) == (installs, not installs)
