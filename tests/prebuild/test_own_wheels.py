"""Wheels and installs, each used from outside the checkout."""

import os
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests import support
from tests.support import BEST, STEP, run
from tests.wheels import OUTSIDE, PIP, auditwheel, prebuilt_in, requirements_of, wheel_of

slow = pytest.mark.slow


def environment_with(folder, *requirement):
    """A new environment that borrows this one's torch, but not its opbuild, and installs `requirement`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (next(folder.glob("lib/python*/site-packages")) / "zz-borrowed.pth").write_text(site.getsitepackages()[0])
    run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", "--ignore-installed", *requirement, **OUTSIDE)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = support.copy_of_project(tmp_path_factory.mktemp("wheel") / "source")
    return wheel_of(source, "--no-build-isolation", DS_BUILD_CPU_ADAM=1)


@slow
def test_the_wheel_is_small_manylinux_and_free_of_this_machines_paths(wheel):
    assert "-py3-none-manylinux_" in wheel.name
    assert f'"{wheel.stem.split("-")[-1]}"' in auditwheel("show", wheel).stdout
    assert wheel.stat().st_size < 2_000_000
    with zipfile.ZipFile(wheel) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert not any(str(path).encode() in contents for path in (wheel.parent.parent, sys.prefix, support.ROOT))


@slow
@support.on_x86
def test_one_wheel_steps_on_three_cpus_and_two_torches_with_no_tools_and_no_home(wheel, tmp_path):
    python = environment_with(tmp_path / "env", wheel)
    bare = {**OUTSIDE, "PATH": "", "HOME": "/proc/nowhere", "OPBUILD_CACHE_DIR": None}
    target, origin, bits = run(python, "-c", STEP, **bare).stdout.split()
    assert (target, origin) == (BEST, "wheel")
    for cpu, target in (("Haswell", "x86-64-v3"), ("Nehalem", "x86-64")):
        assert support.emulated(cpu, STEP, python, **bare).stdout.split() == [target, "wheel", bits]
    other = os.environ.get("OTHER_TORCH_PYTHON") or support.lacking(
        "OTHER_TORCH_PYTHON names no Python with another torch"
    )
    bare["PYTHONPATH"] = next(tmp_path.glob("env/lib/python*/site-packages"))
    code = f"{STEP}assert torch.__version__ != {str(torch.__version__)!r}"
    assert run(other, "-c", code, **bare).stdout.split() == [BEST, "wheel", bits]


@slow
@pytest.mark.long
def test_an_isolated_build_elsewhere_gives_the_same_libraries(wheel, tmp_path):
    support.need_module("build")
    source = support.copy_of_project(tmp_path / "another folder")
    (pin := tmp_path / "pin.txt").write_text(f"torch=={torch.__version__.partition('+')[0]}")
    run(sys.executable, "-m", "build", source, OPBUILD_PREBUILD="cpu_adam", PIP_CONSTRAINT=pin, **OUTSIDE)
    assert prebuilt_in(next(source.glob("dist/*.whl"))) == prebuilt_in(wheel) != {}


@slow
@pytest.mark.long
def test_a_requested_op_that_cannot_be_built_fails_the_build_and_a_plain_one_has_no_leftovers(tmp_path):
    source = support.copy_of_project(tmp_path / "source")
    failing = {"OPBUILD_PREBUILD": "cpu_adam,fused_adam", "CUDA_HOME": "/nowhere", "OPBUILD_CUDA_COMPILER": "nvcc"}
    assert "cannot build fused_adam" in wheel_of(source, "--no-build-isolation", ok=False, **failing)
    assert prebuilt_in(wheel_of(source, "--no-build-isolation", OPBUILD_PREBUILD=1, CUDA_HOME="/nowhere"))
    plain = wheel_of(source, CXX="false")  # isolated, so with no torch either
    assert plain.name.endswith("-py3-none-any.whl")
    assert not prebuilt_in(plain)


@slow
@pytest.mark.long
def test_deepspeeds_own_variable_puts_its_op_into_our_wheel(cache, tmp_path, unoptimised):
    support.need_module("deepspeed")
    source = support.copy_of_project(tmp_path / "source")
    wheel = wheel_of(source, "--no-build-isolation", DS_BUILD_PIN_MEMORY=1, DS_ACCELERATOR="cpu")
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements_of(wheel)
    python = environment_with(tmp_path / "env", wheel)
    code = "import opbuild.deepspeed, deepspeed.ops.op_builder as b; print(b.PinMemoryBuilder().load().__file__)"
    found = run(python, "-c", code, DS_ACCELERATOR="cpu", OPBUILD_NO_COMPILE=1, **OUTSIDE).stdout
    assert "/opbuild/prebuilt/" in found


@slow
@pytest.mark.parametrize("form", ["sdist", "editable", "prebuilt editable", "git"])
@pytest.mark.long
def test_each_kind_of_install_runs_the_main_job(cache, tmp_path, monkeypatch, form):
    source = support.copy_of_project(tmp_path / "source")
    requirement = ["-e", source]
    if form == "sdist":
        support.need_module("build")
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", source, **OUTSIDE)
        requirement = list(source.glob("dist/*.tar.gz"))
    elif form == "git":
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
            run(support.need("git"), *words.split(), cwd=source)
        requirement = [f"git+file://{source}"]
    elif form == "prebuilt editable":
        monkeypatch.setenv("OPBUILD_PREBUILD", "cpu_adam")
        requirement.insert(0, "--no-build-isolation")
    python = environment_with(tmp_path / "env", *requirement)
    code = f"{STEP}assert opbuild.__file__.startswith({str(tmp_path)!r})"
    assert run(python, "-c", code, **OUTSIDE).stdout.split()[:2] == [BEST, "wheel" if "prebuilt" in form else "built"]
    assert (
        "opbuild 0."
        in run(python.with_name("opbuild"), "run", "--", python, "-m", "opbuild", "--version", **OUTSIDE).stdout
    )


@slow
@pytest.mark.long
def test_the_plain_wheel_fine_tunes_distilgpt2_and_a_second_run_compiles_nothing(cache, tmp_path):
    support.need_module("transformers")
    python = environment_with(tmp_path / "env", wheel_of(support.copy_of_project(tmp_path / "source")))
    example = Path(shutil.copy(support.ROOT / "examples/finetune.py", tmp_path))
    assert f"target {BEST}, origin built" in run(python, example, "--steps", 3, **OUTSIDE).stdout
    assert f"target {BEST}, origin cache" in run(python, example, "--steps", 1, CXX="false", **OUTSIDE).stdout
