"""Real nvcc, real libraries, a stand-in driver: pytest -m nvcc, on a CUDA build of torch."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests import cuda, support
from tests.cuda import LOAD, images, wrapper_home
from tests.support import cli_json, python

pytestmark = pytest.mark.nvcc


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    """Most of these tests ask what is built, and not how good its code is."""
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=max")


@pytest.fixture(scope="module")
def wheels():
    return cuda.find_toolkit("pip")


@pytest.mark.parametrize("origins", [("pip",), ("PATH", "system")])
def test_the_library_holds_exactly_the_planned_architectures_and_opens_with_no_driver(cache, tmp_path, origins):
    stray = {"NVCC_APPEND_FLAGS": "-gencode arch=compute_75,code=sm_75 --use_fast_math", "TORCH_CUDA_ARCH_LIST": "8.6"}
    home = wrapper_home(tmp_path, cuda.find_toolkit(*origins).nvcc)
    [op] = cli_json("prebuild", "fused_adam", "--cuda-arch", "9.0a;8.0+PTX sm_80", CUDA_HOME=home, **stray)["ops"]
    assert images(op["path"]) == ["compute_80", "sm_80", "sm_90a"]
    assert not re.search("torch|cudart|c10|stdc|PATH", support.run("readelf", "-d", op["path"]).stdout)
    assert python(LOAD, PATH="", CUDA_VISIBLE_DEVICES="").stdout.split() == ["sm_80+PTX,sm_90a", "cache"]


def test_each_machine_builds_for_its_gpus_and_takes_a_stored_variant_that_fits(cache, driver, wheels):
    def load(gpus, version=support.NEWEST_DRIVER, ok=True, **variables):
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
    homes = [
        wrapper_home(tmp_path / "stale", wheels.nvcc, stale),
        wrapper_home(tmp_path / "broken", wheels.nvcc, "exit 3"),
    ]
    (link := tmp_path / "link/bin").mkdir(parents=True)
    (link / "nvcc").symlink_to(wheels.nvcc)
    dry = ("prebuild", "fused_adam", "--cuda-arch", "12.0", "--dry-run")
    [op] = cli_json(*dry, PATH=f"{homes[0]}/bin:{homes[1]}/bin:/usr/bin:/bin")["ops"]
    assert re.search("(?s)nvcc 11.5 .*builds sm_35 to sm_87.*broken/bin/nvcc.*status 3", "\n".join(op["reasons"]))
    for home in homes:
        assert cli_json(*dry, CUDA_HOME=home)["ops"][0]["tools"].startswith("NVRTC")
    assert (
        "unset CUDA_HOME" in cli_json(*dry, ok=False, CUDA_HOME=homes[0], OPBUILD_CUDA_COMPILER="nvcc")["error"]["fix"]
    )
    assert "CUDA_HOME" in cli_json(*dry, CUDA_HOME=link.parent)["ops"][0]["tools"]


def test_a_gcc_that_is_too_new_gives_way_to_another_or_names_the_version_needed(tmp_path, wheels):
    future = support.wrapper(tmp_path, after="-U__GNUC__ -D__GNUC__=99 -w")
    dry = ("prebuild", "fused_adam", "--cuda-arch", "9.0", "--dry-run")
    [op] = cli_json(*dry, CXX=future)["ops"]
    assert "site-c++" not in op["tools"]
    assert re.search(r"with site-c\+\+: unsupported GNU version! gcc versions later than \d+", op["reasons"][0])


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ('case "$*" in *-cubin*) set -- -Xcompiler=-U__GNUC__,-D__GNUC__=99 "$@";; esac', "unsupported GNU version"),
        (
            'case "$*" in *--dryrun*) ;; *-cubin*) echo "ptxas fatal : Unsupported .version"; exit 1;; esac',
            "ptxas fatal",
        ),
    ],
)
def test_an_nvcc_that_works_with_no_host_compiler_gives_way_to_nvrtc(tmp_path, wheels, flaw, reason):
    home = wrapper_home(tmp_path, wheels.nvcc, flaw)
    [op] = cli_json("prebuild", "fused_adam", "--cuda-arch", "9.0", "--dry-run", CUDA_HOME=home)["ops"]
    assert re.search(f"NVRTC is used because no nvcc suits: nvcc .*{reason}", "\n".join(op["reasons"]))


@pytest.mark.parametrize("which", ["newest", "oldest"])
def test_each_end_of_the_range_builds_exact_code_with_48_kb_in_flight_and_no_spill(cache, wheels, which):
    oldest = os.environ.get("OLDEST_CUDA_HOME") or support.lacking("OLDEST_CUDA_HOME names no toolkit for CUDA 12.0")
    home, version = (oldest, "12.0") if which == "oldest" else (Path(wheels.nvcc).parent.parent, "13.")
    [op] = cli_json("prebuild", "fused_adam", "--cuda-arch", "8.0 9.0+PTX", CUDA_HOME=home, NVCC_APPEND_FLAGS=None)[
        "ops"
    ]
    assert op["tools"].startswith(f"nvcc {version}")
    reader = oldest if which == "oldest" else None  # a newer cuobjdump cannot read its sm_90 code
    cuda.assert_exact_arithmetic(cuda.dump("-ptx", op["path"], home=reader))
    for arch in ("sm_80", "sm_90"):
        cuda.assert_enough_in_flight(op["path"], arch, reader)


def test_a_display_card_that_cuda_13_has_dropped_is_left_out_once_and_named(cache, driver, wheels):
    first = python(LOAD, **driver("90,61"))
    assert first.stdout.split() == ["sm_90", "built"]
    assert "sm_61 is left out" in first.stderr
    second = python(LOAD, **driver("90,61"))
    assert (second.stdout.split(), second.stderr) == (["sm_90", "cache"], "")


def test_the_doctor_says_built_and_not_run_without_a_gpu(driver, wheels):
    assert cli_json("doctor", "fused_adam", **driver(""))["ops"]["fused_adam"]["status"] == "built, not run"


def test_the_doctor_fails_when_a_gpu_is_listed_but_cannot_step(driver, wheels):
    assert cli_json("doctor", "fused_adam", ok=False, **driver("90"))["ops"]["fused_adam"]["status"] == "FAILED"


def test_a_users_cuda_op_builds_against_torchs_headers_with_a_slim_toolkit(tmp_path, wheels):
    (tmp_path / "k.cu").write_text("__global__ void k(float* x) { *x = 1; }\nvoid launch(float* x) { k<<<1, 1>>>(x); }")
    (tmp_path / "k.cpp").write_text(
        "#include <curand.h>\n#include <cusparse.h>\n#include <c10/cuda/CUDAStream.h>\n#include <pybind11/pybind11.h>\n"
        "void launch(float*);\n"
        "int version() { int found = 0; curandGetVersion(&found); return found; }\n"  # the newest torch lacks cuRAND
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("go", [] { launch(nullptr); }); m.attr("n") = version(); }'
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
    assert int(done.stdout.split()[0]) > 10000
    assert images(done.stdout.split()[1]) == ["compute_75", "sm_75", "sm_90"]


def test_a_library_in_an_ops_own_folder_wins_over_the_one_in_nvidias_wheel(cache, tmp_path, wheels):
    (tmp_path / "own.c").write_text("int own_number(void) { return 7; }")
    support.run("gcc", "-shared", "-fPIC", "own.c", "-o", "libcusparse.so", cwd=tmp_path)
    (tmp_path / "k.cu").write_text('extern "C" int own_number();\n' + support.c_module("own_cuda", "own_number()"))
    code = f"""
        from opbuild import CUDAOpBuilder
        class Builder(CUDAOpBuilder):
            NAME = "own_cuda"
            def sources(self): return ["k.cu"]
            def extra_ldflags(self): return ["-L{tmp_path}", "-Wl,-rpath,{tmp_path}", "-lcusparse"]
        print(Builder().load().number)
    """
    assert python(code, cwd=tmp_path, TORCH_CUDA_ARCH_LIST="9.0", CUDA_VISIBLE_DEVICES="").stdout.split() == ["7"]


def test_a_containers_list_does_not_keep_a_users_op_from_the_gpu(cache, tmp_path, driver, wheels):
    (tmp_path / "k.cu").write_text(support.c_module("own_cuda", "1") + "__global__ void k(float* x) { *x = 1; }")
    code = """
        from opbuild import CUDAOpBuilder
        class Builder(CUDAOpBuilder):
            NAME = "own_cuda"
            def sources(self): return ["k.cu"]
        print(Builder().load().__file__)
    """
    done = python(code, cwd=tmp_path, TORCH_CUDA_ARCH_LIST="5.2 6.0 6.1 7.0 7.5 8.0 8.6 9.0+PTX", **driver("80"))
    assert images(done.stdout.strip()) == ["sm_80"]
    assert "what no GPU here needs is left out: sm_52," in done.stderr
    for listed in ("5.2 6.0 6.1 7.0 7.5 8.0 8.6 9.0+PTX", "All"):
        assert python(code, cwd=tmp_path, TORCH_CUDA_ARCH_LIST=listed, PATH="", **driver("80")).stdout == done.stdout


def test_a_cuda_op_follows_its_headers_its_filter_ccs_and_its_host_flags(cache, tmp_path, driver, wheels):
    (tmp_path / "k.cu").write_text(
        "#include IMPL" + support.c_module("own_cuda", "N + __F16C__") + "__global__ void k() {}"
    )
    code = """
        import pathlib, opbuild
        class Builder(opbuild.CUDAOpBuilder):
            NAME = "own_cuda"
            def sources(self): return ["k.cu"]
            def nvcc_args(self): return ['-DIMPL="n.inl"', "-Xcompiler=-mf16c"]
            def filter_ccs(self, ccs): return [cc.split(".") for cc in ccs if int(cc[0]) != 8]
        assert opbuild.installed_cuda_version()[0] == 13
        for n in (10, 20):
            pathlib.Path("n.inl").write_text(f"#define N {n}")
            assert Builder().load().number == n + 1
        print(Builder().load().__file__)
    """
    done = python(code, cwd=tmp_path, TORCH_CUDA_ARCH_LIST="7.5 8.6", **driver(""))
    assert images(done.stdout.strip()) == ["sm_75"]


@pytest.mark.long
def test_a_wheel_holds_a_fat_fused_adam_and_no_path_of_this_machine(tmp_path, wheels):
    source = support.copy_of_project(tmp_path / "source")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source]
    support.run(*command, cwd=tmp_path, PYTHONPATH=None, OPBUILD_PREBUILD=1, TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX")
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    *cpu, fused, with_8_bits = support.libraries(tmp_path / "site/opbuild/prebuilt")
    assert (len(cpu) > 2, images(fused)) == (True, ["compute_90", "sm_80", "sm_90"])
    assert (with_8_bits.stem, images(with_8_bits)) == ("fused_adam_8bit", images(fused))
    assert not any(path.encode() in fused.read_bytes() for path in (str(tmp_path), sys.prefix))
    assert wheel.stem.split("-")[-1] in support.run(sys.executable, "-m", "auditwheel", "show", wheel).stdout
    assert python(LOAD, cwd=tmp_path / "site", PYTHONPATH=None, PATH="").stdout.split()[1] == "wheel"


def test_a_containers_stale_list_does_not_keep_the_op_from_the_gpu(cache, driver, wheels):
    done = python(LOAD, **driver("90"), TORCH_CUDA_ARCH_LIST="3.0 9.0+PTX")
    assert done.stdout.split() == ["sm_90", "built"]
    assert "TORCH_CUDA_ARCH_LIST" in done.stderr
