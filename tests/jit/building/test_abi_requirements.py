"""An entry is tied to a torch or a Python only by what its build read and what its library imports."""

import ctypes
import sys

import pytest
from packaging.requirements import Requirement

import opbuild
from opbuild.base.system import elf
from opbuild.cache.store import layout
from opbuild.cache.store.abi import AbiRequirements, VersionConstraint
from opbuild.cache.store.released import EarlierEntry
from opbuild.prebuild import wheel_tags
from opbuild.toolchain import torch_build
from tests import support

TORCH, MINOR = torch_build.probe(), sys.version_info.minor
ANSWER = 'extern "C" int answer() { return 42; }'
STABLE = """
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/version.h>
extern "C" int NAME() { return aoti_torch_dtype_float32(); }
"""
has_a_stable_abi = pytest.mark.skipif(TORCH.release < (2, 11), reason="needs torch's stable ABI")


@pytest.fixture
def entry_of(cache, tmp_path):
    """Builds an op from these texts, and gives its entry."""

    def built(*texts, flags=(), link=()):
        paths = [tmp_path / f"{number}.cpp" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)

        class Builder(opbuild.OpBuilder):
            def sources(self):
                return paths

            def cxx_args(self):
                return ["-O0", *flags]

            def extra_ldflags(self):
                return list(map(str, link))

        built.op = Builder("tied").load()
        [library] = support.libraries(cache)
        return layout.read_entry(library.parent, layout.Origin.CACHE)

    return built


def claims(entry):
    return wheel_tags.python_and_abi([entry.manifest.runs_on]), wheel_tags.torch_requirement([entry.manifest.runs_on])


def test_plain_cpp_serves_any_torch_and_python_and_gives_a_ctypes_library(entry_of):
    entry = entry_of('#include <string>\nextern "C" int answer(int n) { return std::to_string(n).size(); }')
    assert isinstance(entry_of.op, ctypes.CDLL)
    assert entry_of.op.answer(1234) == 4
    assert entry.manifest.runs_on.text == "any torch, any Python"
    assert claims(entry) == (("py3", "none"), "")


def test_pythons_whole_api_ties_it_to_this_python_alone(entry_of):
    entry = entry_of(support.c_module("tied", 1))
    assert entry.manifest.runs_on == AbiRequirements(python=VersionConstraint(TORCH.python, because="Python.h"))
    assert claims(entry) == (None, "")


@pytest.mark.parametrize("where", ["source", "flag"])
def test_pythons_limited_api_serves_every_python_from_its_own(entry_of, where):
    opening = "#define Py_LIMITED_API (0x03000000 + (9 << 16))\n" if where == "source" else ""
    entry = entry_of(opening + support.c_module("tied", 1), flags=[] if opening else ["-DPy_LIMITED_API=0x03090000"])
    assert entry.manifest.runs_on.text == f"any torch, Python 3.{MINOR} or later (for Python.h with Py_LIMITED_API)"
    assert claims(entry) == ((f"cp3{MINOR}", "abi3"), "")


@pytest.mark.parametrize(
    ("second_source", "because"),
    [
        ('extern "C" int _PyEval_SliceIndex(); auto f = _PyEval_SliceIndex;', "the sym"),
        ("#include <Python.h>\nint size = sizeof(PyListObject);", "Python.h"),
    ],
)
def test_one_source_beyond_the_limited_api_ties_the_whole(entry_of, second_source, because):
    limited = f"#define Py_LIMITED_API 0x03090000\n{support.c_module('tied', 1)}"
    tie = entry_of(limited, second_source).manifest.runs_on.python
    assert tie.exactly == TORCH.python
    assert tie.because.startswith(because)


@pytest.mark.parametrize(
    ("text", "because"),
    [
        ("#include <c10/core/DeviceType.h>\nint size = sizeof(c10::DeviceType);", "c10/core/DeviceType.h"),
        ("#if __has_include(<c10/of_a_later_torch.h>)\n#endif", "c10/of_a_later_torch.h"),
        ("namespace at { int get_num_threads(); }\nauto f = at::get_num_threads;", "the symbol at::get_num_threads()"),
        ('extern "C" int aoti_torch_dtype_float32();\nauto f = aoti_torch_dtype_float32;', "the symbol aoti_torch_"),
    ],
    ids=["a layout", "a test for a header", "a C++ symbol", "a C symbol of no known version"],
)
def test_anything_else_of_torchs_ties_it_to_this_torch_and_python(entry_of, text, because):
    entry = entry_of(f"{text}\n{ANSWER}")
    torch, python, _ = entry.manifest.runs_on
    assert (torch.exactly, python.exactly) == (TORCH.identity, TORCH.python)
    assert torch.because.startswith(because)
    assert claims(entry) == (None, f"torch=={TORCH.version.partition('+')[0]}")


@pytest.mark.parametrize("kind", ["a", "so"])
def test_a_library_that_uses_torch_ties_the_op_that_links_it(entry_of, tmp_path, kind):
    (tmp_path / "h.cpp").write_text("namespace at { int get_num_threads(); } int h() { return at::get_num_threads(); }")
    support.run("g++", "-fPIC", "-c", "h.cpp", cwd=tmp_path)
    support.run(*(("ar", "rc") if kind == "a" else ("g++", "-shared", "-o")), f"libh.{kind}", "h.o", cwd=tmp_path)
    link = ["-Wl,--no-as-needed", tmp_path / f"libh.{kind}", f"-L{TORCH.folder}/lib", "-ltorch_cpu"]
    entry = entry_of('int h(); extern "C" int answer() { return h(); }', link=link)
    assert entry.manifest.runs_on.torch.exactly == TORCH.identity


@pytest.mark.slow
@has_a_stable_abi
@pytest.mark.parametrize(
    ("minors", "oldest"), [((10,), (2, 10, 0)), ((9, 11), (2, 11, 0)), ((10, None), (*TORCH.release, 0))]
)
def test_torchs_stable_abi_serves_every_torch_from_the_newest_target_of_its_sources(entry_of, minors, oldest):
    openings = [f"#define TORCH_TARGET_VERSION 0x02{minor:02x}000000000000" if minor else "" for minor in minors]
    entry = entry_of(*(text + STABLE.replace("NAME", f"f{number}") for number, text in enumerate(openings)))
    assert entry.manifest.runs_on == AbiRequirements(
        VersionConstraint(oldest=oldest, because="torch/csrc/stable/version.h")
    )
    assert claims(entry) == (("py3", "none"), f"torch>=2.{oldest[1]}")


def test_a_tie_admits_only_what_it_names():
    torch = TORCH._replace(version="2.12.1", cuda=(12, 8))
    refusals = {
        AbiRequirements(
            torch=VersionConstraint(oldest=(2, 13, 0), because="x.h")
        ): "it is for torch 2.13 or later (for x.h), and this is torch",
        AbiRequirements(
            torch=VersionConstraint("2.12.1 (another)", because="x.h")
        ): "it is for torch 2.12.1 (another) (for x.h)",
        AbiRequirements(
            python=VersionConstraint(oldest=(3, sys.version_info[1] + 1), because="x.h")
        ): "it is for Python 3.",
        AbiRequirements(python=VersionConstraint("cpython-39", because="x.h")): "it is for Python cpython-39",
        AbiRequirements(
            cuda=VersionConstraint("13", because="libcudart.so.13")
        ): "it is for a torch with CUDA 13 (for libcudart.so.13)",
    }
    for ties, start in refusals.items():
        assert ties.why_not(torch).startswith(start)
    assert not AbiRequirements(
        VersionConstraint(oldest=(2, 12, 1)), VersionConstraint(oldest=sys.version_info[:2]), VersionConstraint("12")
    ).why_not(torch)
    without_ties = EarlierEntry("", torch.abi, None, None, None).runs_on
    assert not without_ties.why_not(torch)
    assert without_ties.why_not(TORCH)


def test_the_commands_say_what_an_entry_serves_and_what_ties_it(cache, tmp_path):
    (tmp_path / "m.cpp").write_text(support.c_module("m", 1))
    (tmp_path / "m.py").write_text(
        "import opbuild\nclass B(opbuild.OpBuilder): NAME, sources = 'm', lambda _: ['m.cpp']"
    )
    serves = f"any torch, Python {TORCH.python} (for Python.h)"
    assert serves in support.cli("prebuild", "m:B", cwd=tmp_path).stdout
    assert serves in support.cli("cache", "list").stdout


@pytest.mark.parametrize(("built_by", "oldest"), [("cpython-311-x86_64", (3, 10)), ("cpython-313-x86_64", (3, 12))])
def test_a_stored_claim_of_older_pythons_is_not_believed_of_a_build_from_3_12_on(entry_of, built_by, oldest):
    claim = AbiRequirements(python=VersionConstraint(oldest=(3, 10), because="Python.h"))
    stored = entry_of(f"{ANSWER} // {built_by}").manifest._replace(ties=claim, abi=f"torch 2.9, {built_by}")
    assert stored._replace(shortcuts=None).runs_on.python.oldest == oldest  # as the third format has it


@pytest.mark.parametrize("name", ["custom", "ops_cuda", "cutensor", "torchmine"])
def test_a_library_that_only_sounds_like_torchs_is_not_taken_for_it(entry_of, tmp_path, name):
    (tmp_path / "own.c").write_text("int own(void) { return 42; }")
    support.run("gcc", "-shared", "-fPIC", "own.c", "-o", f"lib{name}.so", cwd=tmp_path)
    link = [f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}", f"-l{name}"]
    entry = entry_of('extern "C" { int own(); int answer() { return own(); } }', link=link)
    assert entry.manifest.runs_on.text == "any torch, any Python"
    platform = wheel_tags.platform(entry.manifest.machine, [elf.imports_of(entry.library)])
    assert platform.foreign_libraries == (f"lib{name}.so",)


@pytest.mark.parametrize("version", ["2.13.0a0+git123", "2.13.0.dev20260101+cu130", "2.13.0+cpu", "2.14.0rc1"])
def test_a_stable_abi_wheel_admits_the_torch_that_built_it(monkeypatch, version):
    monkeypatch.setattr(torch_build, "probe", lambda: TORCH._replace(version=version))
    needs = AbiRequirements(VersionConstraint(oldest=(2, 13, 0), because="shim.h"))
    admitted = Requirement(wheel_tags.torch_requirement([needs])).specifier
    assert [admitted.contains(each, prereleases=True) for each in (version, "2.15.0", "2.12.1")] == [True, True, False]
