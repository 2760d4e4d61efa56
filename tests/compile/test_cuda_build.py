"""Real nvcc, real libraries, a stand-in driver: pytest -m nvcc, on a CUDA build of torch."""

import re
import shutil
import struct
import sys
from pathlib import Path

import pytest
import torch

from opbuild.probe import toolkit
from tests import support
from tests.support import cli_json, need, python

pytestmark = pytest.mark.nvcc
LOAD = "import opbuild; i = opbuild.load('fused_adam').info; print(i.target, i.origin)"


def _toolkit(*origins):
    if not torch.version.cuda:
        support.lacking("torch is a CPU build")
    found = [toolkit.inspect(c, (need("g++"),)) for c in toolkit.candidates() if c.origin in origins]
    return next((t for t in found if not t.problem), None) or support.lacking(f"there is no {origins[0]} CUDA toolkit")


def _home(folder, nvcc, first=""):
    """A CUDA_HOME that holds nothing but a wrapper script, which is how many sites install nvcc."""
    return support.script(folder / "bin/nvcc", f'{first}\nexec {nvcc} "$@"').parent.parent


@pytest.fixture(scope="module")
def wheels():
    return _toolkit("pip")


def images(library):
    """What the binary's fat binaries really hold, read from their entry headers."""
    data, found = Path(library).read_bytes(), []
    for start in (match.start() for match in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", data)):
        at, end = start + 16, start + 16 + struct.unpack_from("Q", data, start + 8)[0]
        while at < end <= len(data):
            kind, header, payload, arch, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, at)
            suffix = "a" if flags & 1 << 20 else "f" if flags & 1 << 21 else ""
            found.append(f"{'compute' if kind == 1 else 'sm'}_{arch}{suffix}")
            at += header + payload
    return sorted(found)


@pytest.mark.parametrize("origins", [("pip",), ("PATH", "system")])
def test_the_library_holds_exactly_the_planned_architectures_and_opens_with_no_driver(cache, tmp_path, origins):
    stray = {"NVCC_APPEND_FLAGS": "-gencode arch=compute_75,code=sm_75 --use_fast_math", "TORCH_CUDA_ARCH_LIST": "8.6"}
    home = _home(tmp_path, _toolkit(*origins).nvcc)
    [op] = cli_json("prebuild", "fused_adam", "--cuda-arch", "9.0a;8.0+PTX sm_80", CUDA_HOME=home, **stray)["ops"]
    assert images(op["path"]) == ["compute_80", "sm_80", "sm_90a"]
    assert not re.search("torch|cudart|c10|stdc|PATH", support.run("readelf", "-d", op["path"]).stdout)
    assert python(LOAD, PATH="", CUDA_VISIBLE_DEVICES="").stdout.split() == ["sm_80+PTX,sm_90a", "cache"]


def test_each_machine_builds_for_its_gpus_and_takes_a_stored_variant_that_fits(cache, driver, wheels):
    def load(gpus, version=13000, ok=True, **variables):
        done = python(LOAD, ok=ok, **driver(gpus, version), **variables)
        return done.stdout.split() if ok else done.stderr

    assert load("90,80", TORCH_CUDA_ARCH_LIST="8.0+PTX") == ["sm_80+PTX", "built"]
    assert load("86", PATH="") == ["sm_80+PTX", "cache"]
    assert load("120", OPBUILD_NO_COMPILE=1) == ["sm_80+PTX", "cache"]
    assert load("120,75") == ["sm_75,sm_120", "built"]
    assert load("120") == ["sm_75,sm_120", "cache"]
    assert "needs a newer driver" in load("80", 12020, ok=False, OPBUILD_NO_COMPILE=1)
    assert "Fake 70 (sm_70)" in load("70", ok=False, CUDA_HOME=Path(wheels.nvcc).parent.parent)


def test_a_list_that_the_gpu_meets_only_through_ptx_is_not_planned_again(cache, driver, wheels):
    variables = driver("90") | {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}
    assert python(LOAD, **variables).stdout.split() == ["sm_80+PTX", "built"]
    assert python(LOAD, **variables).stderr == ""
    assert python(LOAD, **driver("90")).stdout.split() == ["sm_90", "built"]


def test_with_no_gpu_prebuild_prints_its_default_and_a_load_asks_for_a_list(cache, driver, wheels):
    [op] = cli_json("prebuild", "fused_adam", "--dry-run", **driver(""))["ops"]
    assert re.search(r"default is built: 7\.5 .*\+PTX", op["reasons"][-1])
    assert "TORCH_CUDA_ARCH_LIST" in python(LOAD, ok=False, **driver("")).stderr


def test_a_stale_and_a_broken_nvcc_on_path_are_listed_and_passed_over(tmp_path, wheels):
    stale = (
        'case "$1" in --version) echo "release 11.5, V11.5.119"; exit;; --list-gpu-code) echo sm_35 sm_87; exit;; esac'
    )
    homes = [_home(tmp_path / "stale", wheels.nvcc, stale), _home(tmp_path / "broken", wheels.nvcc, "exit 3")]
    (link := tmp_path / "link/bin").mkdir(parents=True)
    (link / "nvcc").symlink_to(wheels.nvcc)
    dry = ("prebuild", "fused_adam", "--cuda-arch", "12.0", "--dry-run")
    [op] = cli_json(*dry, PATH=f"{homes[0]}/bin:{homes[1]}/bin:/usr/bin:/bin")["ops"]
    assert re.search("(?s)nvcc 11.5 .*builds sm_35 to sm_87.*broken/bin/nvcc.*status 3", "\n".join(op["reasons"]))
    assert "unset CUDA_HOME" in cli_json(*dry, ok=False, CUDA_HOME=homes[0])["error"]["fix"]
    assert "CUDA_HOME" in cli_json(*dry, CUDA_HOME=link.parent)["ops"][0]["tools"]


def test_a_gcc_that_is_too_new_gives_way_to_another_or_names_the_version_needed(tmp_path, wheels):
    future = support.wrapper(tmp_path, after="-U__GNUC__ -D__GNUC__=99 -w")
    dry = ("prebuild", "fused_adam", "--cuda-arch", "9.0", "--dry-run")
    [op] = cli_json(*dry, CXX=future)["ops"]
    assert "site-c++" not in op["tools"]
    assert re.search(r"with site-c\+\+: unsupported GNU version! gcc versions later than \d+", op["reasons"][-1])


@pytest.mark.parametrize("arch", ["75", "90", "120"])
def test_the_kernels_spill_nothing_and_move_16_bytes_at_a_time_with_exact_arithmetic(tmp_path, wheels, arch):
    [op] = cli_json("prebuild", "fused_adam", "--cuda-arch", arch, "--dry-run")["ops"]
    source = support.ROOT / "csrc/fused_adam.cu"
    report = support.run(wheels.nvcc, *op["nvcc_flags"], "-Xptxas=-v", "--keep", "-c", source, cwd=tmp_path).stderr
    kernels = (tmp_path / "fused_adam.ptx").read_text().split(".entry ")[1:]
    assert re.findall(r"\d+ bytes stack frame.*", report) == [
        "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    ] * len(kernels)
    assert len(kernels) == 5
    for kernel in kernels:
        steps = "step_kernel" in kernel.splitlines()[0]
        assert len(re.findall(r"ld\.global\S*\.(?:v4\.[ubf]32|v2\.[ub]64)", kernel)) >= (4 if steps else 1)
        assert len(re.findall(r"st\.global\S*\.(?:v4\.[ubf]32|v2\.[ub]64)", kernel)) >= (3 if steps else 0)
        assert not re.search(r"fma\.|\.approx|\.ftz|\.global\.[ub]8", kernel)


def test_the_doctor_says_built_and_not_run_without_a_gpu(driver, wheels):
    assert cli_json("doctor", **driver(""))["ops"]["fused_adam"]["status"] == "built, not run"


def test_the_doctor_fails_when_a_gpu_is_listed_but_cannot_step(driver, wheels):
    assert cli_json("doctor", ok=False, **driver("90"))["ops"]["fused_adam"]["status"] == "FAILED"


def test_a_users_cuda_op_builds_against_torchs_headers_with_a_slim_toolkit(tmp_path, wheels):
    (tmp_path / "k.cu").write_text("__global__ void k(float* x) { *x = 1; }\nvoid launch(float* x) { k<<<1, 1>>>(x); }")
    (tmp_path / "k.cpp").write_text(
        "#include <cusparse.h>\n#include <c10/cuda/CUDAStream.h>\n#include <pybind11/pybind11.h>\n"
        "void launch(float*);\n"
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", [] { launch(nullptr); }); m.attr("n") = 4; }'
    )
    code = """
        from opbuild import CUDAOpBuilder
        class Builder(CUDAOpBuilder):
            NAME, MIN_COMPUTE_CAPABILITY = "own_cuda", 8
            def sources(self): return ["k.cu", "k.cpp"]
            def extra_ldflags(self): return ["-lcurand"]
            def nvcc_args(self): return [*super().nvcc_args(), *self.compute_capability_args(), "-arch=sm_75"]
        assert "-gencode=arch=compute_90,code=sm_90" in Builder().builder().extra_compile_args["nvcc"]
        print(Builder().load().n, Builder().load().__file__)
    """
    done = python(code, cwd=tmp_path, TORCH_CUDA_ARCH_LIST="7.5 9.0", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split()[0] == "4"
    assert images(done.stdout.split()[1]) == ["sm_90"]
    assert "-arch=sm_75 gives way" in done.stderr


def test_a_wheel_holds_a_fat_fused_adam_and_no_path_of_this_machine(tmp_path, wheels):
    source = support.copy_of_project(tmp_path / "source")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source]
    support.run(*command, cwd=tmp_path, PYTHONPATH=None, OPBUILD_PREBUILD=1, TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX")
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    *cpu, fused = support.libraries(tmp_path / "site/opbuild/prebuilt")
    assert (len(cpu) > 1, images(fused)) == (True, ["compute_90", "sm_80", "sm_90"])
    assert not any(path.encode() in fused.read_bytes() for path in (str(tmp_path), sys.prefix))
    assert wheel.stem.split("-")[-1] in support.run(sys.executable, "-m", "auditwheel", "show", wheel).stdout
    assert python(LOAD, cwd=tmp_path / "site", PYTHONPATH=None, PATH="").stdout.split()[1] == "wheel"


def test_a_containers_stale_list_does_not_keep_the_op_from_the_gpu(cache, driver, wheels):
    done = python(LOAD, **driver("90"), TORCH_CUDA_ARCH_LIST="3.0 9.0+PTX")
    assert done.stdout.split() == ["sm_90", "built"]
    assert "TORCH_CUDA_ARCH_LIST" in done.stderr
