"""The translator of PTX, and nvcc's real code on it. test_nvrtc.py does the same for NVRTC's."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

from opbuild.base.targets import cpu
from opbuild.optim.kernels.definitions import BUILT_IN
from tests import cuda, ptx, support


def _kernel(body):
    """In it %r1 is the thread, %rd1 the array, and %rd2 the thread's word in that."""
    start = "ld.param.u64 %rd1, [argument];mov.u32 %r1, %tid.x;mul.wide.u32 %rd2, %r1, 4;add.s64 %rd2, %rd2, %rd1;"
    lines = f"{start}{body}ret;".replace(";", ";\n")
    return f".visible .entry k(.param .align 8 .b8 argument[8])\n{{\n{lines}\n}}"


@pytest.mark.parametrize(
    "text",
    [
        *map(_kernel, ["fma.rn.f32 %f1, %f1, %f1, %f1;", "add.f32 %f1, %f1, %f1;", "mul.rn.ftz.f32 %f1, %f1, %f1;"]),
        *map(_kernel, ["ld.shared.u32 %r1, [%rd1];", "mov.u32 %r1, %clock;", ".local .b8 spill[8];", "bar.sync 0;"]),
        ".global .u32 counter;\n" + _kernel("ld.global.u32 %r1, [counter];"),
        ".func helper()\n{\nret;\n}\n" + _kernel(""),
    ],
    ids=["fma", "fusable", "flushing", "shared", "clock", "local", "barrier", "global", "function"],
)
def test_the_translator_refuses_what_it_does_not_know(text):
    assert "ptx_kernels" in ptx.translate(_kernel(""))
    with pytest.raises(ptx.Unknown):
        ptx.translate(text)


@pytest.mark.slow
def test_the_machine_shuffles_and_stops_at_each_kind_of_fault(tmp_path):
    runner = tmp_path / "runner.so"
    support.run(support.need("g++"), "-shared", "-fPIC", support.NATIVE / "ptx/run_first.cpp", "-o", runner)
    words = torch.zeros(32, dtype=torch.int32)

    def fault(name, body):
        program = ctypes.CDLL(ptx.compiled(_kernel(body), tmp_path / f"{name}.so"))
        kernels = ctypes.byref(ctypes.c_char.in_dll(program, "ptx_kernels"))
        return ctypes.CDLL(runner).run_first(kernels, ctypes.c_uint64(words.data_ptr()), ctypes.c_uint64(words.nbytes))

    shuffles = "shfl.sync.bfly.b32 %r2|%p1, %r1, 5, 31, -1;shfl.sync.up.b32 %r3|%p1, %r2, 2, 0, -1;"
    assert fault("right", f"{shuffles}st.global.u32 [%rd2], %r3;") == 0
    assert words.tolist() == [(lane - 2 if lane >= 2 else lane) ^ 5 for lane in range(32)]
    assert fault("after", "st.global.u32 [%rd2+4], %r1;") == fault("before", "ld.global.u32 %r2, [%rd2+-4];") == 700
    assert fault("argument", "ld.param.u32 %r2, [argument+8];") == 700
    assert fault("misaligned", "ld.global.v2.u32 {%r2, %r3}, [%rd1+4];") == 716
    assert fault("diverged", f"setp.eq.s32 %p2, %r1, 7;@%p2 ret;{shuffles}") == 715


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("op", "which"), [("fused_adam", "oldest"), ("fused_adam", "newest"), ("fused_adam_8bit", "newest")]
)
def test_nvccs_ptx_and_its_host_code_under_asan_give_cpu_adams_bits(tmp_path, driver, op, which):
    oldest = os.environ.get("OLDEST_CUDA_HOME") or support.lacking("OLDEST_CUDA_HOME names no toolkit for CUDA 12.0")
    nvcc, major = (f"{oldest}/bin/nvcc", 12) if which == "oldest" else (cuda.find_toolkit("pip").nvcc, 13)
    inputs = BUILT_IN[op].inputs_for(cpu.TABLE[0])
    sanitize = ["-fsanitize=address", "-fsanitize=undefined", "-fno-sanitize-recover=all", "-fPIC", "-O1"]
    for_host = [f"-Xcompiler={flag}" for flag in sanitize]
    device_source, gatherer = inputs.sources
    support.run(nvcc, *inputs.nvcc_flags, *for_host, "-arch=compute_90", "--keep", "-c", device_source, cwd=tmp_path)
    program = ptx.compiled((tmp_path / "fused_adam_nvcc.ptx").read_text(), tmp_path / "program.so")
    stub = [f"-I{support.ROOT}/csrc", f"-DOPBUILD_CUDA_MAJOR={major}", support.NATIVE / "stub_runtime.cpp"]
    support.run("g++", "-O2", "-fPIC", "-c", *stub, cwd=tmp_path)
    parts = [gatherer, "fused_adam_nvcc.o", "stub_runtime.o", program]  # bound together, as torch brings a runtime too
    support.run(
        "g++", *inputs.cxx_flags, *sanitize, "-shared", "-Wl,-Bsymbolic", *parts, "-o", "whole.so", cwd=tmp_path
    )

    support.cli("prebuild", op.replace("fused", "cpu"))  # so that no compiler has to run under ASan
    command = (Path(__file__).with_name("on_stub_runtime.py"), op, tmp_path / "whole.so", cuda.slots(major))
    done = support.run(sys.executable, *command, **support.sanitizer_preload(), **driver("90,61"))
    assert "all compared" in done.stdout
