"""Which variant a process gets, from real stores and real compilers."""

import os

import pytest

from tests import support
from tests.support import BEST, LOAD, LOAD_ADAM, TINY, load, need, on_x86, python, wrapper

pytestmark = [on_x86, pytest.mark.skipif(BEST == "x86-64", reason="needs a CPU with a choice of targets")]
SECOND = support.RUNNABLE[min(1, len(support.RUNNABLE) - 1)]
REGISTERS = {"x86-64-v4": "zmm", "x86-64-v3": "ymm", "x86-64": "xmm"}
ONLY_READS = """
import sys
def watch(event, arguments):
    writes = event == "open" and arguments[2] & 3
    acts = event in ("subprocess.Popen", "os.posix_spawn", "os.fork", "os.mkdir", "os.rename", "fcntl.flock")
    assert not (writes or acts), (event, arguments)
sys.dont_write_bytecode = True
sys.addaudithook(watch)
{}
assert not {{"torch", "ninja", "filelock", "elftools", "psutil", "opbuild.cache.objects"}} & set(sys.modules)
"""
WARM = ONLY_READS.format(LOAD)
# Also prints any difference of a step's bits from those worked out in Python. Importing torch is slow under qemu.
KNOWN_BITS = f"""{LOAD_ADAM}
from opbuild.optim.kernels import loading, verification
print(verification.check(loading.loaded("cpu_adam").handle, (), (0, 0)))
"""


def test_a_cold_load_builds_with_no_venv_on_path_and_a_warm_one_only_reads(cache, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("g++", "as", "ld"):  # no ninja, no nvcc
        (tools / name).symlink_to(need(name))
    cold = python(LOAD_ADAM, PATH=tools, CUDA_HOME="/nowhere", TORCH_CUDA_ARCH_LIST="nonsense")
    assert cold.stdout.split() == [BEST, "built"]
    assert len([line for line in cold.stderr.splitlines() if "files compiled" not in line]) == 1
    before = support.tree(cache)
    warm = python(ONLY_READS.format(LOAD_ADAM), PATH="")
    assert (warm.stdout.split(), warm.stderr, support.tree(cache)) == ([BEST, "cache"], "", before)


def test_libraries_need_only_libc_and_hold_their_own_target(portable):
    for library in support.libraries(portable("cpu_adam"), "cpu_adam"):
        dynamic = support.run(need("readelf"), "-d", library).stdout
        assert [line.split()[-1] for line in dynamic.splitlines() if "NEEDED" in line or "PATH" in line] == [
            "[libc.so.6]"
        ]
        assert support.registers(library) == REGISTERS.get(library.parts[-4], "xmm")


@pytest.mark.slow
def test_nodes_that_share_a_cache_each_build_and_run_their_own_best(fill):
    fill(BEST, op="cpu_adam")
    assert support.emulated("Nehalem", LOAD_ADAM).stdout.split() == ["x86-64", "built"]
    assert support.emulated("Haswell", LOAD_ADAM).stdout.split()[0] == "x86-64-v3"
    assert support.emulated("Haswell,-fma", LOAD_ADAM).stdout.split() == ["x86-64", "cache"]
    assert python(KNOWN_BITS).stdout.split() == [BEST, "cache", "None"]
    assert support.emulated("Haswell", KNOWN_BITS).stdout.split() == ["x86-64-v3", "cache", "None"]
    assert support.emulated("Nehalem", KNOWN_BITS).stdout.split() == ["x86-64", "cache", "None"]


@pytest.mark.slow
def test_a_target_that_the_cpu_lacks_is_refused():
    assert "lacks avx512bw" in support.emulated("Haswell", LOAD, ok=False, OPBUILD_CPU_TARGET="avx512").stderr


def test_a_lesser_variant_serves_only_when_no_better_can_be_built(fill, tmp_path):
    fill("x86-64")
    assert load(PATH="") == load(OPBUILD_NO_COMPILE=1) == ("x86-64", "cache")
    broken = python(LOAD, CXX=wrapper(tmp_path, first=support.when_compiling("exit 1")))
    assert broken.stdout.split() == ["x86-64", "cache"]
    assert "using the stored x86-64 instead" in broken.stderr
    assert load() == (BEST, "built")


def test_a_limited_compiler_is_asked_once_and_again_when_it_changes(cache, tmp_path):
    compiler = wrapper(tmp_path, after=f"-march={SECOND}")
    first = python(LOAD, CXX=compiler)
    assert first.stdout.split() == [SECOND, "built"]
    assert f"not {BEST}: site-c++" in first.stderr
    assert support.registers(*support.libraries(cache)) == REGISTERS[SECOND]
    assert python(WARM, CXX=compiler).stdout.split() == [SECOND, "cache"]
    assert load(CXX=wrapper(tmp_path, before=f"-march={SECOND}")) == (BEST, "built")
    assert {support.registers(path) for path in support.libraries(cache)} == {REGISTERS[BEST], REGISTERS[SECOND]}


def test_a_miss_without_compiling_lists_each_variants_reason(fill, cache):
    fill(BEST, "x86-64")[0].write_bytes(b"short")
    (cache / "opbuild-v9").mkdir()
    variables = {"OPBUILD_CPU_TARGET": "x86-64", "OPBUILD_PATH": "/nowhere"}
    for how in ({"OPBUILD_NO_COMPILE": "true"}, {"PATH": ""}):
        message = python(LOAD, ok=False, **variables, **how).stderr
        for reason in ("wrong size", "x86-64 is asked for", "opbuild-v9: a format", "/nowhere, which is not a store"):
            assert reason in message


def test_a_portable_store_can_be_added_to_moved_and_read_in_place(cache, tmp_path):
    for target in ("x86-64", BEST):
        support.cli("prebuild", TINY, "--cpu-target", target, "--output", tmp_path / "made")
    moved = (tmp_path / "made").rename(tmp_path / "moved here")
    assert os.listdir(moved / "opbuild-v1") == ["ops"]
    assert python(WARM, OPBUILD_PATH=f"{moved}:").stdout.split() == [BEST, "prebuilt"]
    assert not support.libraries(cache)


def test_a_copy_of_the_sources_hits_and_an_edited_header_misses(fill, tmp_path):
    fill(BEST, op="cpu_adam")
    there = {"cwd": support.copy_of_project(tmp_path / "copy"), "PYTHONPATH": None, "OPBUILD_NO_COMPILE": 1}
    assert load(LOAD_ADAM, **there) == (BEST, "cache")
    with (tmp_path / "copy/csrc/simd/operators.h").open("a") as header:
        header.write("\n")
    assert "built from other sources" in python(LOAD_ADAM, ok=False, **there).stderr


@pytest.mark.parametrize("failure", ["kill -9 $$", "echo 'cc1plus: error: Input/output error'; exit 1", "exit 1"])
def test_a_compiler_that_failed_once_in_no_known_lasting_way_is_asked_again(fill, tmp_path, failure):
    fill(SECOND)
    compiler = wrapper(tmp_path, first=f'case "$STARVED $*" in yes*-march=$TOP*|yes*-mavx2*) {failure};; esac')
    assert load(CXX=compiler, STARVED="yes", TOP=BEST) == (SECOND, "cache")
    assert load(CXX=compiler) == (BEST, "built")


def test_an_old_assembler_is_a_limit_until_it_is_replaced(fill, tmp_path):
    fill("x86-64")
    path = f"{tmp_path}:{os.environ['PATH']}"
    support.script(tmp_path / "as", f'exec {need("as")} -march=corei7 "$@"')
    assert "is limited to x86-64:" in python(LOAD, PATH=path).stderr
    assert python(WARM, PATH=path).stdout.split() == ["x86-64", "cache"]
    support.script(tmp_path / "as", f'exec {need("as")} "$@"')
    assert load(PATH=path) == (BEST, "built")


def test_loads_take_what_prebuild_was_last_asked_for(cache):
    first, second, third = (support.cli_json("prebuild", TINY, CXX=f"g++ -D{x}")["ops"][0] for x in "ABA")
    assert (third["status"], third["path"]) == ("already built", first["path"])
    assert (
        python("from tests import tiny; print(tiny.load().info.path)").stdout.strip() == first["path"] != second["path"]
    )
