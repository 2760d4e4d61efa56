"""A "fix" line is something that this user can do, and a command in it makes the load succeed."""

import re
import shlex
import sys

import pytest

from opbuild import OpBuildError
from tests import support
from tests.support import c_module, need, python

BUILDER = """
import opbuild
class Builder(opbuild.OpBuilder):
    NAME = "advised"
    def sources(self): return ["advised.cpp"]
"""
PROGRAMS = {
    "our own op": "import opbuild; opbuild.load('cpu_adam')",
    "a builder in a module": "import mine; mine.Builder().load()",
    "a builder in the script": f"{BUILDER}Builder().load()",
    "load": "from opbuild.cpp_extension import load; load('advised', 'advised.cpp')",
}


def follow(message, program, **options):
    """Do what the first pair of backquotes in the fix says: run a command, or run the program with a variable set."""
    words = shlex.split(re.search(r"^  fix .*?`(.*?)`", message, re.MULTILINE)[1])
    if words[0] == "python":
        support.run(sys.executable, *words[1:], **options)
    else:
        python(program, **options | dict(word.split("=") for word in words))


@pytest.mark.slow
@pytest.mark.parametrize("interface", PROGRAMS)
def test_the_advice_for_a_missing_entry_can_be_followed(cache, tmp_path, interface):
    (tmp_path / "mine.py").write_text(BUILDER)
    (tmp_path / "advised.cpp").write_text(c_module("advised", 1))
    options = {"cwd": tmp_path, "OPBUILD_NO_COMPILE": 1}
    follow(python(PROGRAMS[interface], ok=False, **options).stderr, PROGRAMS[interface], **options)
    python(PROGRAMS[interface], **options)


@pytest.mark.nvcc
def test_the_advice_for_a_cuda_op_with_no_architecture_can_be_followed(cache, tmp_path, driver):
    (tmp_path / "k.cu").write_text(c_module("advised", 1))
    program, options = "from opbuild.cpp_extension import load; load('advised', 'k.cu')", driver("") | {"cwd": tmp_path}
    follow(python(program, ok=False, **options).stderr, program, **options)
    python(program, OPBUILD_NO_COMPILE=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "advice"),
    [
        ("#include <absent.h>", "`extra_include_paths`"),
        ("int absent();\n#define V absent()", "`extra_ldflags`"),
        pytest.param(
            "#include <immintrin.h>\n#define V _mm_crc32_u8(1, 2)", "-m flag .* `extra_cflags`", marks=support.on_x86
        ),
    ],
)
def test_a_failure_of_load_speaks_of_its_arguments_and_of_no_builder(number, opening, advice):
    with pytest.raises(OpBuildError) as caught:
        number(opening)
    assert re.search(advice, caught.value.fix)
    assert "()" not in caught.value.fix


def test_the_old_string_abi_is_named_and_its_symbol_demangled(number):
    opening = (
        "#include <string>\nnamespace c10 { void SetUsageMessage(const std::string&); }\n"
        '#define V (c10::SetUsageMessage("x"), 1)'
    )
    with pytest.raises(
        OpBuildError, match=r"(?s)c10::SetUsageMessage\(std::string.*take -D_GLIBCXX_USE_CXX11_ABI=0 out"
    ):
        number(opening, extra_cflags=["-U_GLIBCXX_USE_CXX11_ABI", "-D_GLIBCXX_USE_CXX11_ABI=0"])


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_an_error_deep_in_a_template_names_the_users_own_line(number, monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CXX", need(compiler))
    opening = "#include <algorithm>\nstruct A {};\nvoid f(A* a) {\n  std::sort(a, a + 2);\n}\n#define V 1"
    with pytest.raises(OpBuildError, match=f"(?s)/c\\+\\+/.*reached from {tmp_path}/src/ops/k.cpp:4"):
        number(opening)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_each_of_several_mistakes_is_shown_with_its_line_of_code(number, monkeypatch, compiler):
    monkeypatch.setenv("CXX", need(compiler))
    lines = [f"int a{each} = mistake{each};" for each in range(8)]
    with pytest.raises(OpBuildError) as caught:
        number("\n".join([*lines, "#define V 1"]))
    assert [text.strip() for text in caught.value.found[1::2]] == lines[:5]
    assert all(f"k.cpp:{each + 1}:" in text for each, text in enumerate(caught.value.found[::2]))


def _with_a_library(folder):
    (folder / "there").mkdir()
    (folder / "far.c").write_text("int far(void) { return 1; }")
    support.run("gcc", "-c", "-fPIC", "far.c", cwd=folder)
    support.run("ar", "rc", "there/libfar.a", "far.o", cwd=folder)
    (folder / "there/far.h").write_text("#define V 1")


FAR = 'extern "C" int far();\n#define V far()'
CRC = "#include <immintrin.h>\n#define V (_mm_crc32_u8(1, 2) > 0)"
# The source, its arguments, what the fix says, and how a user follows that: by variables, arguments or an edit.
FOLLOWED = {
    "header": ("#include <far.h>", {}, "or CPATH", {"CPATH": "there"}),
    "header folder": ("#include <far.h>", {}, "`extra_include_paths`", {"extra_include_paths": ["there"]}),
    "library": (FAR, {"extra_ldflags": ["-lfar"]}, "LIBRARY_PATH", {"LIBRARY_PATH": "there"}),
    "symbol": (FAR, {}, "`extra_ldflags`", {"extra_ldflags": ["there/libfar.a"]}),
    "C linkage": (
        FAR,
        {"more_sources": ["far.c"]},
        'extern "C"',
        {"files": {"far.c": 'extern "C" int far() { return 1; }'}},
    ),
    "intrinsics": (CRC, {}, "their -m flag", {"extra_cflags": ["-msse4.2"]}),
    "cstdint": ("uint8_t n = 1;\n#define V n", {}, "set `CXX='g++ -include cstdint'`", {"CXX": "g++ -include cstdint"}),
    "cfloat": (
        "#define V (FLT_MAX > 0)",
        {},
        "add `#include <cfloat>`",
        {"edit": ("#define", "#include <cfloat>\n#define")},
    ),
    "AT_CHECK": (
        "#include <c10/util/Exception.h>\nint f(int n) { AT_CHECK(n); return n; }\n#define V f(1)",
        {},
        "write TORCH_CHECK",
        {"edit": ("AT_CHECK", "TORCH_CHECK")},
    ),
    "no compiler": ("#define V 1", {"CXX": "/nowhere/c++"}, "set `CXX=`", {"CXX": ""}),
}


@pytest.mark.slow
@support.on_x86
@pytest.mark.parametrize("case", FOLLOWED)
def test_the_build_succeeds_once_its_fix_is_followed(number, monkeypatch, tmp_path, case):
    opening, given, advice, change = FOLLOWED[case]
    _with_a_library(tmp_path)

    def build(edit=("", ""), **options):
        for name in filter(str.isupper, list(options)):
            monkeypatch.setenv(name, options.pop(name))
        return number(opening.replace(*edit), **options)

    with pytest.raises(OpBuildError) as caught:
        build(**given)
    assert advice in caught.value.fix
    assert build(**given | change) == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_fixes_for_a_removed_header_and_for_dispatch_on_type_can_be_followed(number, unoptimised):
    old = '#include <TH/TH.h>\nvoid f(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {}); }\n#define V 1'
    with pytest.raises(OpBuildError, match="this torch has removed(?s:.*)include <ATen/ATen.h> in its place"):
        number(old)
    with pytest.raises(OpBuildError, match=r"dispatch on x.scalar_type\(\)"):
        number(newer := old.replace("TH/TH.h", "ATen/ATen.h"))
    assert number(newer.replace("x.type()", "x.scalar_type()")) == 1


@support.on_x86
def test_an_op_that_has_march_native_is_not_told_to_add_it(number):
    opening = "#include <immintrin.h>\n__m128 f(__m128 x) { return _mm_frcz_ps(x); }\n#define V 1"
    with pytest.raises(OpBuildError) as caught:
        number(opening.replace("immintrin", "x86intrin"), extra_cflags=["-march=native"])
    assert ("native" in caught.value.fix, "#ifdef" in caught.value.fix) == (False, True)


def test_a_source_that_only_registers_operators_is_told_how_to_load_it(tmp_path, cache):
    (tmp_path / "k.cpp").write_text("""
        #include <torch/csrc/inductor/aoti_torch/c/shim.h>
        static TorchLibraryHandle library;
        static int registered = aoti_torch_library_init_fragment("only", __FILE__, __LINE__, &library);
    """)
    code = "from opbuild.cpp_extension import load; load('k', ['k.cpp'], {})"
    assert "pass `is_python_module=False`" in support.python(code.format(""), cwd=tmp_path, ok=False).stderr
    support.python(code.format("is_python_module=False"), cwd=tmp_path)
