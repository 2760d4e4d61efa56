"""OPBUILD_FAST_BUILD and use_pch, on torch's real headers."""

import json
import shutil

import pytest

from opbuild import cpp_extension
from opbuild.errors import OpBuildError
from opbuild.loader import load
from tests import cuda, same_program, support

slow = pytest.mark.slow
USE_HOSTILE = f"""
    import torch
    from opbuild.cpp_extension import load
    op, cpu = load("hostile", [{str(support.NATIVE / "hostile.cpp")!r}], verbose=True), torch.device("cpu")
    assert op.overloads(torch.ones(2)) == [True] * 4
    assert op.factory(torch.ones(2)).requires_grad
    assert (op.absolute(), op.version) == (1.5, "2")
    assert op.casters({{1: 2j}}, [3, 4], cpu) == ({{1: 2j}}, 2, cpu)
"""
KERNEL = """
#include <ATen/Dispatch.h>
#include <ATen/Functions.h>
template <class T> __global__ void absolute(T* x) { x[threadIdx.x] = abs(x[threadIdx.x]) * T(2); }
at::Tensor launch(const at::Tensor& input) {
  at::Tensor x = at::clone(input);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "k", [&] { absolute<<<1, 32>>>(x.data_ptr<scalar_t>()); });
  return x;
}
extern "C" void entry() {}
"""


def built_both_ways(code, tmp_path, **variables):
    """The counts of functions and of kernels, which are all the same."""
    variables["CXX"] = same_program.compiler_in(tmp_path)
    ordinary = support.python(code, OPBUILD_CACHE_DIR=tmp_path / "ordinary", **variables).stderr
    quick = support.python(code, OPBUILD_CACHE_DIR=tmp_path / "quick", OPBUILD_FAST_BUILD=1, **variables).stderr
    assert "-isystem unit0-trimmed" in quick
    assert "unit0-trimmed" not in ordinary
    [first], [second] = (same_program.objects_in(tmp_path / name).values() for name in ("ordinary", "quick"))
    functions, kernels, different = same_program.compare(first, second)
    assert different == []
    manifests = [next((tmp_path / name).rglob("manifest.json")).read_text() for name in ("ordinary", "quick")]
    assert json.loads(manifests[0])["key"] == json.loads(manifests[1])["key"]
    return functions, kernels


@slow
@pytest.mark.every_torch
def test_overloads_macros_and_casters_give_the_same_program(tmp_path):
    assert built_both_ways(USE_HOSTILE, tmp_path)[0] > 500


@pytest.mark.nvcc
def test_a_cuda_source_gives_the_same_host_and_device_code(tmp_path):
    cuda.major()
    (tmp_path / "k.cu").write_text(KERNEL)
    code = "from opbuild.cpp_extension import load; load('k', ['k.cu'], is_python_module=False, verbose=True)"
    assert built_both_ways(code, tmp_path, cwd=tmp_path, TORCH_CUDA_ARCH_LIST="8.0")[1] >= 3


def test_the_comparison_sees_another_overload_or_constant(tmp_path):
    def object_of(name, call):
        (tmp_path / "k.cpp").write_text(f"int g(long), g(double), g(const char*); int f() {{ return {call}; }}")
        support.run(same_program.compiler_in(tmp_path), "-c", "k.cpp", "-o", name, cwd=tmp_path)
        return tmp_path / name

    for first, second in (("g(0L)", "g(0.)"), ('g("a")', 'g("b")'), ("g(1.5)", "g(2.5)")):
        assert same_program.compare(object_of("a.o", first), object_of("b.o", second))[2] == [".text._Z1fv"]


@pytest.fixture
def edit(cache, tmp_path, monkeypatch):
    """Builds a module whose number is this expression, and gives that with the commands that compiled its source."""
    calls = tmp_path / "calls"
    noting = f'case "$*" in *"-o unit0.o") echo "$*" >>{calls};; esac'
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=noting, compiler="clang++")))
    monkeypatch.setenv("OPBUILD_FAST_BUILD", "1")
    monkeypatch.setattr(load, "_versions", {})

    def edited(number, before="", after="", name="k"):
        opening = f"{before}\n#include <ATen/ATen.h>\n#include <Python.h>"
        (tmp_path / "k.cpp").write_text(f"{opening}\n{after}\n{support.c_module(name, number)}")
        calls.write_text("")
        try:
            number = cpp_extension.load(name, [tmp_path / "k.cpp"], extra_include_paths=[tmp_path / "include"]).number
        except OpBuildError as error:
            number = error
        words = {"-include-pch": "precompiled", "-trimmed": "trimmed", "": "whole"}
        return number, [next(kind for word, kind in words.items() if word in line) for line in calls.open()]

    return edited


@slow
def test_edits_come_to_share_a_precompiled_header_that_never_goes_stale(edit, cache, tmp_path):
    assert edit("at::ones(3).numel()") == (3, ["trimmed"])
    assert not list(cache.rglob("*.pch"))
    assert edit("at::ones(4).numel()") == (4, ["precompiled"])
    assert edit("at::ones(5).numel()", name="another") == (5, ["precompiled"])
    fallback = "struct Any { Any(at::Tensor) {} }; static at::Tensor erfinv(Any) { return {}; }"
    assert edit("erfinv(at::zeros(6)).numel()", after=fallback) == (6, ["precompiled"])
    assert len(list(cache.rglob("*.pch"))) == 1
    assert edit("first", before="const int first = 9;") == (9, ["trimmed"])
    # It hides a header that the precompiled one has read, and that the trimmed ones would not.
    (tmp_path / "include/ATen").mkdir(parents=True)
    (tmp_path / "include/ATen/Version.h").write_text("#define HIDDEN 7")
    assert edit("HIDDEN") == (7, ["trimmed"])
    shutil.rmtree(tmp_path / "include")
    assert edit("sizeof(at::Tensor)", before="#define NDEBUG") == (8, ["trimmed"])
    assert support.cli_json("cache", "list")["sizes"][str(cache)]["headers"] > 10**7
    support.cli("cache", "clear")
    assert not list(cache.glob("*/headers/*"))


@slow
def test_a_source_that_would_change_gets_the_whole_headers_and_that_is_said_once(edit, caplog):
    pasted = "#define JOIN(a, b) a##b\n#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)"
    expansion = "sizeof TEXT(JOIN(AT_DISPATCH_, CASE_FLOATING_TYPES)(0)) > 99"
    assert edit(expansion, after=pasted) == (1, ["whole"])
    assert edit(f"1 + ({expansion})", after=pasted) == (2, ["whole"])
    assert caplog.messages == [
        "opbuild: k: k.cpp gets all of torch's headers, as its code expands differently with fewer"
    ]


@slow
def test_a_users_mistake_gets_the_ordinary_error_and_only_once_costs_both_compiles(edit, caplog):
    (first, both), (second, one) = edit("at::no_such(1)"), edit("at::no_such(2)")
    assert (both, one) == (["trimmed", "whole"], ["whole"])
    assert first.found == second.found
    assert "no_such" in str(first)
    assert not caplog.messages


@slow
def test_use_pch_precompiles_without_the_switch(cache, monkeypatch):
    monkeypatch.setenv("CXX", support.need("clang++"))
    for number in (1, 2):
        text = f"#include <ATen/ATen.h>\n{support.c_module('text', f'at::ones({number}).numel()')}"
        assert cpp_extension.load_inline("text", text, use_pch=True, no_implicit_headers=True).number == number
    assert len(list(cache.rglob("*.pch"))) == 1
    assert all("-include-pch" in log.read_text() for log in cache.glob("*/logs/*"))
