"""Record a job, prebuild from the recording, and run the job where nothing can be built."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from tests import cuda, support

BUILDER = """
import opbuild
class Builder(opbuild.OpBuilder):
    NAME = "by_builder"
    def sources(self): return ["by_builder.cpp"]
    def cxx_args(self): return [self.cpu_arch(), self.simd_width(), "-DV=3" if "v3" in self.cpu_arch() else "-DV=4"]
"""
JOB = f"""
import builder, os
from opbuild.cpp_extension import load, load_inline
print(
    load("loaded", ["src/loaded.cpp"], ["-I" + os.path.abspath("include"), "-march=native"]).number,
    load_inline("inlined", {support.c_module("inlined", 2)!r}, no_implicit_headers=True).number,
    builder.Builder().load().number,
)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def without_tools(store, tmp_path):
    empty = tmp_path / "empty cache"
    return {"OPBUILD_PATH": store, "OPBUILD_CACHE_DIR": empty, "OPBUILD_NO_COMPILE": 1, "CXX": "/nowhere/c++"}


@pytest.fixture(scope="module")
def recorded(shared):
    def record(folder):
        files = {
            "src/loaded.cpp": f"#include <v.h>\n{support.c_module('loaded', 'V')}",
            "include/v.h": "#define V 1",
            "by_builder.cpp": support.c_module("by_builder", "V"),
            "builder.py": BUILDER,
        }
        support.python(JOB, cwd=write(folder, files), OPBUILD_RECORD="ops.json", OPBUILD_CACHE_DIR=f"{folder}-cache")

    return support.made_once(shared / "recorded", record)


@pytest.fixture
def checkout(recorded, tmp_path, cache):
    """Another copy of the project, with its recording."""
    return Path(shutil.copytree(recorded, tmp_path / "another checkout"))


@pytest.mark.slow
@support.on_x86
def test_a_job_runs_with_no_compiler_on_any_cpu_from_a_store_that_its_recording_filled(recorded, checkout, tmp_path):
    text, store = (checkout / "ops.json").read_text(), tmp_path / "store"
    assert [op["kind"] for op in json.loads(text)["ops"]] == ["builder", "load_inline", "load"]
    assert str(recorded.parent) not in text
    report = support.cli_json("prebuild", "--from", checkout / "ops.json", "--portable", "--output", store, cwd="/")
    assert [job["op"] for job in report["ops"]] == [*["by_builder"] * 3, "inlined", *["loaded"] * 3]
    for target, number in (("x86-64", "4"), *([("x86-64-v3", "3")] if "x86-64-v3" in support.RUNNABLE else [])):
        variables = {"OPBUILD_CPU_TARGET": target, "OPBUILD_RECORD": "ops.json", **without_tools(store, tmp_path)}
        assert support.python(JOB, cwd=checkout, **variables).stdout.split() == ["1", "2", number]
    assert (checkout / "ops.json").read_text() == text


def test_one_op_that_fails_or_has_gone_does_not_stop_the_others(checkout, cache):
    (checkout / "by_builder.cpp").unlink()
    (checkout / "include/v.h").write_text("#error on purpose")
    done = support.cli("prebuild", "--from", "ops.json", cwd=checkout, ok=False)
    assert "by_builder.cpp has gone" in done.stdout
    assert "loaded: FAILED" in done.stdout
    assert "on purpose" in done.stdout
    assert "Traceback" not in done.stderr
    assert [library.stem for library in support.libraries(cache)] == ["inlined"]


@pytest.mark.slow
def test_the_doctor_opens_each_recorded_op(checkout):
    (checkout / "by_builder.cpp").unlink()
    report = support.cli_json("doctor", "--from", checkout / "ops.json", ok=False)
    assert {name: bool(op["path"]) for name, op in report["ops"].items()} == {
        "by_builder": False,
        "inlined": True,
        "loaded": True,
    }


def test_a_recording_that_cannot_be_written_or_read_is_one_error(tmp_path):
    missing = tmp_path / "no folder/ops.json"
    assert "cannot note cpu_adam" in support.python(support.LOAD_ADAM, OPBUILD_RECORD=missing, ok=False).stderr
    assert support.cli("prebuild", "--from", missing, ok=False).stderr.startswith("opbuild: cannot read the recording")


@pytest.mark.slow
@pytest.mark.long
def test_a_two_rank_deepspeed_job_is_recorded_replayed_and_run_with_no_compiler(tmp_path):
    support.need_module("deepspeed")
    files = {"native.cpp": support.c_module("native", 1), "inline.txt": support.c_module("inline_op", 2)}
    first = write(tmp_path / "first", files | {"job.py": Path(__file__).with_name("job.py").read_text()})

    def run_job(folder, **variables):
        launcher = (sys.executable, "-m", "opbuild", "run", "--")
        done = support.torchrun("job.py", before=launcher, cwd=folder, DS_ACCELERATOR="cpu", **variables)
        assert done.stdout.count("finished") == 2

    run_job(first, OPBUILD_RECORD="ops.json")
    second, store = first.rename(tmp_path / "second"), tmp_path / "store"
    report = support.cli_json("prebuild", "--from", second / "ops.json", "--output", store, cwd="/")
    assert {job["op"] for job in report["ops"]} >= {"cpu_adam", "native", "inline_op"}
    run_job(second, **without_tools(store, tmp_path))
    assert not support.libraries(tmp_path / "empty cache")


@pytest.mark.nvcc
def test_a_cuda_op_is_replayed_for_a_gpu_that_this_machine_lacks(cache, tmp_path, driver):
    cuda.major()
    write(tmp_path, {"k.cu": f"__global__ void kernel() {{}}\n{support.c_module('k', 5)}"})
    job = "from opbuild.cpp_extension import load; print(load('k', ['k.cu']).number)"
    support.python(job, cwd=tmp_path, OPBUILD_RECORD="ops.json", TORCH_CUDA_ARCH_LIST="8.0")
    support.cli("prebuild", "--from", "ops.json", "--cuda-arch", "9.0", "--output", "store", cwd=tmp_path)
    assert [cuda.images(library) for library in support.libraries(tmp_path / "store")] == [["sm_90"]]
    bare = without_tools(tmp_path / "store", tmp_path)
    assert support.python(job, cwd=tmp_path, **driver("90"), **bare).stdout.split() == ["5"]
    assert "sm_90" in support.python(job, cwd=tmp_path, ok=False, **driver("80"), **bare).stderr


@pytest.mark.slow
def test_prebuild_deepspeed_plans_every_op_that_it_can_and_says_what_the_rest_lack(cache):
    support.need_module("deepspeed")
    report = support.cli_json("prebuild", "--deepspeed", "--dry-run", DS_ACCELERATOR="cpu")
    assert {"cpu_adam", "async_io"} <= {job["op"] for job in report["ops"]}
    assert report["left_out"]["fused_adam"]["found"]
    assert not report["failed"]


WANDERING_JOB = """
import os, sys
import opbuild
from opbuild.cpp_extension import load
root = {spell}(os.path.dirname(os.path.abspath(__file__)))
first = load("first", [root + "/csrc/ops.cpp"], ["-DNAME=first", "-DROOT=" + root + {rest!r}], is_python_module=False)
os.chdir({elsewhere!r})
second = load("second", [os.environ["SECOND"] + "/csrc/ops.cpp"], ["-DNAME=second"], is_python_module=False)
import ctypes
print(ctypes.CDLL(first).first(), ctypes.CDLL(second).second())
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_if_prebuild_and_the_doctor_succeed_the_job_runs_with_no_compiler(tmp_path, cache, seed):
    chance = random.Random(seed)
    real = Path(os.path.realpath(tmp_path))
    for number, name in enumerate(("project", "one", "two")):
        write(real / name, {"csrc/ops.cpp": f'extern "C" int NAME() {{ return {number}; }}'})
        (real / f"{name}-link").symlink_to(name)
    job = WANDERING_JOB.format(
        spell=chance.choice(["str", "os.path.realpath"]), rest=chance.choice(["", "/../x"]), elsewhere=str(real / "one")
    )
    write(real / "project", {"job.py": job, "conf/.keep": ""})

    def spelt(name):
        return real / f"{name}{chance.choice(['', '-link'])}"

    path = [str(support.ROOT), *(str(spelt(name)) for name in chance.sample(["one", "two"], 2))]
    common, root = {"PYTHONPATH": ":".join(path), "SECOND": spelt("two")}, spelt("project")
    recording = chance.choice(["ops.json", "conf/ops.json"])
    support.run(sys.executable, root / "job.py", cwd=root, OPBUILD_RECORD=recording, **common)

    place, is_moved = "project", seed % 2
    if is_moved:
        shutil.copytree(real / "project", real / "moved")
        write(real / "moved", {"csrc/ops.cpp": 'extern "C" int NAME() { return 7; }'})
        (real / "moved-link").symlink_to(place := "moved")
        root = real / "moved" if root.name == "project" else real / "moved-link"
    words, options = ("--from", spelt(place) / recording), {"cwd": chance.choice([root, "/"]), "ok": None, **common}
    prebuilt = support.cli("prebuild", *words, "--output", real / "store", **options)
    if prebuilt.returncode:  # only where a flag holds the old link's very text
        assert (is_moved, "holds a path through a link" in prebuilt.stdout) == (True, True), prebuilt.stdout
        return
    bare = without_tools(real / "store", tmp_path)
    if seed == 1:
        assert not support.cli("doctor", *words, **options | bare).returncode
    assert support.run(sys.executable, root / "job.py", **common, **bare).stdout.split() == [str(7 * is_moved), "2"]


@pytest.mark.slow
def test_under_run_torchs_load_is_recorded_or_refused(tmp_path, cache):
    (tmp_path / "m.cpp").write_text(support.c_module("m", 1))
    job = ("run", "--", sys.executable, "-c")
    start = "from torch.utils.cpp_extension import load; "
    support.cli(*job, f"{start}load('m', ['m.cpp'])", cwd=tmp_path, OPBUILD_RECORD="ops.json")
    assert [op["name"] for op in json.loads((tmp_path / "ops.json").read_text())["ops"]] == ["m"]
    handed_over = f"{start}load('m', ['m.cpp'], is_python_module=False, is_standalone=True)"
    assert (
        "cannot be recorded" in support.cli(*job, handed_over, cwd=tmp_path, OPBUILD_RECORD="ops.json", ok=False).stderr
    )


def test_a_source_in_a_closed_folder_gives_one_message_and_the_other_ops_go_on(checkout, cache):
    (checkout / "src").chmod(0)
    done = support.without_roots_powers(sys.executable, "-m", "opbuild", "prebuild", "--from", "ops.json", cwd=checkout)
    (checkout / "src").chmod(0o755)
    assert ("loaded: FAILED" in done.stdout, "Permission denied" in done.stdout, done.returncode) == (True, True, 1)
    assert "Traceback" not in done.stderr
    assert {library.stem for library in support.libraries(cache)} == {"by_builder", "inlined"}
