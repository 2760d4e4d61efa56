"""`opbuild doctor --installed`, on real libraries."""

import json
import os
import re
import shlex
import sys
import zipfile

import pytest

from opbuild.base.targets import cpu
from opbuild.packages.check import machine_code
from opbuild.toolchain import cpu as cpu_probe
from tests import cuda, projects, support
from tests.projects import FROM_ANOTHER_TORCH, module, project

OLD_STRINGS = """
#define _GLIBCXX_USE_CXX11_ABI 0
#include <string>
namespace c10 { void SetUsageMessage(const std::string&); }
void use() { c10::SetUsageMessage("x"); }
"""
WIDE = "typedef float Wide __attribute__((vector_size(64)));\nvoid add(Wide* a, Wide* b) { *a += *b; }\n"


def unpack(wheel, site):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)


def report_on(site, python=sys.executable, **variables):
    done = support.run(
        python,
        "-m",
        "opbuild",
        "doctor",
        "--installed",
        "--json",
        PYTHONPATH=f"{support.ROOT}:{site}",
        ok=None,
        **variables,
    )
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"]) == any(each["status"] == "BROKEN" for each in report["packages"])
    return report | {"packages": {each["name"]: each for each in report["packages"]}}


def needing(folder, library, version=""):
    """Flags that link to a library which is then gone, or which lacks this version of its symbols."""
    folder.mkdir()
    (folder / "versions").write_text(f"{version} {{ global: *; }};")
    flags = (f"-Wl,-soname,{library},--version-script=versions", "-o", "stub.so")
    (folder / "stub.c").write_text("int stub(void) { return 1; }")
    support.run("gcc", "-shared", "-fPIC", "stub.c", *flags, cwd=folder)
    return [folder / "stub.so"]


@pytest.mark.slow
def test_each_broken_package_gets_its_cause_and_what_passes_does_import(tmp_path):
    stub = f'{projects.USES_TORCH}extern "C" int stub();\nint use() {{ return stub(); }}'
    cases = {
        "sound": (projects.USES_TORCH, [], None),
        "stale": (FROM_ANOTHER_TORCH, [], "another torch"),
        "strings": (OLD_STRINGS, [], "another C++ ABI"),
        "newer": (stub, needing(tmp_path / "a", "libstdc++.so.6", "GLIBCXX_3.4.99"), "a newer libstdc++"),
        "lonely": (stub, needing(tmp_path / "b", "libgone.so.1"), "not here"),
        "crashing": (f"{projects.USES_TORCH}int early = (__builtin_abort(), 1);", [], "does not open"),
    }
    for name, (opening, flags, _) in cases.items():
        unpack(
            projects.native_wheel(tmp_path / "index", module(name, 1, opening), *flags, name=name), tmp_path / "site"
        )
    files = {"noisy/__init__.py": f"open({str(tmp_path / 'imported')!r}, 'w')", "noisy/cut.abi3.so": b"\x7fELF"}
    unpack(projects.wheel(tmp_path / "index", "noisy", "1", files, requires=["torch"]), tmp_path / "site")

    report = report_on(tmp_path / "site")
    found = report["packages"]
    for name, (_, _, cause) in cases.items():
        assert (found[name]["cause"] or "").endswith(cause or ""), found[name]
        assert found[name]["status"] == ("BROKEN" if cause else "loads")
    assert {name for name, each in found.items() if each["status"] == "BROKEN"} == {*cases, "noisy"} - {"sound"}
    assert found["stale"]["fix"] == "opbuild pip install --force-reinstall --no-deps stale==1"
    assert not (tmp_path / "imported").exists()
    support.python("import torch, sound", cwd=tmp_path / "site")
    page = (support.ROOT / "docs/reference.md").read_text()
    for row, keys in (("doctor --installed", report), (r"doctor --installed.packages\[\]", found["sound"])):
        assert set(re.findall(r"`(\w+)`", re.search(rf"(?m)^\| `{row}` \|(.*)", page)[1])) == set(keys)


@pytest.mark.slow
@pytest.mark.long
def test_the_fix_for_an_editable_package_can_be_followed(tmp_path, cache):
    env, folder = projects.Environment(tmp_path / "env"), project(tmp_path / "a b")
    env.install("-e", folder)
    [library] = folder.glob("demo*.so")
    library.write_bytes(projects.library(tmp_path / "old", module("demo", 1, FROM_ANOTHER_TORCH)))
    said = env.opbuild("doctor", "--installed", ok=False).stdout
    assert "demo 1: BROKEN: it was built for another torch" in said
    env.opbuild(*shlex.split(re.search(r"fix +opbuild (.*)", said)[1]), PIP_NO_INDEX=1)
    assert env.number() == 1


@pytest.mark.nvcc
def test_a_library_that_one_real_torch_has_built_is_broken_under_another_in_both_directions(tmp_path):
    others = os.environ.get("OTHER_PYTHONS") or support.lacking("OTHER_PYTHONS names no Pythons with other torches")
    pythons = {"newest": sys.executable, "oldest": others.split(os.pathsep)[-1]}
    (tmp_path / "log.cpp").write_text("#include <c10/util/Logging.h>\nvoid f() { LOG(INFO) << 1; }")
    for name, python in pythons.items():
        torch = support.run(
            python, "-c", "from opbuild.toolchain.torch_build import *; print(probe().folder)"
        ).stdout.strip()
        flags = ("-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", "-lc10")
        support.run("g++", "log.cpp", *flags, "-o", "log.so", cwd=tmp_path)
        files = {f"{name}/log.so": (tmp_path / "log.so").read_bytes()}
        unpack(projects.wheel(tmp_path / "index", name, "1", files), tmp_path / "site")
    for name, python in pythons.items():
        found = report_on(tmp_path / "site", python)["packages"]
        causes = {each: found[each]["cause"] for each in pythons}
        assert causes == dict.fromkeys(pythons, "was built for another torch") | {name: None}


@pytest.mark.nvcc
def test_another_major_version_of_cuda_and_another_gpu_are_named(tmp_path, driver):
    nvcc, site = cuda.find_toolkit("pip").nvcc, tmp_path / "site"
    stub = f'{projects.USES_TORCH}extern "C" int stub();\nint use() {{ return stub(); }}'
    unpack(projects.native_wheel(tmp_path / "i", stub, *needing(tmp_path / "a", "libcudart.so.10"), name="old"), site)
    (tmp_path / "k.cu").write_text(projects.KERNEL)
    support.run(nvcc, "-c", "-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80", "k.cu", cwd=tmp_path)
    runtime = cuda.in_site_packages("nvidia/*/lib/libcudart.so.*", "CUDA's runtime")
    unpack(projects.native_wheel(tmp_path / "i", projects.USES_TORCH, tmp_path / "k.o", runtime, name="ampere"), site)
    found = report_on(site, **driver("90"))["packages"]
    assert found["old"]["cause"] == "was built for another major version of CUDA"
    assert found["ampere"]["evidence"] == ["its GPU code: sm_80 does not run on sm_90"]
    assert "no GPU is visible" in report_on(site, **driver(""))["not_seen"][-1]


@support.on_x86
@pytest.mark.parametrize(
    ("flags", "asks", "level", "lacked"),
    [
        (["-mavx512f"], "", "x86-64-v3", "avx512f"),
        (["-mavx512f"], 'int ask() { return __builtin_cpu_supports("avx512f"); }', "x86-64-v3", ""),
        (["-mavx2"], "", "x86-64-v3", ""),
        (["-mavx"], "", "x86-64", "avx"),
        ([], "", "x86-64", ""),
    ],
)
def test_vector_instructions_count_against_a_cpu_unless_the_library_asks_what_it_has(
    tmp_path, flags, asks, level, lacked
):
    (tmp_path / "k.cpp").write_text(WIDE + asks)
    support.run("g++", "-O2", "-shared", "-fPIC", "-s", *flags, "k.cpp", "-o", "k.so", cwd=tmp_path)
    older = cpu_probe.probe()._replace(features=cpu.parse(level, "x86_64", "the test").features)
    assert machine_code.why_cpu_cannot_run(older, tmp_path / "k.so").rpartition(" ")[2] == lacked


@support.on_x86
def test_a_loop_for_avx512_counts_against_an_avx2_cpu_though_it_moves_no_wide_vector(tmp_path):
    (tmp_path / "k.cpp").write_text("void scale(long* a, long b) { for (int i = 0; i < 64; ++i) a[i] *= b; }")
    support.run("g++", "-O3", "-shared", "-fPIC", "-march=skylake-avx512", "k.cpp", "-o", "k.so", cwd=tmp_path)
    older = cpu_probe.probe()._replace(features=cpu.parse("x86-64-v3", "x86_64", "the test").features)
    assert machine_code.why_cpu_cannot_run(older, tmp_path / "k.so").endswith("this CPU lacks avx512f")
