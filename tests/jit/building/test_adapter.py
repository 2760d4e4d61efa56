"""What adapts to cpp_extension: the commands that really run, and a torch that is not as expected."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests import support
from tests.support import BEST, LOAD_ADAM, load, python

BUILDER = """
import opbuild
class Builder(opbuild.OpBuilder):
    NAME = "own"
    def sources(self): return {sources}
    def include_paths(self): return ["it's $here"]
    def cxx_args(self): return ['-DTEXT="a  $b"', self.cpu_arch()]
"""
LOAD_OWN = "import mine; print(mine.Builder().load().number)"


def write_op(folder, *more_sources):
    (folder / "it's $here").mkdir()
    (folder / "it's $here/n.h").write_text("#define N 4")
    (folder / "k.cpp").write_text('#include "n.h"' + support.c_module("own", "N"))
    (folder / "mine.py").write_text(BUILDER.format(sources=["k.cpp", *more_sources]))


def recorder(path, program):
    """A wrapper that writes down each of its command lines, exactly, in a file of its own."""
    return support.script(path, f'printf "%s\\0" "$0" "$@" >{path.parent}/ran-$$\nexec {program} "$@"')


def really_run(folder):
    lines = [path.read_text().split("\0")[:-1] for path in folder.rglob("ran-*")]
    return sorted(words for words in lines if re.fullmatch(r"unit\d\.o|\w+\.so", words[-1]))


def logged(cache, folder):
    [log] = cache.glob("*/logs/*")
    return sorted(shlex.split(line) for line in log.read_text().splitlines() if line.startswith(f"{folder}/"))


@pytest.mark.parametrize("op", ["mine:Builder", support.TINY])
def test_the_log_the_dry_run_and_clangd_show_the_commands_that_really_ran(cache, tmp_path, op):
    write_op(tmp_path)
    options = {"cwd": tmp_path, "CXX": recorder(tmp_path / "c++", support.need("g++"))}
    [planned] = support.cli_json("prebuild", op, "--dry-run", "--compile-commands", "db.json", **options)["ops"]
    printed = re.findall(r"(?m)^  (?:run| {3}) {5}(/.*)", support.cli("prebuild", op, "--dry-run", **options).stdout)
    assert not really_run(tmp_path)
    support.cli("prebuild", op, **options)
    compiled, linked = ran = really_run(tmp_path)
    assert ran == logged(cache, tmp_path) == planned["commands"] == list(map(shlex.split, printed))
    assert ("-DTORCH_EXTENSION_NAME=own" in compiled) == ("-lc10" in linked) == (op != support.TINY)
    [for_clangd] = json.loads((tmp_path / "db.json").read_text())
    unknown_to_clang = ("-fno-gnu-unique", "-fno-canonical-system-headers")
    assert for_clangd["arguments"] == [word for word in compiled if word not in unknown_to_clang]


@pytest.mark.nvcc
def test_the_log_shows_nvccs_commands_even_with_paths_that_its_own_shell_would_spoil(cache, tmp_path):
    from tests import cuda

    write_op(tmp_path, "it's $here/a,$(b).cu")
    (tmp_path / "it's $here/a,$(b).cu").write_text("#include <n.h>\n__global__ void k(int* x) { *x = N; }")
    recorder(tmp_path / "cuda/bin/nvcc", cuda.find_toolkit("pip").nvcc)
    compiler = f"{recorder(tmp_path / 'c++', support.need('g++'))} -DTWO_WORDS"
    options = {"cwd": tmp_path, "CXX": compiler, "CUDA_HOME": tmp_path / "cuda", "TORCH_CUDA_ARCH_LIST": "8.0"}
    dry_run = ("prebuild", "mine:Builder", "--dry-run", "--compile-commands", "db.json")
    [planned] = support.cli_json(*dry_run, **options)["ops"]
    assert python(LOAD_OWN, **options).stdout == "4\n"
    ran = [words for words in really_run(tmp_path) if not any("tmpxft" in word for word in words)]  # nvcc's own calls
    # The pipe that lends cores to ptxas is gone after the build, so the log leaves it out, and its commands still run.
    ran = [[word for word in words if not re.fullmatch(r"-Xptxas=--options-file=.*/ptxas-.*", word)] for words in ran]
    assert ran == logged(cache, tmp_path) == sorted(planned["commands"])
    assert f"-I{tmp_path}/it's $here" in json.loads((tmp_path / "db.json").read_text())[1]["arguments"]
    (tmp_path / "it's $here/n.h").write_text("#define N 5")
    assert python(LOAD_OWN, **options).stdout == "5\n"
    assert not any("reused" in log.read_text() for log in cache.glob("*/logs/*"))


@pytest.mark.slow
def test_the_flags_are_those_of_torchs_own_build(cache, tmp_path):
    write_op(tmp_path)
    commands = []
    for package in ("torch.utils", "opbuild"):
        compiler = recorder(tmp_path / package / "g++", support.need("g++"))
        code = f"""
            import os, ninja
            from {package}.cpp_extension import load
            os.environ["PATH"] += ":" + ninja.BIN_DIR
            load("own", ["k.cpp"], ["-DN=4", "-I", os.getcwd()], build_directory="{package}")
        """
        (tmp_path / "n.h").touch()
        python(code, cwd=tmp_path, CXX=compiler, TORCH_NO_COMPILER_WRAPPER=1)
        lines = [path.read_text().split("\0")[1:-1] for path in compiler.parent.glob("ran-*")]
        words = {word for line in lines if line and line[-1].endswith((".o", ".so")) for word in line}
        commands.append({word for word in words if not word.endswith((".o", ".d"))})
    theirs, ours = commands
    assert theirs - ours == {"-MMD"}
    added = {"-MD", "-Wl,--trace,--trace", "-fno-gnu-unique", "-fno-canonical-system-headers"}
    added |= {"-Wl,--push-state,--as-needed", "-Wl,--pop-state"}
    assert {word for word in ours - theirs if not word.startswith("-march=")} == added


def torch_with_edited_cpp_extension(folder, edit):
    """The variables for a torch that is the real one in every other file."""
    real = Path(torch.__file__).parent
    for part in (Path(), Path("utils")):
        (folder / "torch" / part).mkdir()
        for child in (real / part).iterdir():
            if child.name not in ("utils", "cpp_extension.py", "__pycache__"):
                (folder / "torch" / part / child.name).symlink_to(child)
    (folder / "torch/utils/cpp_extension.py").write_text(edit((real / "utils/cpp_extension.py").read_text()))
    return {"PYTHONPATH": f"{folder}:{support.ROOT}"}


@pytest.mark.parametrize(
    "name", ["CUDA_HOME", "CUDNN_HOME", "_get_cuda_arch_flags", "_write_ninja_file", "_run_ninja_build", "_maybe_write"]
)
def test_a_name_that_torch_has_changed_fails_loudly(cache, tmp_path, name):
    write_op(tmp_path)
    variables = torch_with_edited_cpp_extension(tmp_path, lambda text: re.sub(rf"\b{name}\b", f"{name}_2", text))
    message = python(LOAD_OWN, ok=False, cwd=tmp_path, **variables).stderr
    assert f"needed  a cpp_extension that has {name}\n" in message


def test_our_kernels_build_without_importing_the_rest_of_torch(cache, tmp_path):
    variables = torch_with_edited_cpp_extension(tmp_path, lambda text: text)
    for path in (tmp_path / "torch/__init__.py", *tmp_path.glob("torch/_C.*.so")):
        path.unlink()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('all of torch was imported')")
    assert load(LOAD_ADAM, **variables) == (BEST, "built")


@pytest.mark.parametrize(
    "addition",
    [
        "import torch._C; torch.nn.Module",
        "real = _run_ninja_build\n_run_ninja_build = lambda *a: __import__('torch._C').nn and real(*a)",
    ],
    ids=["at its import", "in a build"],
)
@pytest.mark.slow
def test_a_cpp_extension_that_needs_the_rest_of_torch_gets_it(cache, tmp_path, addition):
    assert load(**torch_with_edited_cpp_extension(tmp_path, lambda text: f"{text}\n{addition}")) == (BEST, "built")


def test_a_torch_that_cannot_be_imported_is_named(cache, tmp_path):
    variables = torch_with_edited_cpp_extension(tmp_path, lambda text: "raise ValueError('half installed')")
    (tmp_path / "torch/__init__.py").unlink()
    (tmp_path / "torch/__init__.py").write_text("raise ValueError('half installed')")
    message = python(support.LOAD, ok=False, **variables).stderr
    assert re.search("needed  a torch whose cpp_extension can be imported\n.*half installed", message)


def test_ninja_gets_the_real_sources_and_flags(cache, tmp_path):
    write_op(tmp_path)
    compiler = support.wrapper(tmp_path, first=support.when_compiling(f"cp build.ninja {tmp_path}"))
    assert python(LOAD_OWN, cwd=tmp_path, CXX=compiler).stdout == "4\n"
    written = (tmp_path / "build.ninja").read_text()
    assert f"build unit0.o: compile {tmp_path}/k.cpp\n" in written
    assert """'-DTEXT="a  $$b"'""" in written
