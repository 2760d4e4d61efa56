"""An op's own flags for the CPU are requirements: it is built as asked, and opened only where it can run."""

import json
import os
import re

import pytest

from opbuild.base.targets import features, macros
from opbuild.toolchain import cpu as cpu_probe
from tests import support
from tests.support import need, on_x86, python

BUILDER = """
import opbuild
from opbuild.jit.spec import LoadResult
class Builder(opbuild.OpBuilder):
    NAME = "asked"
    def sources(self): return ["asked.cpp"]
    def cxx_args(self): return {flags!r}
    def _spec(self):  # without torch, which takes many seconds under qemu
        return super()._spec()._replace(uses_torch=False, result=LoadResult.LIBRARY)
"""
HAS_AES = """
#include <immintrin.h>
extern "C" int aes(int x) {
#ifdef __AES__
  return _mm_cvtsi128_si32(_mm_aesimc_si128(_mm_set1_epi32(x))) == x;
#else
  return 0;
#endif
}
"""
LOAD = "import mine; print(mine.Builder().load().aes(0))"


def write_op(folder, *flags, source=HAS_AES):
    (folder / "mine.py").write_text(BUILDER.format(flags=list(flags)))
    (folder / "asked.cpp").write_text(source)


def macros_of(compiler, *flags):
    return macros.parse(support.run(need(compiler), *flags, "-dM", "-E", "-xc++", os.devnull).stdout)


def recorded_features(cache):
    [library] = support.libraries(cache)
    return set(json.loads(library.with_name("manifest.json").read_text())["cpu_features"])


@on_x86
@pytest.mark.parametrize("flag", ["-march=native", "-maes"])
def test_what_the_flags_turn_on_is_built_and_recorded(cache, tmp_path, flag):
    write_op(tmp_path, flag)
    assert python(LOAD, cwd=tmp_path).stdout == "1\n"
    assert recorded_features(cache) == macros.features_of(macros_of("g++", flag))
    warm = python(LOAD, cwd=tmp_path, PATH="")
    assert (warm.stdout, warm.stderr) == ("1\n", "")


@on_x86
@pytest.mark.slow
def test_an_older_cpu_never_opens_such_a_library_and_takes_a_portable_level_in_place_of_native(cache, tmp_path):
    def on_nehalem(**options):
        return support.emulated("Nehalem", LOAD, cwd=tmp_path, **options)

    write_op(tmp_path, "-maes")
    python(LOAD, cwd=tmp_path)
    assert "this CPU or its OS lacks aes" in on_nehalem(ok=False, OPBUILD_NO_COMPILE=1).stderr
    assert re.search("(?s)lacks aes.*in cxx_args.. and nvcc_args", on_nehalem(ok=False).stderr)
    write_op(tmp_path, "-march=native")
    python(LOAD, cwd=tmp_path)
    assert "this CPU or its OS lacks" in on_nehalem(ok=False, OPBUILD_NO_COMPILE=1).stderr
    support.cli("prebuild", "mine:Builder", "--portable", cwd=tmp_path)
    assert on_nehalem(OPBUILD_NO_COMPILE=1).stdout == "0\n"
    assert python(LOAD, cwd=tmp_path, OPBUILD_NO_COMPILE=1).stdout == "1\n"


@pytest.mark.slow
@on_x86
def test_a_portable_level_serves_native_only_where_nothing_may_be_compiled(cache, tmp_path):
    write_op(tmp_path, "-march=native")
    built = support.cli("prebuild", "mine:Builder", "--portable", cwd=tmp_path).stderr
    assert "-march=native gives way to the portable level x86-64-v3" in built
    assert python(LOAD, cwd=tmp_path, OPBUILD_NO_COMPILE=1).stdout == "0\n"
    assert python(LOAD, cwd=tmp_path).stdout == "1\n"


@on_x86
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_probe_and_the_compiler_agree_on_this_cpu(compiler):
    defined = macros_of(compiler, "-march=native")
    offered = support.run(need("g++"), "-Q", "--help=target").stdout
    known_to_it = {name for name in features.OF_X86 if re.search(rf"-m{re.escape(name)}\s", offered)}
    if compiler == "g++":
        assert macros.features_of(defined) == cpu_probe.probe().features & known_to_it
    assert macros.features_of(defined) <= cpu_probe.probe().features


@on_x86
def test_each_feature_that_gcc_knows_is_seen_in_its_macros():
    offered = support.run(need("g++"), "-Q", "--help=target").stdout
    known_to_it = [name for name in sorted(features.OF_X86) if re.search(rf"-m{re.escape(name)}\s", offered)]
    assert len(known_to_it) > 60
    assert [name for name in known_to_it if name not in macros.features_of(macros_of("g++", f"-m{name}"))] == []


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("model", ["Nehalem", "Westmere", "Haswell", "EPYC", "max"])
def test_the_probe_and_gcc_agree_on_an_emulated_cpu(model):
    code = "from opbuild.toolchain import cpu; print(*cpu.probe().features)"
    probed = set(support.emulated(model, code).stdout.split())
    # gcc's driver asks the CPU, and passes on a flag for each feature.
    asking = (need("qemu-x86_64"), "-cpu", model, need("g++"), "-###", "-march=native", "-E", "-xc", os.devnull)
    passed_on = set(re.findall(r"-m([\w.-]+)", support.run(*asking).stderr))
    assert probed == passed_on & features.OF_X86


@pytest.mark.slow
def test_an_arm_extension_is_built_and_recorded(cache, tmp_path):
    source = "#include <arm_neon.h>\nint32x4_t dot(int32x4_t s, int8x16_t a) { return vdotq_s32(s, a, a); }"
    write_op(tmp_path, "-march=armv8.2-a+dotprod", source=source)
    on_arm = "import os, sys, types; real = os.uname; os.uname = lambda: os.uname_result((*real()[:4], 'aarch64'))"
    code = f"{on_arm}; from opbuild.cli.main import main; sys.exit(main(['prebuild', 'mine:Builder']))"
    python(code, cwd=tmp_path, CXX=need("aarch64-linux-gnu-g++"))
    assert {"dotprod", "lse"} <= recorded_features(cache)
    assert "sdot" in support.run("aarch64-linux-gnu-objdump", "-d", *support.libraries(cache)).stdout
