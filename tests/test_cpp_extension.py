import ctypes
import importlib
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opbuild import OpBuildError, cpp_extension
from opbuild.jit.loading import registration
from tests import support
from tests.support import c_module, need, python


@pytest.fixture
def source(tmp_path, cache):
    def write(name, number, before=""):
        (tmp_path / f"{name}.cpp").write_text(before + c_module(name, number))
        return tmp_path / f"{name}.cpp"

    return write


@pytest.mark.parametrize("name", ["load", "load_inline"])
def test_the_signatures_are_torchs(name):
    ours, theirs = (
        getattr(each, name) for each in (cpp_extension, importlib.import_module("torch.utils.cpp_extension"))
    )
    shapes = [[(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)]
    assert shapes[0][: len(shapes[1])] == shapes[1]  # an older torch lacks the last ones


def test_other_flags_give_other_code_in_one_process_even_in_inline_statics(source):
    path = source("heads", "head()", "__attribute__((noinline)) inline int& head() { static int x = HEAD; return x; }")
    small, large, again = (cpp_extension.load("heads", str(path), [f"-DHEAD={head}", ""]) for head in (64, 128, 64))
    assert (small.number, large.number, large.__name__) == (64, 128, "heads_v1")
    assert again is small is importlib.import_module("heads")


def test_a_new_module_names_a_library_that_exists_and_leaves_no_folder_behind(source, cache, tmp_path):
    (tmp_path / "tmp").mkdir()
    code = f"""
        import os
        from opbuild.cpp_extension import load
        module = load("named", {str(source("named", 1))!r})
        assert module.__spec__.origin == module.__file__ and module.__file__ in repr(module)
        print(module.__file__)
    """
    assert python(code, TMPDIR=tmp_path / "tmp").stdout.strip() == str(*support.libraries(cache))
    assert not os.listdir(tmp_path / "tmp")


@pytest.mark.parametrize("function", ["load", "load_inline"])
def test_a_packages_store_is_found_when_another_package_makes_the_call(cache, tmp_path, function):
    (tmp_path / "shipped/csrc").mkdir(parents=True)
    (tmp_path / "shipped/csrc/k.cpp").write_text(c_module("k", 6))
    (tmp_path / "lazy.py").write_text("raise ImportError('a lazy module was run')")
    (tmp_path / "wrapper.py").write_text(
        "import importlib.util as u, sys\n"
        "spec = u.find_spec('lazy'); spec.loader = u.LazyLoader(spec.loader)\n"
        "sys.modules['lazy'] = module = u.module_from_spec(spec); spec.loader.exec_module(module)\n"
        "from opbuild import cpp_extension\n"
        "load = lambda path: cpp_extension.load('k', path)\n"
        "load_inline = lambda path: cpp_extension.load_inline('k', open(path).read(), no_implicit_headers=True)"
    )
    (tmp_path / "shipped/__init__.py").write_text(
        f"import wrapper; k = wrapper.{function}(__path__[0] + '/csrc/k.cpp')"
    )
    code = "import shipped; print(shipped.k.__file__)"
    python(code, cwd=tmp_path, OPBUILD_CACHE_DIR=tmp_path / "shipped/prebuilt")
    assert python(code, cwd=tmp_path, OPBUILD_NO_COMPILE=1).stdout.startswith(f"{tmp_path}/shipped/prebuilt/")
    # So it is when the package that ships the op is not the one that holds the source.
    (tmp_path / "app").mkdir()
    (tmp_path / "shipped/prebuilt").rename(tmp_path / "app/prebuilt")
    assert python(f"import app; {code}", cwd=tmp_path, OPBUILD_NO_COMPILE=1).stdout.startswith(f"{tmp_path}/app/")


def test_a_store_in_a_folder_above_the_sources_that_is_no_package_is_not_trusted(source, tmp_path):
    code = f"from opbuild.cpp_extension import load; load('planted', {str(source('planted', 1))!r})"
    python(code, OPBUILD_CACHE_DIR=tmp_path / "prebuilt")
    assert "no stored planted fits" in python(code, ok=False, OPBUILD_NO_COMPILE=1).stderr


def test_flags_are_split_as_by_a_shell_with_nothing_expanded(source, tmp_path):
    (built := tmp_path / "build").mkdir()
    (built / "own.h").write_text("#define OWN 1000")
    flags = ["-DA=1 -DB=20", "--param max-inline-insns-auto=5", r"-DTEXT=\"\$HOME\"", "'-DSUM=100 + 200'", "-I."]
    path = source("split", "A + B + SUM + OWN + 10000 * sizeof TEXT", "#include <own.h>\n")
    assert cpp_extension.load("split", [path], flags, None, None, [""], None, built).number == 61321
    assert sorted(os.listdir(built)) == ["compile_commands.json", "own.h", "split.so"]


def test_a_plain_library_gives_its_path(tmp_path, cache):
    (tmp_path / "k.cpp").write_text('extern "C" int seven() { return 7; }')
    path = cpp_extension.load("plain", tmp_path / "k.cpp", is_python_module=False)
    assert (type(path), ctypes.CDLL(path).seven()) == (str, 7)
    with pytest.raises(OpBuildError, match="defines no Python module"):
        cpp_extension.load("plain", tmp_path / "k.cpp")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": ["/no/such.cpp"]}, "/no/such.cpp: No such file"),
        ({"sources": []}, "at least one source"),
        ({"sources": ["k.sycl"]}, "SYCL source is not supported"),
        ({"sources": ["k.cu"], "with_cuda": False}, "with_cuda=False"),
        ({"name": "../up"}, "no valid name"),
        ({"extra_cflags": "-O3"}, "a list of flags"),
        ({"extra_cflags": ["-DX='a"]}, "balanced quotes"),
        ({"extra_include_paths": "include"}, "a list of paths"),
        ({"build_directory": "/dev/null/build"}, "build_directory that exists"),
        ({"is_standalone": True, "is_python_module": False}, "is_standalone is not supported"),
        ({"with_sycl": True}, "with_sycl is not supported"),
        ({"extra_cflags": ["@/no/such.rsp"]}, "/no/such.rsp: No such file"),
        pytest.param({"extra_cflags": ["-mavx512er", "-mxop"]}, "this CPU or its OS lacks", marks=support.on_x86),
    ],
)
def test_bad_input_gets_one_clear_error_and_publishes_nothing(source, cache, arguments, message):
    with pytest.raises(OpBuildError, match=message):
        cpp_extension.load(**{"name": "bad", "sources": [source("bad", 1)], **arguments})
    assert not support.libraries(cache)


def test_a_language_that_the_flags_name_wins(tmp_path, cache):
    (tmp_path / "k.c").write_text("int new(void) { return 7; }")
    path = cpp_extension.load("in_c", tmp_path / "k.c", ["-x c"], is_python_module=False)
    assert ctypes.CDLL(path).new() == 7


def test_a_header_among_the_sources_and_an_archive_among_the_compilers_flags_do_no_harm(source, tmp_path):
    (tmp_path / "n.h").write_text("#pragma once\n")
    (tmp_path / "libx.a").write_text("!<arch>\n")
    flags = ["-Werror", str(tmp_path / "libx.a")]
    assert cpp_extension.load("harmless", [source("harmless", 2), tmp_path / "n.h"], flags).number == 2


def test_a_link_that_leaves_no_library_gets_a_clear_error(source, cache, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", str(support.wrapper(tmp_path, first='case "$*" in *.so) : >empty.so; echo unit0.o; exit;; esac'))
    )
    with pytest.raises(OpBuildError, match="empty.so: not a shared library"):
        cpp_extension.load("empty", source("empty", 1))
    assert not support.libraries(cache)


def test_a_c_source_gets_the_true_cause(source, tmp_path):
    (tmp_path / "helper.c").write_text("int helper(void) { return 1; }")
    with pytest.raises(OpBuildError, match=r"helper\.c: as with torch's `load`, a \.c file is compiled as C\+\+"):
        cpp_extension.load("mixed", [source("mixed", "helper()", 'extern "C" int helper();'), tmp_path / "helper.c"])


def test_inline_sources_can_include_the_callers_files_and_a_second_process_only_reads(cache, tmp_path):
    (tmp_path / "mine.h").write_text("#define N 5")
    sources = ['#include "mine.h"', c_module("text", "N")]
    code = f"""
        from opbuild.cpp_extension import load_inline
        print(load_inline("text", {sources!r}, build_directory=".", no_implicit_headers=True, use_pch=True).number)
    """
    assert python(code, cwd=tmp_path).stdout == "5\n"
    before = support.tree(cache)
    assert (python(code, cwd=tmp_path, PATH="").stdout, support.tree(cache)) == ("5\n", before)
    support.cli("cache", "clear", "text")
    assert [path.suffix for path in cache.rglob("*") if path.is_file() and path.parent.name != "locks"] == []


@pytest.mark.slow
def test_verbose_shows_warnings_and_commands_that_can_be_pasted_and_keeps_them(source, tmp_path, capfd):
    (folder := tmp_path / "it's here").mkdir()
    (folder / "n.h").write_text("#define N 4")
    path = source("shown", "N", '#include "n.h"\n#warning mind this\n')
    cpp_extension.load("shown", [path], extra_include_paths=[folder], verbose=True)
    shown = capfd.readouterr().err
    assert f"{path}:2:2: warning: #warning mind this" in shown
    assert "mind this" in Path(re.search(r"this log is kept in (.*)", shown)[1]).read_text()
    commands = [line for line in shown.splitlines() if line.startswith(need("c++"))]
    assert [shlex.split(line)[-1] for line in commands] == ["unit0.o", "shown.so"]
    subprocess.run(" && ".join(commands), shell=True, check=True, cwd=folder, capture_output=True)
    assert python("import torch, shown; print(shown.number)", cwd=folder).stdout == "4\n"


def test_gdb_finds_the_library_and_its_sources_and_the_file_macro_is_a_real_path(source, tmp_path):
    before = '#include <signal.h>\nextern "C" const char* file() { return __FILE__; }\n'
    path = source("traced", 1, before + 'extern "C" void stop() { raise(SIGTRAP); /* the marked line */ }\n')
    code = (
        "import ctypes; from opbuild.cpp_extension import load; "
        f"library = ctypes.CDLL(load('traced', {str(path)!r}, ['-g']).__file__); "
        "library.file.restype = ctypes.c_char_p; print('<' + library.file().decode() + '>', flush=True); library.stop()"
    )
    # gdb reads the libraries only once the new one has been published, as when it attaches to a running job.
    steps = ["set auto-solib-add off", "run", "nosharedlibrary", "sharedlibrary traced", "list stop"]
    output = support.run(
        need("gdb"), "-batch", *(f"--eval-command={s}" for s in steps), "--args", sys.executable, "-c", code
    )
    assert f"<{path}>" in output.stdout
    assert "the marked line" in output.stdout


def test_clangd_accepts_the_compile_commands_even_before_the_source_compiles(source, tmp_path):
    path = source("checked", "N", "#include <c10/macros/Macros.h>\nint TORCH_EXTENSION_NAME = oops;\n")
    with pytest.raises(OpBuildError, match="oops"):
        cpp_extension.load("checked", [path], ["-DN=3", "-march=native"], build_directory=tmp_path)
    assert json.loads((tmp_path / "compile_commands.json").read_text())[0]["file"] == str(path)
    path.write_text(path.read_text().replace("oops", "N"))
    assert "0 errors" in support.run(need("clangd"), f"--check={path}", "--check-lines=1-2").stderr


@pytest.mark.parametrize(
    "way", ["install", *(pytest.param(way, marks=pytest.mark.slow) for way in ("install after the import", "run"))]
)
@pytest.mark.slow
def test_code_that_we_cannot_edit_gets_our_functions(source, cache, tmp_path, way):
    theirs = f"from torch.utils.cpp_extension import load; print(load('foreign', {str(source('foreign', 3))!r}).number)"
    first = "" if way == "run" else "import opbuild.cpp_extension as ours; ours.install(); ours.install()"
    first = f"import torch.utils.cpp_extension; {first}" if "after" in way else first
    launcher = [sys.executable, "-m", "opbuild", "run", "--cpp-extension", "--"] if way == "run" else []
    done = support.run(*launcher, sys.executable, "-c", f"{first}\n{theirs}", TORCH_EXTENSIONS_DIR=tmp_path / "torchs")
    assert (done.stdout, len(support.libraries(cache))) == ("3\n", 1)
    assert not (tmp_path / "torchs").exists()


WARM_LOADS = """
        assert (loaded("first", "one", 1), loaded("second", "two", 2)) == (1, 2)
"""
OPERATORS = """
#include <torch/library.h>
const char* name();
int number();
KIND(counted, library) { library.def(name(), []() -> int64_t { return number(); }); }
"""


@pytest.mark.slow
@pytest.mark.long
def test_operators_that_are_registered_already_raise_and_never_abort(cache, tmp_path, monkeypatch):
    # With these, the five builds compile torch's header only twice.
    monkeypatch.setenv("CXX", f"{need('ccache')} g++")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    (tmp_path / "values.cpp").write_text("const char* name() { return NAME; } int number() { return NUMBER; }")
    (tmp_path / "k.cpp").write_text(OPERATORS)
    code = """
        import pytest, torch, opbuild
        from opbuild.cpp_extension import load
        def loaded(op, name, number, kind="TORCH_LIBRARY_FRAGMENT", link=()):
            flags = [f"-DKIND={kind}", f"-DNAME='\\"{name}\\"'", f"-DNUMBER={number}"]
            load(op, ["k.cpp", "values.cpp"], flags, extra_ldflags=link, is_python_module=False)
            return getattr(torch.ops.counted, name)()
        claim = torch.library.Library("counted", "DEF")
        with pytest.raises(opbuild.OpBuildError, match="the namespace counted is registered already"):
            loaded("whole", "one", 1, kind="TORCH_LIBRARY")
        claim._destroy()
        assert loaded("first", "one", 1) == loaded("first", "one", 1) == 1
        for op in ("first", "renamed"):  # an edit; and another op, stripped, with the same operator
            with pytest.raises(opbuild.OpBuildError, match="restart Python, or rename"):
                loaded(op, "one", 2, link=["-s"] * (op == "renamed"))
        assert loaded("second", "two", 2) == 2  # adding to the namespace is fine
        assert torch.ops.counted.one() == 1
    """
    python(code, cwd=tmp_path)
    # The manifests now hold all that those verdicts need.
    warm = """
        import sys
        def watch(event, arguments):
            assert event not in ("os.fork", "os.posix_spawn") and (event != "import" or arguments[0] != "elftools")
        sys.addaudithook(watch)"""
    python(warm + code[: code.index("        claim =")] + WARM_LOADS, cwd=tmp_path)


@pytest.mark.slow
def test_a_kernel_that_contradicts_a_schema_of_this_process_raises_and_a_numbered_namespace_is_its_own(cache, tmp_path):
    (tmp_path / "k.cpp").write_text("""
        #include <torch/library.h>
        TORCH_LIBRARY(mine_2, library) {}
        TORCH_LIBRARY_IMPL(mine, CatchAll, library) { library.impl("half", [](double x) { return x / 2; }); }
    """)
    code = """
        import pytest, torch, opbuild
        from opbuild.cpp_extension import load
        (wrong := torch.library.Library("mine", "DEF")).define("half(int x) -> int")
        with pytest.raises(opbuild.OpBuildError, match="a kernel for mine::half.int x"):
            load("halving", "k.cpp", is_python_module=False)
        wrong._destroy()
        (right := torch.library.Library("mine", "DEF")).define("half(float x) -> float")
        load("halving", "k.cpp", is_python_module=False)
        assert torch.ops.mine.half(3) == 1.5
    """
    python(code, cwd=tmp_path)


def test_no_kernel_that_torch_has_accepted_is_taken_to_contradict_its_schema():
    kernels = [kernel for name in torch._C._dispatch_get_all_op_names() for kernel in registration.kernels_of(name)]
    assert len(kernels) > 2000
    assert list(filter(registration.contradicts_its_schema, kernels)) == []
    assert registration.contradicts_its_schema("aten::relu(int _0) -> Tensor _0")


@pytest.mark.slow
def test_an_op_may_link_to_one_that_is_open_but_not_repeat_its_operator(cache, tmp_path):
    (tmp_path / "k.cpp").write_text("""
        #include <torch/csrc/inductor/aoti_torch/c/shim.h>
        static int registered = [] {
          TorchLibraryHandle library;
          aoti_torch_library_init_fragment(SPACE, __FILE__, __LINE__, &library);
          return aoti_torch_library_def(library, SCHEMA);
        }();
    """)
    code = """
        import pytest, torch, opbuild
        from opbuild.cpp_extension import load
        def loaded(op, space, name, link=()):
            flags = [f"-DSPACE='\\"{space}\\"'", f"-DSCHEMA='\\"{name}() -> int\\"'"]
            return load(op, "k.cpp", flags, extra_ldflags=link, is_python_module=False)
        loaded("upper", "linked", "two", ["-Wl,--no-as-needed", loaded("lower", "linked", "one")])
        assert torch.ops.linked.one and torch.ops.linked.two
        with pytest.raises(opbuild.OpBuildError, match="the operator linked::two is registered already"):
            loaded("again", "linked", "two")
    """
    python(code, cwd=tmp_path)


@pytest.mark.slow
def test_pybind_ops_that_share_a_name_are_two_modules_unless_their_classes_clash(cache, tmp_path):
    (tmp_path / "k.cpp").write_text(
        "#include <pybind11/pybind11.h>\nextern int number;\nstruct Thing {};\n"
        "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {"
        'm.attr("n") = number; if (number > 2) pybind11::class_<Thing>(m, "T"); }'
    )

    def load(number):
        (tmp_path / f"n{number}.cpp").write_text(f"int number = {number};")
        return cpp_extension.load("twin", [tmp_path / "k.cpp", tmp_path / f"n{number}.cpp"]).n

    assert [load(number) for number in (1, 2, 3)] == [1, 2, 3]
    with pytest.raises(OpBuildError, match="restart Python, or rename"):
        load(4)


@pytest.mark.slow
def test_load_inline_binds_functions_and_torch_compile_works_beside_it(cache, tmp_path):
    code = """
        import pytest, torch
        from torch.utils.cpp_extension import load_inline
        source = 'at::Tensor twice(at::Tensor x) { TORCH_CHECK_INDEX(x.dim(), "none"); return x * 2; }'
        op = load_inline("doubling", source, functions={"twice": 'It "doubles".'})
        assert op.twice(torch.ones(2)).tolist() == [2, 2] and 'It "doubles".' in op.twice.__doc__
        with pytest.raises(IndexError):
            op.twice(torch.tensor(1))
        assert torch.compile(lambda x: x.abs() + 1)(-torch.ones(2)).tolist() == [2, 2]
    """
    command = ("run", "--cpp-extension", "--", sys.executable, "-c", f"if True:{code}")
    # Or inductor would first try each instruction set, and precompile a header that it uses once.
    quick = {"TORCHINDUCTOR_VEC_ISA_OK": 1, "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}
    support.cli(*command, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor", **quick)
    assert [library.stem for library in support.libraries(cache)] == ["doubling"]
