"""Record a job, prebuild from the recording, and run the job where nothing can be built."""

import json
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
def test_a_two_rank_deepspeed_job_is_recorded_replayed_and_run_with_no_compiler(tmp_path, unoptimised):
    support.need_module("deepspeed")
    files = {"native.cpp": support.c_module("native", 1), "inline.txt": support.c_module("inline_op", 2)}
    first = write(tmp_path / "first", files | {"job.py": Path(__file__).with_name("job.py").read_text()})

    def run_job(folder, **variables):
        launcher = (sys.executable, "-m", "opbuild", "run", "--cpp-extension", "--")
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
