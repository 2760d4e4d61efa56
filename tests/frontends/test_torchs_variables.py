"""With a real nvcc: the variables that torch and nvcc read, the device link, and the files that nvcc leaves."""

import ctypes
import os

import pytest

from opbuild import cpp_extension
from opbuild.jit.loading import loader
from tests import cuda, support

pytestmark = pytest.mark.nvcc


@pytest.fixture
def op(tmp_path, cache, monkeypatch, capfd):
    """Loads a CUDA source with these variables, as a new process would. Gives its N, and whether it was built."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")

    def loaded(opening="", variables=None, more_sources=(), **arguments):
        (tmp_path / "k.cu").write_text(f'{opening}\nextern "C" int number() {{ return N; }}')
        with monkeypatch.context() as patch:
            patch.setattr(loader, "_versions", {})
            for name, value in (variables or {}).items():
                patch.setenv(name, str(value))
            capfd.readouterr()
            library = cpp_extension.load("k", ["k.cu", *more_sources], is_python_module=False, **arguments)
        return ctypes.CDLL(library).number(), "building k" in capfd.readouterr().err

    return loaded


def setting(name, folder, number):
    """The value of a variable with which N is `number`."""
    nvcc = cuda.find_toolkit("pip").nvcc
    support.script(folder / "bin/nvcc", f'exec {nvcc} -DN={number} "$@"')
    (folder / "include").mkdir()
    (folder / "include/n.h").write_text(f"#define N {number}")
    return {
        "CUDA_HOME": folder,
        "NVCC_APPEND_FLAGS": f"-DN={number}",
        "PYTORCH_NVCC": f"env {nvcc} -DN={number}",
        "CC": support.script(folder / "cc", f'exec gcc -DN={number} "$@"'),
        "CUDA_INC_PATH": folder / "include",
        "CUDNN_HOME": folder,
    }[name]


@pytest.mark.parametrize(
    "name", ["CUDA_HOME", "NVCC_APPEND_FLAGS", "PYTORCH_NVCC", "CC", "CUDA_INC_PATH", "CUDNN_HOME"]
)
def test_each_value_of_a_variable_has_its_effect_and_its_own_entry(op, tmp_path, name):
    values = {number: setting(name, tmp_path / str(number), number) for number in (1, 2)}
    found = [op("#ifndef N\n#include <n.h>\n#endif", {name: values[number]}) for number in (1, 2, 1)]
    assert found == [(1, True), (2, True), (1, False)]


def test_the_users_cudnn_comes_before_the_one_in_torchs_wheels(op, tmp_path):
    home = setting("CUDNN_HOME", tmp_path / "cudnn", 7)
    (home / "include/n.h").rename(home / "include/cudnn.h")
    assert op("#include <cudnn.h>", {"CUDNN_HOME": home}) == (7, True)


def test_cc_compiles_only_the_host_code_of_cuda_sources(op, tmp_path):
    (tmp_path / "host.cpp").write_text(
        "#ifdef N\n#error CC compiled this\n#endif\n#include <string>\nstd::string text(40, 'x');"
    )
    assert op(variables={"CC": setting("CC", tmp_path / "1", 1)}, more_sources=["host.cpp"]) == (1, True)


def test_another_host_compiler_in_the_flags_or_behind_a_link_is_noticed(op, tmp_path):
    compilers = {number: setting("CC", tmp_path / str(number), number) for number in (1, 2)}
    for number, compiler in compilers.items():
        assert op(extra_cuda_cflags=["-ccbin", str(compiler)])[0] == number
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(str(number))
        assert op(variables={"CC": tmp_path / "current/cc"})[0] == number


def test_relocatable_device_code_is_linked(op, cache, tmp_path):
    (tmp_path / "other.cu").write_text("__device__ int other() { return 3; }")
    opening = "#define N 1\n__device__ int other();\n__global__ void kernel(int* x) { *x = other(); }"
    assert op(opening, more_sources=["other.cu"], extra_cuda_cflags=["-rdc=true"]) == (1, True)
    [library] = support.libraries(cache)
    assert {"_Z6kernelPi", "_Z5otherv"} <= set(cuda.dump("-symbols", library).split())


def test_what_nvcc_keeps_is_in_the_build_directory(op, tmp_path):
    (tmp_path / "build").mkdir()
    op("#define N 1\n__global__ void kernel() {}", extra_cuda_cflags=["--keep"], build_directory="build")
    assert ".entry _Z6kernelv" in (tmp_path / "build/k.ptx").read_text()


def test_an_object_does_not_depend_on_the_number_of_jobs(op, cache):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("nvcc would get one thread either way")
    for jobs, library in ((2, "-lm"), (1, "-ldl")):
        op("#define N 1", {"MAX_JOBS": jobs, "TORCH_CUDA_ARCH_LIST": "8.0 9.0"}, extra_ldflags=[library])
    first, second = (log.read_text() for log in sorted(cache.glob("*/logs/*"), key=os.path.getmtime))
    assert ("--threads=2" in first, "# reused" in second) == (True, True)
