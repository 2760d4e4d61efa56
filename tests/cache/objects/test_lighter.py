"""OPBUILD_FAST_BUILD, on torch's real headers."""

import json

import pytest

from opbuild.cache.objects.fast import lighter
from tests import cuda, fast_builds, random_sources, same_program, support

USE_HOSTILE = f"""
    import torch
    from opbuild.cpp_extension import load
    op, cpu = load("hostile", [{str(support.NATIVE / "hostile.cpp")!r}], verbose=True), torch.device("cpu")
    assert op.overloads(torch.ones(2)) == [True] * 3
    assert op.factory(torch.ones(2)).requires_grad
    assert op.absolute() == 1.5
    assert op.casters({{1: 2j}}, [3, 4], cpu) == ({{1: 2j}}, 2, cpu)
    assert op.indexed(torch.zeros(2, 2), torch.tensor(1)).tolist() == [[0, 0], [107, 107]]
"""
KERNEL = """
#include <torch/extension.h>
template <class T> __global__ void absolute(T* x) { x[threadIdx.x] = abs(x[threadIdx.x]) * T(2); }
at::Tensor backward(const at::Tensor& input) {
  at::Tensor x = at::clone(input);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "k", [&] { absolute<<<1, 32>>>(x.data_ptr<scalar_t>()); });
  return x;
}
"""
ALL = "#include <torch/extension.h>\n"


@pytest.mark.slow
@pytest.mark.long
def test_a_source_gets_the_smallest_set_with_which_it_can_mean_nothing_else(cache, tmp_path):
    (source := tmp_path / "src/k.cpp").parent.mkdir()
    (source.parent / "own.h").write_text(f"#ifndef OWN\n#define OWN\n#include <vector>\n{ALL}int own();\n#endif\n")

    def verdict(text):
        source.write_text(text)
        reason = "no set applies"
        for light in lighter.sets_for(fast_builds.job_on_torch(source)):
            try:
                light.check_names()
                light.check_tokens()
                return light.name
            except lighter.NeedsAllHeaders as refusal:
                reason = str(refusal)
        return reason

    expected = {
        '#include "own.h"\nint f(at::Tensor x) { int load = x.size(0); return 0; }': "it may use torch::load",
        f"{ALL}struct Linear {{}}; int f(std::atomic<int> a) {{ return a.load(); }}": "tensors",
        f'{ALL}void f(at::Tensor x) {{ AT_DISPATCH_ALL_TYPES(x.scalar_type(), "f", [] {{}}); }}': "tensors",
        f"{ALL}void f() {{ throw python_error(); }}": "casters",
        f"{ALL}auto x = torch::fft::fftfreq(8, torch::requires_grad()); py::object o;": "it may use torch::fft::fft",
        f"{ALL}torch::nn::BatchNorm1d norm(3); py::object o;": "it may use torch::nn::BatchNorm1d",
        f"{ALL}bool f(at::Tensor x, py::object) {{ return x.grad_fn() != nullptr; }}": "it may use grad_fn",
        f"{ALL}py::object o;\n#ifdef TORCH_VERSION_MAJOR\nint n;\n#endif\n": "it has other tokens with fewer",
        f"#include <pybind11/pybind11.h>\n{ALL}using namespace pybind11; auto o = cast(at::Tensor());": "casters",
        f"#include <ATen/ATen.h>\n#include <atomic>\n#include <stdio.h>\n{ALL}int n;": "tensors",
        f"#include <torch/autograd.h>\n{ALL}int n;": "it includes torch/autograd.h first",
        "#include <ATen/ATen.h>\nint n;": "no set applies",
    }
    assert {text: verdict(text) for text in expected} == expected


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.long
def test_random_statements_call_the_same_functions_with_lighter_headers(cache, tmp_path):
    counts, different = random_sources.compared(tmp_path, seed=1, count=600, set_name="casters")
    assert different == []
    assert counts["compared"] > 200
    assert counts["refused"] > 10


@pytest.mark.slow
def test_an_entry_from_lighter_headers_is_right_and_serves_only_those_who_ask(cache, tmp_path):
    assert "-Iunit0-casters" in support.python(USE_HOSTILE, OPBUILD_FAST_BUILD=1).stderr
    [entry] = support.cli_json("cache", "list")["entries"]
    assert entry["shortcuts"] == ["lighter headers"]
    support.python(USE_HOSTILE, OPBUILD_FAST_BUILD=1, OPBUILD_NO_COMPILE=1)
    refusal = support.python(USE_HOSTILE, OPBUILD_NO_COMPILE=1, ok=False).stderr
    assert "it was built with lighter headers, and OPBUILD_FAST_BUILD is not set" in refusal
    support.python(USE_HOSTILE, OPBUILD_NO_COMPILE=1, OPBUILD_PATH=cache, OPBUILD_CACHE_DIR=tmp_path / "other")


@pytest.mark.nvcc
@pytest.mark.long
def test_nvcc_builds_with_lighter_headers_and_the_object_depends_on_all(cache, tmp_path):
    """All of torch's headers would take nvcc two minutes. benchmarks/same_program.py compares with those."""
    cuda.major()
    (tmp_path / "k.cu").write_text(KERNEL)
    code = "from opbuild.cpp_extension import load; load('k', ['k.cu'], is_python_module=False, verbose=True)"
    assert (
        "-Iunit0-tensors" in support.python(code, cwd=tmp_path, OPBUILD_FAST_BUILD=1, TORCH_CUDA_ARCH_LIST="8.0").stderr
    )
    [library] = support.libraries(cache)
    assert cuda.dump("-sass", library).count("Function : _Z8absolute") == 3
    [note] = cache.glob("*/objects/k/*/*/read.json")
    assert any(path.endswith("/torch/nn.h") for path in json.loads(note.read_text())["dependencies"][0])


def test_the_comparisons_see_another_overload_or_constant(tmp_path):
    def object_of(name, call):
        (tmp_path / "k.cpp").write_text(f"int g(long), g(double), g(const char*); int f() {{ return {call}; }}")
        support.run(same_program.compiler_in(tmp_path), "-c", "k.cpp", "-o", name, cwd=tmp_path)
        return tmp_path / name

    for first, second in (('g("a")', 'g("b")'), ("g(1.5)", "g(2.5)"), ("g(0L)", "g(0.)")):
        assert same_program.compare(object_of("a.o", first), object_of("b.o", second))[2] == [".text._Z1fv"]
    assert same_program.references_in(tmp_path / "a.o") == {".text._Z1fv": {("_Z1gl",)}}
