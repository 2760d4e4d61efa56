"""Real compilers that are missing, odd, hostile or dying."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opbuild
from opbuild.compile import diagnose
from tests import support
from tests.support import BEST, LOAD, load, need, on_x86, python, when_compiling, wrapper


def planned(compiler, *options, **more):
    return support.cli_json("prebuild", "cpu_adam", "--dry-run", *options, CXX=compiler, **more)


def failure(cache, monkeypatch, compiler):
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(opbuild.OpBuildError) as caught:
        opbuild.load("cpu_adam")
    assert not support.libraries(cache)
    assert not list(cache.glob("*/staging/*"))
    assert len(str(caught.value).splitlines()) <= 8
    return caught.value


@on_x86
def test_a_compiler_that_predates_the_level_names_and_cxx20_still_builds_them(cache, tmp_path):
    old = wrapper(tmp_path, first='case "$*" in *x86-64-v*|*c++20*) echo "error: bad value" >&2; exit 1;; esac')
    assert load(CXX=old) == (BEST, "built")


@pytest.mark.skipif(BEST != "x86-64-v4", reason="needs AVX-512")
def test_an_assembler_that_is_too_old_means_the_next_target_with_the_reason(tmp_path):
    [op] = planned(wrapper(tmp_path, after="-Wa,-march=corei7+avx2"))["ops"]
    assert op["target"] == "x86-64-v3"
    assert re.search("not x86-64-v4: .*vpermw", op["reasons"][0])


@on_x86
@pytest.mark.parametrize("flags", [{"after": "-march=icelake-server"}, {"before": "-mavx512f -ffast-math"}])
def test_a_forced_higher_target_is_overridden(tmp_path, flags):
    support.cli("prebuild", "cpu_adam", "--cpu-target", "x86-64", "--output", tmp_path, CXX=wrapper(tmp_path, **flags))
    assert support.registers(*support.libraries(tmp_path)) == "xmm"
    step = "import torch, opbuild; opbuild.CPUAdam([torch.ones(1)]); assert torch.tensor(1e-40) * 2 > 0"
    python(step, OPBUILD_PATH=tmp_path, OPBUILD_CPU_TARGET="x86-64", OPBUILD_NO_COMPILE=1)


@on_x86
@pytest.mark.parametrize(
    ("forced", "reason"), [("-mavx2", "forces avx"), ("-ffast-math", "forces fast-math"), ("-m32", "x86-64")]
)
def test_what_cannot_be_overridden_is_refused(tmp_path, forced, reason):
    error = planned(wrapper(tmp_path, after=forced), "--cpu-target", "x86-64", ok=False)["error"]
    assert reason in error["found"][0]


def test_a_library_that_computes_wrong_values_is_caught_before_any_weight(cache, tmp_path):
    (tmp_path / "wrong.h").write_text("#define __builtin_sqrtf(x) (__builtin_sqrtf(x) * 1.001f)\n")
    compiler = wrapper(tmp_path, after=f"-include {tmp_path}/wrong.h")
    assert (
        "computes wrong values"
        in python("import torch, opbuild; opbuild.CPUAdam([torch.ones(1)])", ok=False, CXX=compiler).stderr
    )


def test_cxx_may_be_several_words_and_no_python_header_is_read(cache, tmp_path):
    compiler = f"{need('ccache')} g++ -H"
    listing = support.script(tmp_path / "listing", f'exec "$@" 2>>{tmp_path}/headers')
    assert load(CXX=f"{listing} {compiler}", CCACHE_DIR=tmp_path / "ccache") == (BEST, "built")
    headers = (tmp_path / "headers").read_text()
    assert "stdint.h" in headers
    assert not re.search(r"Python\.h|omp\.h|/torch/", headers)


def test_odd_characters_in_every_path_stay_text(tmp_path):
    odd = tmp_path / "a b'c\"d$(touch hit)`touch hit`$HOME;#é"
    support.copy_of_project(odd)
    (odd / "torch").symlink_to(Path(torch.__file__).parent)
    places = {"OPBUILD_CACHE_DIR": odd / "x:y", "TMPDIR": odd, "CXX": wrapper(odd), "PYTHONPATH": odd}
    assert load(cwd=tmp_path, **places) == (BEST, "built")
    assert not list(tmp_path.rglob("hit"))


@pytest.mark.parametrize(
    ("compiler", "found"), [("g++-none", "not a program"), ("true", "does not answer"), ("false", "status 1")]
)
def test_something_that_is_no_compiler_is_named(cache, monkeypatch, compiler, found):
    error = failure(cache, monkeypatch, compiler)
    assert found in error.found[0]
    assert "CXX" in error.fix


def test_a_killed_compiler_gives_the_cause_and_a_retry_in_the_same_process_works(cache, monkeypatch, tmp_path):
    error = failure(cache, monkeypatch, wrapper(tmp_path, first=when_compiling("kill -9 $$")))
    assert "memory" in error.fix
    assert "FAILED" in Path(error.log).read_text()
    wrapper(tmp_path)
    assert opbuild.load("cpu_adam").info.origin == "built"


def test_a_compiler_error_is_quoted_with_the_real_path(cache, monkeypatch, tmp_path):
    error = failure(cache, monkeypatch, wrapper(tmp_path, after="-Dsum_squares=1"))
    assert re.search(r"error: expected", error.found[0])
    assert f"{support.ROOT}/csrc/cpu_adam.cpp:" in Path(error.log).read_text()


@pytest.mark.parametrize("size", ["12k", "64k"])
def test_a_full_disk_gives_the_cause_and_leaves_the_cache_usable(cache, size):
    cache.mkdir()
    if support.run(need("unshare"), "-rm", "true", ok=None).returncode:
        support.lacking("mount namespaces are not allowed")
    shell = 'mount -t tmpfs -o size=$2 none "$1" && ! "$3" -c "$4" && mount -o remount,size=9m "$1" && "$3" -c "$4"'
    done = support.run("unshare", "-rm", "sh", "-c", shell, "sh", cache, size, sys.executable, LOAD)
    assert re.search("(?s)No space left on device.*free some space", done.stderr)
    assert done.stdout.split() == [BEST, "built"]


@pytest.mark.parametrize(
    ("output", "needed"),
    [
        ("x.h:1:10: fatal error: Python.h: No such file or directory", "Python's headers"),
        ("x.cpp:1:10: fatal error: 'omp.h' file not found", "OpenMP"),
        ("x.cpp:1:10: fatal error: cutlass/gemm.h: No such file or directory", "the header cutlass/gemm.h"),
        ("/usr/bin/ld: cannot find -lcurand: No such file or directory", "the library libcurand"),
        ("error: inlining failed in call to 'always_inline' 'f': target specific option mismatch", "intrinsics"),
        ("libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by op.so)", "GLIBCXX_3.4.30"),
        ("op.so: undefined symbol: _Z1fv", "a definition of _Z1fv"),
        ("libaio.so.1: cannot open shared object file: No such file or directory", "libaio.so.1"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "out of memory"),
    ],
)
def test_known_failures_are_translated(output, needed):
    error = diagnose.build_failure(
        SimpleNamespace(op="op", label="x86-64"), f"FAILED: op.o\n{output}\nninja: stopped", ""
    )
    assert needed in error.needed
    assert error.found == (output,)
