"""Real compilers that are missing, odd, hostile or dying."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opbuild
from tests import support, tiny
from tests.support import BEST, LOAD_ADAM, load, need, on_x86, python, when_compiling, wrapper


def planned(compiler, *options, **more):
    return support.cli_json("prebuild", "cpu_adam", "--dry-run", *options, CXX=compiler, **more)


def failure(cache, monkeypatch, compiler, load_op=tiny.load):
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(opbuild.OpBuildError) as caught:
        load_op()
    assert not support.libraries(cache)
    assert not list(cache.glob("*/staging/*"))
    assert len(str(caught.value).splitlines()) <= 8
    return caught.value


@pytest.mark.slow
@on_x86
def test_a_compiler_that_predates_the_level_names_and_cxx20_still_builds_them(cache, tmp_path):
    old = wrapper(tmp_path, first='case "$*" in *x86-64-v*|*c++20*) echo "error: bad value" >&2; exit 1;; esac')
    assert load(LOAD_ADAM, CXX=old) == (BEST, "built")


@pytest.mark.skipif(BEST != "x86-64-v4", reason="needs AVX-512")
def test_an_assembler_that_is_too_old_means_the_next_target_with_the_reason(tmp_path):
    [op] = planned(wrapper(tmp_path, after="-Wa,-march=corei7+avx2"))["ops"]
    assert op["target"] == "x86-64-v3"
    assert re.search("not x86-64-v4: .*vpermw", op["reasons"][0])


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("flags", [{"after": "-march=icelake-server"}, {"before": "-mavx512f -ffast-math"}])
def test_a_forced_higher_target_is_overridden(tmp_path, flags):
    support.cli("prebuild", "cpu_adam", "--cpu-target", "x86-64", "--output", tmp_path, CXX=wrapper(tmp_path, **flags))
    assert support.registers(*support.libraries(tmp_path)) == "xmm"
    step = "import opbuild; opbuild.load('cpu_adam'); assert float('1e-310') * 2 > 0"  # nothing flushes subnormals
    python(step, OPBUILD_PATH=tmp_path, OPBUILD_CPU_TARGET="x86-64", OPBUILD_NO_COMPILE=1)


@on_x86
@pytest.mark.parametrize(
    ("forced", "reason"), [("-mavx2", "forces avx"), ("-ffast-math", "forces fast-math"), ("-m32", "x86-64")]
)
def test_what_cannot_be_overridden_is_refused(tmp_path, forced, reason):
    error = planned(wrapper(tmp_path, after=forced), "--cpu-target", "x86-64", ok=False)["error"]
    assert reason in error["found"][0]


@pytest.fixture
def spoiling(tmp_path):
    """A compiler wrapper that spoils the arithmetic."""
    (tmp_path / "wrong.h").write_text("#define __builtin_sqrtf(x) (__builtin_sqrtf(x) * 1.001f)\n")
    return wrapper(tmp_path, after=f"-include {tmp_path}/wrong.h")


def test_a_library_that_computes_wrong_values_is_not_published(cache, monkeypatch, spoiling):
    assert "computes wrong values" in failure(cache, monkeypatch, spoiling, lambda: opbuild.load("cpu_adam")).summary
    assert "computes wrong values" in support.cli("prebuild", "cpu_adam", ok=False).stderr
    assert not support.libraries(cache)


@on_x86
@pytest.mark.skipif(BEST == "x86-64", reason="needs a CPU above the baseline")
@pytest.mark.slow
def test_one_that_its_builder_could_not_run_is_caught_before_any_weight(cache, spoiling):
    prebuild = f"from opbuild.cli.main import main; assert not main('prebuild cpu_adam --cpu-target {BEST}'.split())"
    support.emulated("Nehalem", prebuild, CXX=spoiling)
    assert "computes wrong values" in python("import opbuild; opbuild.CPUAdamBuilder().load()", ok=False).stderr


def test_cxx_may_be_several_words_and_no_python_header_is_read(cache, tmp_path):
    compiler = f"{need('ccache')} g++ -H"
    listing = support.script(
        tmp_path / "listing", support.when_compiling(f'exec "$@" 2>>{tmp_path}/headers') + '\nexec "$@"'
    )
    assert load(LOAD_ADAM, CXX=f"{listing} {compiler}", CCACHE_DIR=tmp_path / "ccache") == (BEST, "built")
    headers = (tmp_path / "headers").read_text()
    assert "stdlib.h" in headers
    assert not re.search(r"Python\.h|omp\.h|/torch/", headers)


def test_odd_characters_in_every_path_stay_text(tmp_path):
    odd = tmp_path / "a b'c\"d$(touch hit)`touch hit`$HOME;#é"
    support.copy_of_project(odd)
    (odd / "torch").symlink_to(Path(torch.__file__).parent)
    places = {"OPBUILD_CACHE_DIR": odd / "x:y", "TMPDIR": odd, "CXX": wrapper(odd), "PYTHONPATH": odd}
    assert load(LOAD_ADAM, cwd=tmp_path, **places) == (BEST, "built")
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
    assert "tiny.c" in Path(error.log).read_text()
    wrapper(tmp_path)
    assert tiny.load().info.origin == "built"


def test_a_compiler_error_is_quoted_with_the_real_path(cache, monkeypatch, tmp_path):
    error = failure(cache, monkeypatch, wrapper(tmp_path, after="-Danswer=1"))
    assert re.search(r"error: expected", error.found[0])
    assert f"{support.ROOT}/tests/native/tiny.c:" in Path(error.log).read_text()


def test_sccache_builds_and_then_hits_from_another_build_folder(tmp_path):
    server = {"SCCACHE_DIR": tmp_path / "objects", "SCCACHE_SERVER_PORT": support.free_port()}
    try:
        for cache in ("first", "second"):
            assert load(CXX=f"{need('sccache')} g++", OPBUILD_CACHE_DIR=tmp_path / cache, **server) == (BEST, "built")
    finally:
        statistics = support.run(need("sccache"), "--stop-server", **server).stdout
    assert re.search(r"Cache hits +1\n", statistics)


def test_distcc_compiles_on_its_server_and_the_headers_are_still_tracked(cache, tmp_path):
    port = support.free_port()
    serve = ["--daemon", "--no-detach", "--log-stderr", "--listen", "127.0.0.1", "--allow", "127.0.0.1", "--jobs", "2"]
    client = {"DISTCC_HOSTS": f"127.0.0.1:{port}", "DISTCC_FALLBACK": 0, "DISTCC_DIR": tmp_path, "CXX": "distcc g++"}
    (tmp_path / "k.cpp").write_text(f'#include "n.h"{support.c_module("k", "N")}')
    code = "from opbuild.cpp_extension import load; print(load('k', 'k.cpp').number)"
    command = [need("distccd"), *serve, "--port", str(port), "--log-level", "info"]
    with subprocess.Popen(command, env={"PATH": os.defpath}, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening on" in line for line in server.stderr)
            for number in (1, 2):
                (tmp_path / "n.h").write_text(f"#define N {number}")
                assert python(code, cwd=tmp_path, **client).stdout == f"{number}\n"
        finally:
            server.terminate()
        assert len(re.findall(r"COMPILE_OK.*k\.cpp", server.stderr.read())) == 2


def test_an_isolated_python_gets_an_isolated_build(cache, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(9)")
    code = f"import sys; sys.path.insert(0, {str(support.ROOT)!r}); {support.LOAD}"
    assert support.run(sys.executable, "-I", "-c", code, PYTHONPATH=tmp_path).stdout.split() == [BEST, "built"]


def test_a_program_that_ignores_sigchld_still_sees_tools_fail(cache, tmp_path):
    code = """
        import os, signal, sys, pytest, opbuild
        from tests import tiny
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        assert opbuild.CPUAdamBuilder().has_function("cos", ["m"])
        assert not opbuild.CPUAdamBuilder().has_function("cos", ["none"])
        os.environ["CXX"] = sys.argv[1]
        with pytest.raises(opbuild.OpBuildError, match="error: expected"):
            tiny.load()
        del os.environ["CXX"]
        assert tiny.load().info.origin == "built"
    """
    python(code, wrapper(tmp_path, after="-Danswer=1"))
