"""Builds each set of flags with torch and with opbuild, and compares the predefined macros and the device images."""

import json
import os
import sys

import pytest

from tests import cuda, support
from tests.support import python

# As packages on PyPI and their documentation pass them to `load`.
CPU_FLAGS = [
    [],
    ["-O3", "-fopenmp"],
    ["-O3", "-march=native", "-ffast-math"],
    ["-Ofast", "-march=native", "-mtune=native", "-funroll-loops"],
    ["-O2", "-mavx2", "-mfma", "-mf16c"],
    ["-march=haswell", "-D__AVX256__"],
    ["-march=x86-64-v2", "-maes", "-mpclmul"],
    ["-march=native", "-mno-avx512f"],
    ["-O3 -std=c++20 -DNDEBUG", "-fno-math-errno"],
    ["-msse4.2", "-g", "-UNDEBUG", "-pthread"],
]
UNDO_TORCHS = [f"-U__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")]
# Each with TORCH_CUDA_ARCH_LIST.
GPU_FLAGS = [
    (["-O3", "--use_fast_math", "-lineinfo"], "8.0 9.0+PTX"),
    (["-O3", *UNDO_TORCHS, "--expt-extended-lambda", "-Xptxas", "-O3"], "8.6"),
    (["-gencode=arch=compute_90a,code=sm_90a"], "9.0"),
    (["-gencode", "arch=compute_80,code=sm_80", "-gencode", "arch=compute_89,code=compute_89"], ""),
    (["-arch=sm_90a", "-Xcompiler=-march=native"], "8.0"),
    (["--generate-code=arch=compute_100f,code=[sm_100f,compute_100f]", "-Xcompiler", "-mf16c,-O2"], ""),
    (["-arch=compute_80", "-code=sm_80,sm_86"], "7.5"),
]
# A compiler that first runs each command for the op's source once more, to list the macros.
LISTS_THE_MACROS = """
list() {
  for word; do
    shift
    case $skip$word in -o|-MF) skip=1;; 1*) skip=;; -MD|-MMD|-c|-E) ;; *) set -- "$@" "$word";; esac
  done
  g++ "$@" -dM -E >"$(mktemp FOLDER/macros/$(date +%s%N).XXXX)"
}
case "$* " in *"/k.cpp "*|*" -E "*"/k.cu "*) (list "$@");; esac
exec g++ "$@"
"""
BUILD = """
import json, sys
import torch.utils.cpp_extension as theirs, opbuild.cpp_extension as ours
for number, arguments in enumerate(json.loads(sys.argv[1])):
    for builder in (theirs, ours):
        print(builder.load(f"same{number}", **arguments, is_python_module=False), flush=True)
"""


@pytest.fixture
def build_both(cache, tmp_path):
    """Gives the two libraries of each build, and the macros that each run of the host compiler on its source had."""
    compiler = support.script(tmp_path / "bin/g++-listing", LISTS_THE_MACROS.replace("FOLDER", str(tmp_path)))

    def build(source, calls, **variables):
        (tmp_path / "macros").mkdir(exist_ok=True)
        (tmp_path / source).write_text("__global__ void k() {}" if source.endswith(".cu") else "int k;")
        variables |= {"CXX": compiler, "CC": compiler, "TORCH_EXTENSIONS_DIR": tmp_path / "torchs"}
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        arguments = json.dumps([{"sources": [source], **call} for call in calls])
        done = python(BUILD, arguments, cwd=tmp_path, PATH=path, TORCH_NO_COMPILER_WRAPPER=1, **variables)
        assert not [line for line in done.stderr.splitlines() if line.startswith("opbuild: same")]
        listed = [set(file.read_text().splitlines()) for file in sorted((tmp_path / "macros").iterdir())]
        return done.stdout.split(), listed

    return build


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.skipif("x86-64-v3" not in support.RUNNABLE, reason="needs AVX2")
def test_the_macros_of_a_cpp_source_are_those_of_torchs_build(build_both):
    _, listed = build_both("k.cpp", [{"extra_cflags": flags} for flags in CPU_FLAGS])
    assert len(listed) == 2 * len(CPU_FLAGS)
    assert len({frozenset(each) for each in listed}) == len(CPU_FLAGS)
    for flags, theirs, ours in zip(CPU_FLAGS, listed[::2], listed[1::2], strict=True):
        assert theirs ^ ours == set(), flags


@pytest.mark.nvcc
@pytest.mark.parametrize(("flags", "arch_list"), GPU_FLAGS)
def test_the_images_and_macros_of_a_cuda_source_are_those_of_torchs_build(build_both, tmp_path, flags, arch_list):
    toolkit = cuda.find_toolkit("pip")
    home = os.path.dirname(os.path.dirname(toolkit.nvcc))
    (tmp_path / "libcudart.so").symlink_to(f"{home}/lib/libcudart.so.13")  # the wheel has none for torch's -lcudart
    variables = {"CUDA_HOME": home, "TORCH_CUDA_ARCH_LIST": arch_list, "LIBRARY_PATH": tmp_path}
    (theirs, ours), listed = build_both("k.cu", [{"extra_cuda_cflags": flags}], **variables)
    assert cuda.images(theirs) == cuda.images(ours) != []
    half = len(listed) // 2
    assert sorted(map(sorted, listed[:half])) == sorted(map(sorted, listed[half:])) != []
