"""torch's BuildExtension, taken over."""

import random
import shutil
import sys
import sysconfig

import pytest

from tests import projects, support
from tests.projects import module, project

SETUP = (sys.executable, "setup.py", "build_ext", "--inplace")


def build(folder, **options):
    return support.cli("run", "--", *SETUP, cwd=folder, **options)


def numbers(folder, *names):
    code = f"import torch, {', '.join(names)}; print({', '.join(f'{name}.number' for name in names)})"
    return list(map(int, support.python(code, cwd=folder).stdout.split()))


def random_extensions(seed):
    """Code for extensions that share sources, with flags as packages write them. Also returns those sources."""
    choose = random.Random(seed)
    flags = [
        "-O1",
        "-std=c++20",
        '-DTEXT="a b"',
        "-DMARK='c'",
        "-Iinc",
        "-I./inc/../inc",
        "-fvisibility=default",
        "-g0",
    ]
    files, extensions = {"inc/n.h": "#define N M", "plain.c": "int plain(void) { return 1; }"}, []
    files["sub dir/shared.cc"] = '#include "n.h"\nint shared() { return N; }'
    for number in range(1, 4):
        files[f"m{number}.cpp"] = module(f"m{number}", "shared()", "int shared();")
        own = choose.sample(flags, 3)
        options = {
            "sources": [f"{choose.choice(['', './'])}m{number}.cpp", "sub dir/shared.cc", *["plain.c"] * (number == 2)],
            "extra_compile_args": choose.choice([own, {"cxx": own}]),
            "define_macros": [("M", str(number))],
            "py_limited_api": number == 3,
        }
        extensions.append(f"CppExtension('m{number}', include_dirs=[os.path.abspath('inc')], **{options})")
    return f"[{', '.join(extensions)}]", files


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.parametrize("use_ninja", [True, False])
def test_each_command_is_torchs_own_and_each_extension_gets_its_own_object(tmp_path, cache, use_ninja):
    extensions, files = random_extensions(seed=int(use_ninja))
    command = f"BuildExtension.with_options(use_ninja={use_ninja})"
    folder = project(tmp_path / "a", extensions=extensions, files=files, command=command)
    variables, log = projects.logging_tools(tmp_path / "tools")
    support.run(*SETUP, cwd=folder, **variables)
    torchs = projects.compiles_in(log)
    assert "0 of 7 objects came from the cache" in build(folder, **variables).stderr
    assert projects.comparable(projects.compiles_in(log)) == projects.comparable(torchs)
    assert numbers(folder, "m1", "m2", "m3") == [1, 2, 3]

    (folder / "inc/n.h").write_text("#define N (M + 10)")  # which torch misses without ninja
    assert "4 of 7 objects came from the cache" in build(folder, **variables).stderr
    assert numbers(folder, "m1", "m2", "m3") == [11, 12, 13]


@pytest.mark.slow
@pytest.mark.parametrize("use_ninja", [True, False])
def test_the_sources_of_two_extensions_are_compiled_at_the_same_time(tmp_path, cache, use_ninja):
    meet = f"touch {tmp_path}/$$.here; n=0; while [ $(ls {tmp_path}/*.here | wc -l) -lt 2 ]; do"
    meet += " sleep 0.1; n=$((n + 1)); [ $n -lt 300 ] || exit 1; done"
    compiler = support.wrapper(tmp_path, first=f'case "$*" in *"cpp -o "*.o) {meet};; esac')
    extensions = "[CppExtension(name, [name + '.cpp']) for name in ('demo', 'other')]"
    command = f"BuildExtension.with_options(use_ninja={use_ninja})"
    files = {"other.cpp": module("other")}
    folder = project(tmp_path / "a", extensions=extensions, files=files, command=command)
    build(folder, CXX=compiler, CC=compiler)
    assert len(list(tmp_path.glob("*.here"))) == 2


SUBCLASS = """
class Generating(BuildExtension):
    def build_extension(self, extension):
        open("made.h", "w").write(f"#define N {len(extension.name)}")
        super().build_extension(extension)
        open("after", "a").write(str(os.path.exists(self.get_ext_fullpath(extension.name))))
"""


@pytest.mark.slow
def test_an_authors_subclass_runs_once_for_each_extension_and_an_optional_one_may_fail(tmp_path, cache):
    files = {"demo.cpp": module("op", "N", '#include "made.h"'), "bad.cpp": "oops", "a/x": "", "bb/x": ""}
    sources = {"a.op": "demo.cpp", "bad": "bad.cpp", "bb.op": "demo.cpp"}  # two with the very same command
    extensions = f"[CppExtension(name, [source], optional=name == 'bad') for name, source in {sources}.items()]"
    command = "Generating.with_options(use_ninja=False, no_python_abi_suffix=True)"
    options = {"before": SUBCLASS, "command": command, "origin": "opbuild.cpp_extension"}
    folder = project(tmp_path / "a", files=files, extensions=extensions, **options)
    said = support.run(*SETUP, cwd=folder).stderr
    assert "bad.cpp:1:1: error" in said.split("\nopbuild: ")[-1]
    assert numbers(folder, "a.op", "bb.op") == [4, 5]
    assert ((folder / "after").read_text(), (folder / "a/op.so").exists()) == ("TrueTrue", True)


@pytest.mark.slow
def test_a_checkout_that_is_built_in_place_gets_its_own_paths(tmp_path, cache):
    build(first := project(tmp_path / "first"), CPPFLAGS="-g")
    second = shutil.copytree(first, tmp_path / "second", ignore=shutil.ignore_patterns("build", "*.so"))
    build(second, CPPFLAGS="-g")
    library = (second / f"demo{sysconfig.get_config_var('EXT_SUFFIX')}").read_bytes()
    assert (bytes(second) in library, bytes(first) in library) == (True, False)


@pytest.mark.slow
@pytest.mark.every_torch
def test_a_standard_is_raised_only_if_torchs_headers_refuse_it(tmp_path, cache):
    import torch.utils.cpp_extension as torchs

    headers = [f"-I{folder}" for folder in torchs.include_paths()]
    preprocess = ("g++", "-std=c++17", "-E", "-o", "/dev/null", *headers, f"{torchs.include_paths()[0]}/ATen/ATen.h")
    expected = 2020 if support.run(*preprocess, ok=None).returncode else 2017
    files = {"demo.cpp": module("demo", "__cplusplus / 100"), "old.cpp": module("old", "__cplusplus / 100")}
    flags = {"demo": ["-std=c++17"], "old": ["--std=gnu++1y"]}
    extensions = f"[CppExtension(n, [n + '.cpp'], extra_compile_args=f) for n, f in {flags}.items()]"
    said = build(folder := project(tmp_path / "a", files=files, extensions=extensions)).stderr
    assert (numbers(folder, "demo"), "-std=gnu++1y is raised" in said) == ([expected], True)
    assert said.count("-std=c++17 is raised") == (expected == 2020)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "before", "line"),
    [(["--no-cpp-extension"], "", ""), ([], "torch.version.hip = '6.4'", "left to torch's own builder: this torch is")],
)
def test_torch_builds_by_itself_on_rocm_or_when_asked(tmp_path, cache, words, before, line):
    folder = project(tmp_path / "a", before=before)
    said = support.cli("run", *words, "--", *SETUP, cwd=folder).stderr
    assert (line in said, said.count("opbuild: ")) == (True, bool(line))
    assert (numbers(folder, "demo"), cache.exists()) == ([1], False)


@pytest.mark.slow
def test_a_class_that_another_library_has_wrapped_is_still_taken_over(tmp_path, cache):
    before = """
        import functools, opbuild.cpp_extension
        theirs = BuildExtension.build_extensions
        BuildExtension.build_extensions = functools.wraps(theirs)(lambda self: theirs(self))
        opbuild.cpp_extension.install()
    """
    assert (
        "0 of 1 objects came from the cache" in support.run(*SETUP, cwd=project(tmp_path / "a", before=before)).stderr
    )


@pytest.mark.slow
def test_a_relative_torch_extensions_dir_means_the_same_folder_to_each_build(env, tmp_path):
    env.install(project(tmp_path / "a"), cwd=tmp_path, TORCH_EXTENSIONS_DIR="here", OPBUILD_CACHE_DIR=None)
    assert list(tmp_path.glob("here/opbuild/*/objects/demo"))


@pytest.mark.slow
def test_a_macro_that_quotes_the_checkouts_path_gets_each_checkouts_own(tmp_path, cache):
    files = {"demo.cpp": module("demo", opening="const char* data = DATA;")}
    extensions = """[CppExtension("demo", ["demo.cpp"], define_macros=[("DATA", f'"{os.getcwd()}/data"')])]"""
    options = {"files": files, "extensions": extensions, "command": "BuildExtension.with_options(use_ninja=False)"}
    for name in ("first", "second"):
        support.cli("run", "--", sys.executable, "setup.py", "bdist_wheel", cwd=project(tmp_path / name, **options))
        [library] = (tmp_path / name).glob("build/lib*/*.so")
        assert bytes(tmp_path / name / "data") in library.read_bytes()


WITH_A_RESPONSE_FILE = """
class Generating(BuildExtension):
    def build_extension(self, extension):
        open("flags", "w").write(f"-DN={len(extension.name)}")
        super().build_extension(extension)
"""
WITH_A_COMMAND_BEFORE_EACH_COMPILE = """
class Generating(BuildExtension):
    def build_extension(self, extension):
        open("flags", "w").write("-include made.h")
        compile_one, spawn = self.compiler._compile, getattr(self.compiler, "call", self.compiler.spawn).__name__
        def generate_and_compile(*arguments):
            getattr(self.compiler, spawn)(["sh", "-c", f"echo '#define N {len(extension.name)}' >made.h"])
            compile_one(*arguments)
        self.compiler._compile = generate_and_compile
        super().build_extension(extension)
        self.compiler._compile = compile_one
"""


@pytest.mark.slow
@pytest.mark.parametrize("before", [WITH_A_RESPONSE_FILE, WITH_A_COMMAND_BEFORE_EACH_COMPILE], ids=["flags", "header"])
def test_each_compile_reads_what_the_script_has_just_generated(tmp_path, cache, before):
    files = {"demo.cpp": module("op", "N"), "made.h": "#define N 0", "a/x": "", "bb/x": ""}
    extensions = "[CppExtension(name, ['demo.cpp'], extra_compile_args=['@flags']) for name in ('a.op', 'bb.op')]"
    command = "Generating.with_options(use_ninja=False)"
    build(folder := project(tmp_path / "a", files=files, extensions=extensions, before=before, command=command))
    assert numbers(folder, "a.op", "bb.op") == [4, 5]
