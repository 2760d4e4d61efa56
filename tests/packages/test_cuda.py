"""Packages with CUDA sources, on a machine that has no GPU or a stand-in driver."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest

from opbuild.base.targets import gpu
from opbuild.packages.check import machine_code
from opbuild.toolchain.flags import flag_words
from tests import cuda, projects, support
from tests.projects import KERNEL, project

pytestmark = pytest.mark.nvcc

SETUP = (sys.executable, "setup.py", "build_ext", "--inplace")
IF_A_GPU = """[
    CUDAExtension("demo", ["demo.cpp", "k.cu"]) if torch.cuda.is_available() else CppExtension("demo", ["demo.cpp"])
]"""


def with_flags(*flags, name="demo", source="k.cu"):
    return f"CUDAExtension({name!r}, ['demo.cpp', {source!r}], extra_compile_args={{'nvcc': {list(flags)}}})"


def gencodes(*numbers):
    return [word for number in numbers for word in ("-gencode", f"arch=compute_{number},code=sm_{number}")]


def images(folder, name="demo"):
    return cuda.images(*folder.glob(f"{name}*.so"))


def test_a_package_that_saw_no_gpu_says_so_and_sees_one_with_cuda_arch_whatever_pip_has_cached(env, tmp_path):
    before = "if torch.cuda.is_available(): assert torch.cuda.get_device_capability() == (9, 0)"
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=IF_A_GPU, before=before)
    projects.sdist(folder, index := tmp_path / "index")
    assert env.install("-f", index, "demo").count("demo saw no GPU, and left out its CUDA ops") == 1
    said = env.install("-f", index, "--cuda-arch=9.0", "--force-reinstall", "--no-deps", "demo")
    assert ("saw no GPU" in said, "built 1 library for sm_90 and" in said) == (False, True)
    assert images(env.packages) == ["sm_90"]


def test_only_what_serves_the_named_gpus_is_built(env, tmp_path):
    own = with_flags(*gencodes(70, 75, 80, 90, 100), "--generate-code=arch=compute_100,code=compute_100")
    only_for_hopper = with_flags("-arch=sm_90a", name="hopper")
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=f"[{own}, {only_for_hopper}]")
    said = env.install(folder, "--cuda-arch", "8.6 12.0")
    assert "builds only yours" not in said
    assert images(env.packages) == ["sm_120", "sm_80"]
    assert "sm_90a" in images(env.packages, "hopper")


def test_its_own_list_loses_what_nvcc_has_dropped_and_gains_a_visible_gpu(tmp_path, cache, driver):
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=f"[{with_flags(*gencodes(70, 75, 80))}]")
    said = support.cli("run", "--", *SETUP, cwd=folder, CC="false", **driver("90")).stderr
    for note in ("sm_70 is left out", "sm_90 is added", "builds 3 architectures", "in the place of false"):
        assert said.count(note) == 1
    assert images(folder) == ["sm_75", "sm_80", "sm_90"]


HIDE_ALL_BUT_A_FETCHED_NVCC = """
import os
real_access = os.access
def access(path, *more, **named):
    return (os.path.basename(path) != "nvcc" or "opbuild-build" in str(path)) and real_access(path, *more, **named)
os.access = access
"""
ASKS_NVCC = """
import subprocess
from torch.utils.cpp_extension import CUDA_HOME
subprocess.run([CUDA_HOME + "/bin/nvcc", "-V"], check=True)
"""
CUBLAS = f"#include <cublas_v2.h>\n{KERNEL}\nvoid blas(cublasHandle_t* h) {{ cublasCreate(h); }}"
DEVICE_LINKED = {
    "k.cu": "__device__ float f();\n__global__ void k(float* x) { *x = f(); }",
    "f.cu": "__device__ float f() { return 1; }",
}


def test_with_no_nvcc_no_gpu_and_no_list_nvidias_wheels_build_the_default_list(tmp_path, cache):
    env = projects.Environment(tmp_path / "env")
    (env.packages / "hide.py").write_text(HIDE_ALL_BUT_A_FETCHED_NVCC)
    (env.packages / "hide.pth").write_text("import hide")
    extensions = "[CUDAExtension('demo', ['demo.cpp', 'k.cu'], libraries=['cublas'])]"
    folder = project(tmp_path / "a", files={"k.cu": CUBLAS}, extensions=extensions, before=ASKS_NVCC)
    said = env.opbuild("pip", "install", folder).stderr
    assert (said.count("is fetched for the build"), said.count("so the default is built")) == (1, 1)
    assert {"sm_75", "sm_90", "sm_120", "compute_120"} <= set(images(env.packages))
    assert (env.number(), env.installed) == (1, ["demo-1"])


@pytest.mark.parametrize("use_ninja", [True, False])
def test_commands_for_nvcc_are_torchs_own_with_the_headers_of_its_wheels(tmp_path, cache, use_ninja):
    kit = cuda.find_toolkit("pip")
    variables, log = projects.logging_tools(tmp_path / "tools", kit.nvcc, compiles_only=())
    variables |= {"TORCH_CUDA_ARCH_LIST": "8.0+PTX", "LIBRARY_PATH": tmp_path}
    (tmp_path / "libcudart.so").symlink_to(*Path(kit.nvcc).parent.parent.glob("lib/libcudart.so.*"))
    extensions, command = f"[{with_flags('-DTEXT=a b')}]", f"BuildExtension.with_options(use_ninja={use_ninja})"
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=extensions, command=command)
    support.run(*SETUP, cwd=folder, **variables)
    torchs = projects.comparable(projects.compiles_in(log))
    support.cli("run", "--", *SETUP, cwd=folder, **variables)
    ours = projects.comparable(projects.compiles_in(log), mends=r"-isystem\0[^\0]*/nvidia/[^\0]*")
    assert (ours, len(ours)) == (torchs, 2)


def test_dlink_works_with_the_toolkit_of_nvidias_wheels(tmp_path, cache):
    flags = "dlink=True, extra_compile_args={'nvcc': ['-rdc=true']}"
    extensions = f"[CUDAExtension('demo', ['demo.cpp', 'k.cu', 'f.cu'], {flags})]"
    folder = project(tmp_path / "a", files=DEVICE_LINKED, extensions=extensions)
    said = support.cli("run", "--", *SETUP, cwd=folder, TORCH_CUDA_ARCH_LIST="8.0").stderr
    assert ({*images(folder)}, "(pip: " in said) == ({"sm_80"}, True)
    support.python("import torch, demo", cwd=folder)


def test_a_toolkit_that_does_not_suit_is_reported_though_the_script_catches_that(env, tmp_path):
    before = "try: extensions = [CUDAExtension('demo', ['k.cu'])]\nexcept OSError: extensions = []"
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions="extensions", before=before)
    said = env.install(folder, CUDA_HOME=tmp_path / "nowhere")
    assert "unset CUDA_HOME" in said.split("\nopbuild: ")[-1]


def test_the_advice_for_a_kernel_template_in_another_source_can_be_followed(tmp_path, cache):
    files = {
        "k.cu": "template <class T> __global__ void k(T*);\nvoid launch(float* x) { k<<<1, 1>>>(x); }",
        "f.cu": "template <class T> __global__ void k(T* x) { *x = 1; }\ntemplate __global__ void k(float*);",
    }
    folder = project(tmp_path / "a", files=files, extensions="[CUDAExtension('demo', ['demo.cpp', 'k.cu', 'f.cu'])]")
    said = support.cli("run", "--", *SETUP, cwd=folder, TORCH_CUDA_ARCH_LIST="8.0", ok=False).stderr
    assert "a definition of void k<float>(float*)" in said
    support.cli("run", "--", *SETUP, cwd=folder, TORCH_CUDA_ARCH_LIST="8.0", **support.variables_advised_in(said))


@pytest.mark.parametrize("seed", range(3))
def test_the_gpu_code_that_we_read_is_what_nvcc_was_asked_for_and_what_cuobjdump_lists(tmp_path, seed):
    choose, nvcc = random.Random(seed), cuda.find_toolkit("pip").nvcc
    entries = choose.sample(["7.5", "8.0", "8.6", "9.0", "9.0a", "10.0f", "12.0", "12.1a"], 3)
    archs = gpu.parse_list(" ".join(entry + choose.choice(["", "+PTX"]) for entry in entries), "the test")
    (tmp_path / "k.cu").write_text(KERNEL)
    manner = choose.choice([[], ["-Xfatbin=-compress-all"], ["-lineinfo"]])
    support.run(nvcc, "-c", "-Xcompiler=-fPIC", *manner, *gpu.gencode(archs), "k.cu", cwd=tmp_path)
    support.run("g++", "-shared", "k.o", "-o", "k.so", cwd=tmp_path)
    assert machine_code.gpu_code_in(tmp_path / "k.so") == archs
    assert cuda.dump("--list-elf", tmp_path / "k.so").count(".cubin") == len(archs)
    assert machine_code.cuda_of_ptx_in(tmp_path / "k.so") in {None, cuda.find_toolkit("pip").version}


def gpu_library(folder, name, *flags, nvcc=None):
    """The bytes of a module with one kernel."""
    folder.mkdir()
    (folder / "k.cu").write_text(KERNEL)
    support.run(nvcc or cuda.find_toolkit("pip").nvcc, "-c", "-Xcompiler=-fPIC", *flags, "k.cu", cwd=folder)
    runtime = cuda.in_site_packages("nvidia/*/lib/libcudart.so.*", "CUDA's runtime")
    return projects.library(folder, projects.module(name), folder / "k.o", runtime)


def test_each_library_is_judged_for_the_named_gpu(env, tmp_path, index):
    old, new = (gpu_library(tmp_path / name, name, *gencodes(number)) for name, number in (("old", 80), ("op", 90)))
    both = projects.package_wheel(index, {"old.so": old, "op.so": new})
    assert env.install("--cuda-arch", "9.0", both).endswith("the GPU code of old.so: sm_80 does not run on sm_90\n")

    only_old = projects.package_wheel(index, {"old.so": old}, version="2", code="")
    assert env.install("--cuda-arch", "9.0", only_old).endswith("sm_80 does not run on sm_90\n")
    built = projects.source_of(only_old, tmp_path / "source")
    assert "demo 2 was built, but cannot run here" in env.install("--cuda-arch", "9.0", built, ok=False)


def test_ptx_is_judged_by_its_own_version_and_not_by_torchs(env, tmp_path, index, driver):
    oldest = os.environ.get("OLDEST_CUDA_HOME") or support.lacking("OLDEST_CUDA_HOME names no toolkit")
    only_ptx = "-gencode=arch=compute_80,code=compute_80"
    (tmp_path / "k.cu").write_text(KERNEL)
    support.run(f"{oldest}/bin/nvcc", "-c", "-Xcompiler=-fPIC", only_ptx, "k.cu", cwd=tmp_path)
    support.run("g++", "-shared", "k.o", "-o", "k.so", cwd=tmp_path)
    assert machine_code.cuda_of_ptx_in(tmp_path / "k.so") == (12, 0)

    system = cuda.find_toolkit("PATH", "system")
    assert cuda.find_toolkit("pip").version > system.version == (13, 0)
    for version, nvcc in (("1", None), ("2", system.nvcc)):
        libraries = {"op.so": gpu_library(tmp_path / version, "op", only_ptx, nvcc=nvcc)}
        said = env.install(projects.package_wheel(index, libraries, version=version), **driver("90", 13000))
        assert said.endswith("; checked\n" if nvcc else "needs a newer driver; this one is for 13.0\n")


def test_a_cached_wheel_for_other_gpus_is_built_again(env, tmp_path, index):
    extensions = "[CUDAExtension('demo', ['demo.cpp', 'k.cu'])]"
    projects.sdist(project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=extensions), index)
    for archs, is_built in (("9.0", True), ("9.0", False), ("9.0a", True)):
        said = env.install("-f", index, "--force-reinstall", "demo", "--cuda-arch", archs)
        assert (": built 1 library" in said, images(env.packages)) == (is_built, [f"sm_{archs.replace('.', '')}"])
    assert re.search(r"built +for torch \S+ and GPUs 9.0a", env.opbuild("doctor", "--installed").stdout)


def test_a_list_that_the_script_sets_as_a_default_is_built(tmp_path, cache):
    before, extensions = "os.environ.setdefault('TORCH_CUDA_ARCH_LIST', '8.0')", "[CUDAExtension('demo', ['k.cu'])]"
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=extensions, before=before)
    assert "default is built" not in support.cli("run", "--", *SETUP, cwd=folder).stderr
    assert images(folder) == ["sm_80"]


def test_an_options_file_is_split_as_nvcc_splits_it(tmp_path):
    choose, nvcc = random.Random(0), cuda.find_toolkit("pip").nvcc
    (tmp_path / "k.cu").touch()

    def macros(*words):
        done = support.run(nvcc, "--dryrun", "-E", "k.cu", *words, cwd=tmp_path, ok=None)
        return None if done.returncode else re.search(r'-D ?"?A.*?(?= -D__CUDA)', done.stderr, re.DOTALL)[0]

    pieces, compared = ["a", " -DB", "\\", "\\\\", '"', "'", ",", '\\"', "$", "\t-DC"], 0
    for _ in range(200):
        (tmp_path / "flags").write_text(text := f"-DA={''.join(choose.choices(pieces, k=choose.randint(1, 6)))}z")
        if expected := macros("--options-file", "flags"):
            assert macros(*flag_words.with_response_files("op", ["--options-file", "flags"], tmp_path)) == expected, (
                text
            )
            compared += 1
    assert compared > 100


def test_the_doctor_fails_an_image_for_other_gpus_and_its_fix_keeps_the_old_ones(env, tmp_path):
    def packages(*words, ok=True):
        report = json.loads(env.opbuild("doctor", "--installed", "--json", *words, ok=ok, PIP_NO_INDEX=1).stdout)
        return next(each for each in report["packages"] if each["name"] == "demo"), report["torch_problem"]

    env.install(project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=IF_A_GPU))
    assert packages("--cuda-arch", "9.0", ok=False)[0]["evidence"] == ["its build left out its CUDA ops"]
    assert packages("--cuda-arch", "9.0", "--fix")[0]["gpu_code"] == "sm_90"
    assert "--cuda-arch '8.0 9.0'" in packages("--cuda-arch", "8.0", ok=False)[0]["fix"]
    assert "does not run on sm_61" in packages("--cuda-arch", "6.1", ok=False)[1]

    [stamp] = env.packages.glob("demo-*/opbuild.json")
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {"torch": "2.7.1"}))
    assert (packages("--fix")[0]["status"], images(env.packages)) == ("loads", ["sm_90"])


def test_under_uv_a_package_is_built_again_for_other_gpus_and_keeps_them_where_none_is_visible(env, work, tmp_path):
    support.run(sys.executable, "-m", "pip", "download", "-d", work.index, "setuptools")
    projects.sdist(project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=IF_A_GPU), work.index)
    words = ("pip", "install", *work.from_index, "-p", env.python, "demo")
    assert "demo saw no GPU" in work.uv(*words)
    assert "demo left out its CUDA ops, so it is built again" in work.uv(*words, "--cuda-arch", "8.0")
    assert "demo was built for GPUs 8.0, so it is built again" in work.uv(*words, "--cuda-arch=9.0")
    assert "opbuild" not in work.uv(*words) + work.uv(*words, "--cuda-arch=9.0")

    [stamp] = env.packages.glob("demo-*/opbuild.json")
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {"torch": "2.7.1"}))
    assert "built 1 library for sm_90" in work.uv(*words)


def test_a_script_that_refuses_to_build_without_a_gpu_gets_advice_that_works(env, tmp_path):
    before = "if not torch.cuda.is_available(): raise SystemExit('this needs a card')"
    folder = project(tmp_path / "a", files={"k.cu": KERNEL}, extensions=IF_A_GPU, before=before)
    message = env.install(folder, ok=False).split("\nopbuild: ")[-1]
    assert "this needs a card" in message
    assert "for sm_90" in env.install(folder, *re.search("`(--cuda-arch .*)`", message)[1].split())
