"""What works with torch's own functions still works once ours stand in for them: served, or handed over."""

import ctypes
import importlib
import os
import pickle
import sys

import pytest
import torch

import opbuild
from opbuild import cpp_extension
from opbuild.jit.loading import loader
from opbuild.toolchain import torch_build
from tests import support
from tests.support import c_module, need, python

PLAIN = 'extern "C" int seven() { return 7; }'


@pytest.fixture
def theirs(cache, tmp_path, monkeypatch):
    """torch's module, with our functions in it for the length of a test."""
    module = importlib.import_module("torch.utils.cpp_extension")
    for name in ("load", "load_inline", "_jit_compile"):
        monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(loader, "_versions", {})
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "torchs"))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # for torch's ninja
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cpp").write_text(PLAIN)
    cpp_extension.install()
    return module


def test_jit_compile_is_served_and_keeps_torchs_type_error(theirs, tmp_path, cache, monkeypatch):
    def call():
        named = {"extra_sycl_cflags": None, "with_sycl": None, "is_python_module": False, "is_standalone": False}
        lists = dict.fromkeys(("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"), ())
        return theirs._jit_compile(
            "private", ["k.cpp"], **lists, build_directory=str(tmp_path), verbose=False, with_cuda=None, **named
        )

    with monkeypatch.context() as patch:
        patch.setenv("OPBUILD_NO_COMPILE", "1")
        with pytest.raises(opbuild.OpBuildError, match="no stored private fits"):
            call()
    assert [call()] == list(map(str, support.libraries(cache)))
    with pytest.raises(TypeError, match=r"_jit_compile\(\) missing"):
        theirs._jit_compile("private", ["k.cpp"])


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"name": "my-ops"}, "a name of letters"),
        ({"name": "program", "is_standalone": True}, "is_standalone is not supported"),
        ({"name": "expanded", "extra_cflags": ["-DX=`echo 1`"]}, "a shell's expansion"),
    ],
)
def test_what_cannot_be_served_goes_to_torch_with_one_line(theirs, tmp_path, cache, capfd, monkeypatch, arguments, why):
    (tmp_path / "k.cpp").write_text(f"{PLAIN}\nint main() {{}}")
    with monkeypatch.context() as patch:
        patch.setenv("OPBUILD_NO_COMPILE", "1")
        with pytest.raises(opbuild.OpBuildError, match="needs torch's own builder, and OPBUILD_NO_COMPILE is set"):
            theirs.load(sources=["k.cpp"], is_python_module=False, **arguments)
    path = theirs.load(sources=["k.cpp"], is_python_module=False, **arguments)
    assert (path.startswith(f"{tmp_path}/torchs/"), os.path.isfile(path), support.libraries(cache)) == (True, True, [])
    [line] = [line for line in capfd.readouterr().err.splitlines() if line.startswith("opbuild")]
    assert f"{arguments['name']} is left to torch's own builder" in line
    assert why in line


@pytest.mark.parametrize(("source", "why"), [("k.sycl", "SYCL"), ("k.cu", "ROCm")])
def test_sycl_and_rocm_go_to_torch_with_all_their_arguments(cache, tmp_path, monkeypatch, capfd, source, why):
    def torchs(name, sources, verbose=False):
        return name, sources, verbose

    (tmp_path / source).touch()
    rocm = torch_build.probe()._replace(rocm=True, cuda=None)
    monkeypatch.setattr(torch_build, "probe", lambda: rocm)
    stand_in = cpp_extension._standing_in(torchs, cpp_extension.load)
    assert stand_in("other", [tmp_path / source], verbose=True) == ("other", [tmp_path / source], True)
    assert why in capfd.readouterr().err


def test_the_build_directory_is_the_origin_and_holds_the_library(theirs, tmp_path):
    for name in ("build", "libs"):
        (tmp_path / name).mkdir()
    support.run(need("g++"), "-shared", "-fPIC", "k.cpp", "-o", "libs/libseven.so", cwd=tmp_path)
    (tmp_path / "user.cpp").write_text('extern "C" int seven(); extern "C" int eight() { return seven() + 1; }')
    flags = [f"-L{tmp_path}/libs", "-lseven", r"-Wl,-rpath,\$$ORIGIN/../libs"]
    theirs.load("user", ["user.cpp"], extra_ldflags=flags, build_directory="build", is_python_module=False)
    torch.ops.load_library("build/user.so")
    assert ctypes.CDLL("build/user.so").eight() == 8


def test_an_op_hides_no_python_file_of_its_name(cache, tmp_path):
    for name in ("helpers", "alone"):
        (tmp_path / f"{name}.cpp").write_text(c_module(name, 3))
    (tmp_path / "helpers.py").write_text("greet = 'hello'")
    code = """
        from opbuild.cpp_extension import load
        assert load("helpers", "helpers.cpp").number == load("alone", "alone.cpp").number == 3
        from helpers import greet
        from alone import number
    """
    python(code, cwd=tmp_path)


def test_ranks_that_each_write_the_same_generated_source_all_load(cache, tmp_path):
    code = f"""
        import os, time
        from opbuild.cpp_extension import load
        while os.environ.get("IS_LATE") and not os.path.exists("{tmp_path}/compiling"):
            time.sleep(0.01)
        with open(f"{tmp_path}/{{os.getpid()}}", "w") as file:
            file.write({c_module("generated", 5)!r})
        os.replace(file.name, "{tmp_path}/generated.cpp")
        open(f"{tmp_path}/written{{os.environ.get('IS_LATE', '')}}", "w")
        print(load("generated", "{tmp_path}/generated.cpp").number)
    """
    wait = f"touch {tmp_path}/compiling; until [ -e {tmp_path}/written1 ]; do sleep 0.05; done"
    compiler = support.wrapper(tmp_path, first=support.when_compiling(wait))
    ranks = [support.start(code, CXX=compiler, IS_LATE=late) for late in (None, None, None, 1)]
    assert [rank.communicate()[0] for rank in ranks] == ["5\n"] * 4


@pytest.mark.slow
def test_a_broken_checkout_does_not_fail_another_that_shares_its_cache(cache, tmp_path):
    for name, header in (("broken", "#error broken"), ("whole", "#define N 4")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "n.h").write_text(header)
        (tmp_path / name / "k.cpp").write_text('#include "n.h"' + c_module("twin", "N"))
    wait = f"touch {tmp_path}/compiling; until [ -e {tmp_path}/waiting ]; do sleep 0.05; done"
    compiler = support.wrapper(tmp_path, first=support.when_compiling(wait))
    code = "from opbuild.cpp_extension import load; print(load('twin', {!r}).number)".format
    broken = support.start(code(f"{tmp_path}/broken/k.cpp"), CXX=compiler)
    support.wait_for((tmp_path / "compiling").exists)
    whole = support.start(code(f"{tmp_path}/whole/k.cpp"), CXX=compiler)
    assert "waiting" in whole.stderr.readline()
    (tmp_path / "waiting").touch()
    assert "#error broken" in broken.communicate()[1]
    assert whole.communicate()[0] == "4\n"


@pytest.mark.parametrize(
    ("source", "arguments", "caught"),
    [
        (None, {}, FileNotFoundError),
        (PLAIN, {}, ImportError),
        ("int lost(); " + c_module("fails", "lost()"), {}, ImportError),
        ("extern int lost; int* found = &lost;", {"is_python_module": False}, OSError),
        ("not C++", {}, RuntimeError),
    ],
    ids=["no source", "no module", "a module lacks a symbol", "a library lacks one", "a mistake"],
)
def test_an_error_is_also_of_the_type_that_torch_raises(theirs, tmp_path, source, arguments, caught):
    if source:
        (tmp_path / "fails.cpp").write_text(source)
    with pytest.raises(caught) as ours:
        theirs.load("fails", ["fails.cpp"], **arguments)
    assert isinstance(ours.value, opbuild.OpBuildError)
    copy = pickle.loads(pickle.dumps(ours.value))
    assert (type(copy), str(copy)) == (ours.type, str(ours.value))
    with pytest.raises(caught):
        theirs.load.torchs_own(f"fails{len(os.listdir(tmp_path.parent))}", ["fails.cpp"], **arguments)


def test_a_build_directory_that_is_missing_is_made(theirs, tmp_path):
    (tmp_path / "k.cpp").write_text(PLAIN)
    theirs.load("housed", ["k.cpp"], build_directory="new/build", is_python_module=False)
    assert (tmp_path / "new/build/housed.so").is_file()


def test_the_lack_of_a_toolkit_is_an_os_error_as_with_torch(theirs, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    (tmp_path / "k.cu").touch()
    with pytest.raises(OSError, match="cannot build on_a_gpu"):
        theirs.load("on_a_gpu", ["k.cu"])
