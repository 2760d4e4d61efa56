import json
import re
import sys

import pytest

import opbuild
from opbuild import OpBuildError
from opbuild.jit.building import planning
from opbuild.jit.loading import requirements
from opbuild.toolchain.flags import resolving
from tests import support
from tests.support import BEST, on_x86, python


def builder(folder, cxx=lambda self: [], source="", **members):
    (folder / "k.cpp").write_text(source)
    members = {"NAME": "own", "sources": lambda self: [str(folder / "k.cpp")], "cxx_args": cxx, **members}
    return type("Builder", (opbuild.OpBuilder,), members)()


def plan(own):
    request = own._request()
    return planning.make(request, requirements.targets_for(request.spec)[0])


@on_x86
def test_march_and_macro_follow_the_compiler_together(tmp_path, monkeypatch):
    own = builder(tmp_path, lambda self: ["-O3", self.cpu_arch(), self.simd_width(), f"-DSAW={self.simd_width()[4:]}"])
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, after="-march=x86-64")))
    assert plan(own).cxx_flags == ("-O3", "-DSAW=SCALAR__", "-march=x86-64", "-D__SCALAR__")


@on_x86
def test_the_ops_own_flags_are_passed_on_as_they_are(tmp_path):
    resolved = plan(builder(tmp_path, lambda self: ["-march=native", "-march=znver1", "-D__NEON__", ""]))
    assert (resolved.cxx_flags, resolved.inputs.notes) == (("-march=native", "-march=znver1", "-D__NEON__"), ())
    assert plan(builder(tmp_path, lambda self: [self.cpu_arch(), "-mno-avx"])).target.name == "x86-64"
    assert {"avx512bf16", "avx512f"} <= plan(builder(tmp_path, lambda self: ["-mavx512bf16"])).trial.features


def test_an_op_that_says_nothing_of_the_cpu_gets_one_variant_for_all(tmp_path):
    assert not plan(builder(tmp_path)).target.features


def test_flags_keep_their_text_and_lose_only_what_the_plan_owns():
    cxx = resolving.resolve_cxx("op", ["-O3 -g", "-I /a b", '-DX="a -b $c"', "-std=c++17", "-isystem/s"])
    assert cxx.flags == ("-O3", "-g", "-I", "/a b", '-DX="a -b $c"', "-std=c++17", "-isystem", "/s")
    given = ["-gencode", "arch=compute_70,code=sm_70", "--threads=8", "-lineinfo", "-Xcompiler", "-march=native,-fPIC"]
    assert resolving.resolve_nvcc("op", given).flags == ("-lineinfo", "-Xcompiler=-fPIC")
    for bad in ("-O3", ["-DX=a\nb"], ["-DX=$(id)"]):
        with pytest.raises(OpBuildError):
            resolving.resolve_nvcc("op", bad)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"NAME": "../x"}, "valid name"),
        ({"sources": lambda self: ["/no/such.cpp"]}, "/no/such.cpp: No such file"),
        ({"sources": lambda self: "k.cpp"}, "a list"),
        ({"is_compatible": lambda self, verbose: self.has_function("f", ["none"], verbose=True)}, "cannot find -lnone"),
    ],
)
def test_a_faulty_builder_gets_a_clear_error(tmp_path, members, message):
    with pytest.raises(OpBuildError, match=message):
        builder(tmp_path, **members).load()


def test_a_library_that_cannot_be_opened_is_not_published(cache, tmp_path):
    with pytest.raises(OpBuildError, match="(?s)cannot be loaded.*a definition of missing"):
        builder(tmp_path, source='extern "C" int missing(); int x = missing();').load()
    assert not support.libraries(cache)


@pytest.mark.slow
def test_an_op_whose_load_first_opens_another_library_can_be_prebuilt_and_examined(cache, tmp_path):
    (tmp_path / "lender.cpp").write_text('extern "C" int lent() { return 5; }')
    support.run(support.need("g++"), "-shared", "-fPIC", "lender.cpp", "-o", "lender.so", cwd=tmp_path)
    (tmp_path / "k.cpp").write_text('extern "C" int lent();' + support.c_module("own", "lent()"))
    (tmp_path / "mine.py").write_text(
        "import ctypes, opbuild\nclass B(opbuild.OpBuilder):\n NAME = 'own'; sources = lambda _: ['k.cpp']\n"
        " def load(self): ctypes.CDLL('./lender.so', ctypes.RTLD_GLOBAL); return super().load()"
    )
    support.cli("prebuild", "mine:B", cwd=tmp_path)
    report = support.cli_json("doctor", "mine:B", cwd=tmp_path, OPBUILD_NO_COMPILE=1)
    assert report["ops"]["mine:B"]["status"] == "opened, not run"


@pytest.mark.slow
def test_prebuild_refuses_an_op_with_an_undefined_symbol(cache, tmp_path):
    (tmp_path / "k.cpp").write_text('extern "C" int missing(); int call() { return missing(); }')
    (tmp_path / "mine.py").write_text(
        "import opbuild\nclass B(opbuild.OpBuilder): NAME = 'own'; sources = lambda _: ['k.cpp']"
    )
    assert "a definition of missing" in support.cli("prebuild", "mine:B", ok=False, cwd=tmp_path).stderr
    assert not support.libraries(cache)


@pytest.mark.slow
def test_sources_that_change_during_every_build_are_not_published(cache, tmp_path, monkeypatch):
    edit = support.when_compiling(f"echo >> {tmp_path}/k.cpp")
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=edit)))
    with pytest.raises(OpBuildError, match="changed while it was built"):
        builder(tmp_path).load()
    assert not support.libraries(cache)


MODULE = """
from opbuild import OpBuilder
class Builder(OpBuilder):
    BUILD_VAR, NAME = "DS_BUILD_OWN", "own"
    def __init__(self): super().__init__(name=self.NAME)
    def sources(self): return ["a/k.cpp", "b/k.cpp"]
    def include_paths(self): return ["it's $here"]
    def cxx_args(self): return ['-DTEXT="a  $(touch hit) `b` $x"', self.cpu_arch(), self.simd_width()]
"""


@pytest.fixture
def project(tmp_path):
    files = {
        "mine.py": MODULE,
        "a/k.cpp": "#include <pybind11/pybind11.h>\nint number();\n"
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("number", number); m.attr("text") = TEXT; }',
        "b/k.cpp": '#include "n.h"\nint number() { return N; }',
        "it's $here/n.h": "#define N 1",
    }
    for name, text in files.items():
        (tmp_path / "my op" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my op" / name).write_text(text)
    return tmp_path / "my op"


@pytest.mark.slow
@pytest.mark.long
def test_a_pybind_op_is_keyed_on_its_headers_and_on_torch_but_not_on_its_place(cache, project):
    def load(folder, before="", **options):
        code = f"{before}\nimport json, mine; op = mine.Builder().load(); print(json.dumps([op.number(), op.text]))"
        return python(code, cwd=folder, **options)

    support.cli("prebuild", "mine:Builder", cwd=project)
    moved = project.rename(project.with_name("moved"))
    assert json.loads(load(moved, PATH="").stdout) == [1, "a  $(touch hit) `b` $x"]
    upgraded = "from opbuild.toolchain import torch_build as t\n"
    upgraded += "new = t.probe()._replace(version='2.99.0'); t.probe = lambda: new"
    assert "and this is torch 2.99.0" in load(moved, upgraded, ok=False, OPBUILD_NO_COMPILE=1).stderr
    (moved / "it's $here/n.h").write_text("#define N 2")
    assert json.loads(load(moved).stdout)[0] == 2


@pytest.mark.slow
def test_builder_gives_setuptools_an_extension_that_builds(project):
    (project / "it's $here").rename(project / "include")
    (project / "mine.py").write_text(MODULE.replace("it's $here", "include").replace("a  $(touch hit) `b` $x", "t"))
    code = """
        import mine, setuptools, torch.utils.cpp_extension as e
        setuptools.setup(name="own", py_modules=[], ext_modules=[mine.Builder().builder()],
                         cmdclass={"build_ext": e.BuildExtension.with_options(use_ninja=False)})
        import own; assert own.number() == 1
    """
    python(code, "build_ext", "--inplace", cwd=project)


@pytest.mark.slow
@support.on_x86
def test_an_extension_from_builder_raises_on_an_older_cpu_before_its_initialisers_run(tmp_path, cache):
    if "x86-64-v3" not in support.RUNNABLE:
        support.lacking("this CPU has no AVX2")
    initialiser = 'static int early = [] { __asm__("vpermd %ymm0, %ymm0, %ymm0"); return 5; }();'
    (tmp_path / "wide.cpp").write_text(f"{initialiser}\n{support.c_module('wide', 'early')}")
    code = """
        import opbuild, setuptools, torch.utils.cpp_extension as torchs
        class Builder(opbuild.OpBuilder):
            def sources(self): return ["wide.cpp"]
            def cxx_args(self): return [self.cpu_arch()]
        extension = Builder("wide").builder()
        extension.libraries = []  # torch takes minutes under qemu
        setuptools.setup(py_modules=[], ext_modules=[extension], cmdclass={"build_ext": torchs.BuildExtension})
        import wide; assert wide.number == 5
    """
    python(code, "build_ext", "--inplace", cwd=tmp_path)
    said = support.emulated("Nehalem", "import wide", cwd=tmp_path, ok=False).stderr
    assert re.search(r"ImportError: opbuild: this extension needs avx\w*, which this CPU", said)


@pytest.mark.slow
@pytest.mark.every_torch
def test_the_example_registers_a_torch_library_op():
    output = support.run(sys.executable, support.ROOT / "examples/own_op/softsign.py").stdout
    assert output == "tensor([-0.7500,  0.0000,  0.5000])\n"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("-DA -DB", ("-DA", "-DB")),
        ("--param x=5", ("--param", "x=5")),
        ("-O3  --param x=5 -DT=unsigned int", ("-O3", "--param", "x=5", "-DT=unsigned int")),
        (r"-DX=\"a\"", ('-DX="a"',)),
    ],
)
def test_several_flags_in_one_string_are_split(given, words):
    assert resolving.resolve_cxx("op", [given]).flags == words


@on_x86
def test_a_feature_for_nvccs_host_compiler_selects_a_target(tmp_path):
    (tmp_path / "k.cu").touch()
    members = {"sources": lambda self: [tmp_path / "k.cu"], "nvcc_args": lambda self: ["-Xcompiler=-mf16c"]}
    spec = builder(tmp_path, **members)._spec()
    assert (spec.tuned, spec.asked_target.name) == (True, "x86-64+f16c")


def test_a_library_that_defines_nothing_says_so(cache, tmp_path):
    with pytest.raises(OpBuildError, match="defines no Python module and registers no operator"):
        builder(tmp_path, source="int x;").load()
    assert not support.libraries(cache)


WRITTEN_FOR_DEEPSPEED = """
from opbuild import TorchCPUOpBuilder, installed_cuda_version
class Builder(TorchCPUOpBuilder):
    NAME = "own"
    def sources(self): return ["csrc/k.cpp"]
"""


@pytest.mark.slow
def test_a_builder_written_for_deepspeed_works_from_its_package_and_in_every_command(cache, tmp_path):
    for name in ("op_builder", "csrc"):
        (tmp_path / "pkg" / name).mkdir(parents=True)
    (tmp_path / "pkg/op_builder/mine.py").write_text(WRITTEN_FOR_DEEPSPEED)
    (tmp_path / "pkg/csrc/k.cpp").write_text("#include <omp.h>" + support.c_module("own", "omp_get_max_threads() > 0"))
    # As the installed script runs it: with the working directory not on sys.path.
    script = support.script(tmp_path / "bin/installed", "").with_suffix(".py")
    script.write_text("import sys; from opbuild.cli.main import main; sys.exit(main())")
    name = "pkg.op_builder.mine:Builder"

    def command(*arguments):
        return support.run(sys.executable, script, *arguments, cwd=tmp_path, OPBUILD_PATH=tmp_path / "store").stdout

    command("prebuild", name, "--dry-run", "--compile-commands", "commands.json")
    assert f"-march={BEST}" in json.loads((tmp_path / "commands.json").read_text())[0]["arguments"]
    assert f"{name}: opened, not run ({BEST}, built)" in command("doctor", name)
    command("prebuild", name, "--output", "store")
    assert re.search("(?s)own .* prebuilt +yes.*own .* cache +yes", command("cache", "list"))
    command("prebuild", support.TINY)
    command("cache", "clear", name)
    assert [library.stem for library in support.libraries(cache)] == ["tiny"]
    assert "the cache holds tiny" in support.cli("cache", "clear", "no.such:Builder", ok=False).stderr
