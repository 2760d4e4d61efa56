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
