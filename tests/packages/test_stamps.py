"""The stamp in a wheel that we build, and when pip's cached wheel may stand for a build."""

import json
import sys
import zipfile

import pytest

from opbuild.packages.check.stamp import Stamp
from opbuild.toolchain import torch_build
from tests import projects, support
from tests.projects import package_wheel, project, source_of

FORMAT_1 = """{"format": 1, "torch": "2.13.0+cu130", "torch_commit": "abc", "torch_headers": "0123", "cuda": "13.0",
"architectures": ["9.0a"], "wanted_architectures": ["9.0a"], "cpu_features": ["sse2"], "cuda_left_out": false,
"failed_in_part": false, "checkout": "", "libraries_in_place": {}, "a later field": 1}"""


def test_a_stamp_of_format_1_opens_whatever_else_it_holds():
    assert str(Stamp.parse(FORMAT_1)) == "torch 2.13.0+cu130 and GPUs 9.0a"
    assert [Stamp.parse(text) for text in (FORMAT_1.replace('"format": 1', '"format": 2'), FORMAT_1[:-9], "[]")] == [
        None
    ] * 3


def restamp(wheel, changes):
    """Change fields of the wheel's stamp, or with None take the stamp out."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    stamp = json.loads(files.pop(name := "demo-1.dist-info/opbuild.json"))
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in (files | ({} if changes is None else {name: json.dumps(stamp | changes)})).items():
            archive.writestr(member, data)


CHANGES = {
    "": {},
    "does not say which torch": None,
    "was built for torch 2.0.0": {"torch": "2.0.0"},
    "was built on other headers": {"torch_headers": "patched"},
    "was built for GPUs 9.0": {"architectures": ["9.0"], "wanted_architectures": ["9.0"]},
    "was built for a CPU with a-later-feature": {"cpu_features": ["a-later-feature"]},
    "left out some ops": {"cuda_left_out": True},
}


@pytest.mark.slow
def test_a_cached_wheel_is_taken_only_if_its_stamp_fits(each_env, tmp_path, index, sound):
    count = f"open({str(tmp_path / 'builds')!r}, 'a').write('.')"
    projects.sdist(source_of(package_wheel(tmp_path, {"op.so": sound}), tmp_path / "source", during=count), index)
    assert "built 1 library" in each_env.install("-f", index, "demo")
    [cached] = each_env.variables["PIP_CACHE_DIR"].rglob("*.whl")
    for builds, (reason, changes) in enumerate(CHANGES.items(), 1):
        restamp(cached, changes)
        said = each_env.install("-f", index, "--force-reinstall", "demo")
        assert (f"pip's cached wheel of demo {reason}" if reason else "used a prebuilt wheel") in said
        assert (tmp_path / "builds").read_text() == "." * builds


@pytest.mark.slow
def test_a_stamped_wheel_is_whole_and_the_doctor_says_what_it_was_built_for(env, tmp_path):
    flags = "extra_compile_args=['-march=native']"
    folder = project(tmp_path / "a", extensions=f"[CppExtension('demo', ['demo.cpp'], {flags})]")
    env.opbuild("pip", "wheel", "--no-index", "-w", tmp_path / "out", folder)
    [wheel] = (tmp_path / "out").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        stamp, names = Stamp.parse(archive.read("demo-1.dist-info/opbuild.json")), archive.namelist()
    assert (stamp.is_for_this_torch, len(names), names[-1]) == (True, len(set(names)), "demo-1.dist-info/RECORD")
    assert ("avx2" in stamp.cpu_features) == ("avx2" in support.cpu_probe.probe().features)
    support.need_module("uv")  # which is strict about a wheel's form
    support.run(sys.executable, "-m", "uv", "pip", "install", "--no-index", "--no-cache", "--python", env.python, wheel)
    assert f"built   for torch {torch_build.probe().version}\n" in env.opbuild("doctor", "--installed").stdout

    restamp(wheel, {"torch": "2.0.0"})
    assert env.install("--force-reinstall", wheel).endswith("it was built for torch 2.0.0\n")
    said = env.opbuild("doctor", "--installed").stdout
    assert "demo 1: unsure\n  built   for torch 2.0.0\n" in said
