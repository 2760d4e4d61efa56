"""Users' ops in their own wheels."""

import os
import random
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from opbuild.base.system import elf
from opbuild.prebuild import wheel_tags
from tests import cuda, projects, support, wheels
from tests.support import BEST, run

ANSWER = 'extern "C" int answer() { return 42; }'
USE_EXAMPLE = """
import torch
from opbuild.jit.loading import loader
from shipped_op.ops import cube
assert cube(torch.arange(40.0))[-1] == 39**3
[op] = (op for versions in loader._versions.values() for op in versions.values())
print(op.info.target, op.info.origin)
"""
CHECK_EXAMPLE = """
import torch
from shipped_op.ops import cube
x = torch.linspace(-2, 2, 35).view(5, 7).t().requires_grad_()
assert set(torch.library.opcheck(cube.default, (x,)).values()) == {"SUCCESS"}
torch.compile(lambda x: cube(x).sum(), fullgraph=True, backend="aot_eager")(x).backward()
torch.testing.assert_close(x.grad, 3 * x * x)
"""


def wheel_of(source):
    return wheels.wheel_of(source, "--no-build-isolation", PYTHONPATH=support.ROOT)


def installed(wheel, folder, python=sys.executable):
    """The variables for using the wheel with no tool. That Python's pip judges its tags."""
    run(*wheels.PIP, "--python", python, "install", "--no-deps", "--target", folder, wheel)
    return {"PYTHONPATH": f"{support.ROOT}:{folder}", "PATH": "", "OPBUILD_NO_COMPILE": 1, "cwd": "/"}


def package(folder, shipped, files):
    setup = f"""
        from setuptools import setup
        from opbuild.build_backend import shipping
        data = {{"mine": ["*.c*", "*.so"]}}
        setup(name="mine", version="1", packages=["mine"], package_data=data, **shipping({shipped!r}))
    """
    (folder / "mine").mkdir(parents=True)
    for name, text in {"setup.py": setup, **files}.items():
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@pytest.mark.parametrize(
    ("machine", "versions", "tag"),
    [
        ("x86_64", {"libc.so.6": ["GLIBC_2.2.5"]}, "manylinux_2_5_x86_64"),
        ("x86_64", {"libc.so.6": ["GLIBC_2.14"], "libtorch_cpu.so": []}, "manylinux_2_17_x86_64"),
        ("aarch64", {"libc.so.6": ["GLIBC_2.34"]}, "manylinux_2_34_aarch64"),
        ("x86_64", {"libc.so.6": ["GLIBC_2.14"], "libstdc++.so.6": ["GLIBCXX_3.4.29"]}, "manylinux_2_34_x86_64"),
        ("x86_64", {"libgomp.so.1": []}, "linux_x86_64"),
        ("x86_64", {"libc.musl-x86_64.so.1": []}, "linux_x86_64"),
    ],
)
def test_the_platform_tag_follows_the_libraries(machine, versions, tag):
    assert wheel_tags.platform(machine, [elf.Imports(tuple(versions), versions, frozenset(), frozenset())]).tag == tag


@pytest.mark.nvcc
@support.on_x86
def test_the_examples_one_wheel_serves_other_torches_pythons_and_cpus_and_an_old_torch_is_told_why_not(cache, tmp_path):
    cuda.major()
    others = os.environ.get("OTHER_PYTHONS") or support.lacking("OTHER_PYTHONS names no Pythons with other torches")
    source = Path(shutil.copytree(support.ROOT / "examples/shipped_op", tmp_path / "source"))
    wheel = wheel_of(source)
    shutil.rmtree(source)
    assert wheel.name.startswith("shipped_op-1.0-py3-none-manylinux_")
    assert wheels.requirements_of(wheel) == ["opbuild", "torch>=2.13"]
    served, refused = [], []
    for number, python in enumerate([sys.executable, *others.split(os.pathsep)]):
        bare = installed(wheel, tmp_path / f"site{number}", python)
        ask = "import sys; from opbuild.toolchain.torch_build import probe; "
        ask += "print(sys.version_info[1], probe().release[1])"
        versions = tuple(map(int, run(python, "-c", ask).stdout.split()))
        if versions[1] < 13:
            assert "it is for torch 2.13 or later" in run(python, "-c", USE_EXAMPLE, ok=False, **bare).stderr
            refused.append(versions)
            continue
        assert run(python, "-c", USE_EXAMPLE, **bare).stdout.split() == ["sm_80,sm_90+PTX", "wheel"]
        served.append(versions)
        if number == 1:
            assert support.emulated("Nehalem", USE_EXAMPLE, python, **bare).stdout.split()[1] == "wheel"
    assert refused
    assert all(len(set(each)) > 1 for each in zip(*served, strict=True))
    libraries = support.libraries(tmp_path / "site0/shipped_op/prebuilt")
    assert [cuda.images(library) for library in libraries] == [["compute_90", "sm_80", "sm_90"]] * 3
    assert not support.libraries(cache)


@pytest.mark.slow
@support.on_x86
@pytest.mark.long
def test_the_example_has_a_kernel_for_each_cpu_passes_opcheck_and_notices_an_edit(cache, tmp_path):
    wheel = wheel_of(Path(shutil.copytree(support.ROOT / "examples/shipped_op", tmp_path / "source")))
    bare = installed(wheel, tmp_path / "site")
    assert support.python(USE_EXAMPLE + CHECK_EXAMPLE, **bare).stdout.split() == [BEST, "wheel"]
    libraries = support.libraries(tmp_path / "site/shipped_op/prebuilt")
    assert [support.registers(library) != "xmm" for library in libraries] == [False, True, True]
    with (tmp_path / "site/shipped_op/csrc/ops.cpp").open("a") as edited:
        edited.write("\n")
    assert "built from other sources" in support.python(USE_EXAMPLE, ok=False, **bare).stderr


@pytest.mark.slow
def test_a_recorded_op_on_the_limited_api_gives_an_abi3_wheel_with_auditwheels_tag(cache, tmp_path):
    loading = "from opbuild.cpp_extension import load; op = load('m', [__path__[0] + '/m.cpp'])"
    module = f"#define Py_LIMITED_API 0x030a0000\n{support.c_module('m', 6)}"
    source = package(tmp_path / "source", "ops.json", {"mine/__init__.py": loading, "mine/m.cpp": module})
    support.python("import mine", cwd=source, OPBUILD_RECORD="ops.json")
    shutil.rmtree(cache)
    wheel = wheel_of(source)
    assert f"-cp3{sys.version_info.minor}-abi3-manylinux_" in wheel.name
    run(sys.executable, "-m", "abi3audit", "--strict", wheel)
    assert f'"{wheel.stem.split("-")[-1]}"' in wheels.auditwheel("show", wheel).stdout
    assert wheels.requirements_of(wheel) == []
    assert support.python("import mine; print(mine.op.number)", **installed(wheel, tmp_path / "site")).stdout == "6\n"


@pytest.mark.slow
def test_an_op_with_openmp_and_a_library_of_its_own_goes_through_auditwheel(cache, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "own.c").write_text("int own(void) { return 40; }")
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libown.so.1", "own.c", "-o", "libown.so.1", cwd=own)
    (own / "libown.so").symlink_to("libown.so.1")
    builder = f"""
        import opbuild
        class Builder(opbuild.OpBuilder):
            NAME = "summed"
            def sources(self): return ["sum.cpp"]
            def cxx_args(self): return ["-fopenmp"]
            def extra_ldflags(self): return ["-L{own}", "-Wl,-rpath,{own}", "-lown"]
    """
    code = 'extern "C" { int own(); int sum() { int n = own();\n#pragma omp parallel num_threads(2)\n'
    code += "#pragma omp atomic\n++n;\nreturn n; } }"
    wheel = wheel_of(package(tmp_path / "source", "mine:Builder", {"mine/__init__.py": builder, "mine/sum.cpp": code}))
    assert "-py3-none-linux_" in wheel.name
    [words] = (line for line in (support.ROOT / "docs/shipping.md").open() if line.startswith("auditwheel repair"))
    support.need("patchelf")
    run("sh", "-c", f'"$0" -m {words}', sys.executable, cwd=wheel.parent.rename(tmp_path / "dist").parent)
    [repaired] = tmp_path.glob("wheelhouse/mine-1-py3-none-*manylinux*.whl")
    shutil.rmtree(own)
    bare = installed(repaired, tmp_path / "site")
    use = "import mine; print(mine.Builder().load().sum())"
    assert support.python(use, **bare).stdout == "42\n"
    [library] = support.libraries(tmp_path / "site/mine/prebuilt")
    altered = library.read_bytes().replace(b"\xba\x02\0\0\0", b"\xba\x03\0\0\0")  # the number of threads
    library.write_bytes(altered)
    assert "its library has the wrong size" in support.python(use, ok=False, **bare).stderr


FUNCTIONS = {  # each needs another version of the C or the C++ library
    "memcpy": "#include <string.h>\nvoid copy(void* a, void* b, int n) { memcpy(a, b, n); }",
    "threads": "#include <pthread.h>\nint join(pthread_t t) { return pthread_join(t, 0); }",
    "text": "#include <string>\nstd::string text(const char* c) { return std::string(c) + c; }",
    "nothing": "",
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_tags_are_true_of_package_data_too_and_the_prepared_metadata_is_the_wheels(cache, tmp_path, seed):
    builder = "import opbuild\nclass B(opbuild.OpBuilder):\n  NAME = 'b'\n  def sources(self): return ['b.cpp']"
    in_op, in_data = random.Random(seed).sample(sorted(FUNCTIONS.values()), 2)
    source = package(tmp_path / "source", "mine:B", {"mine/__init__.py": builder, "mine/b.cpp": f"{in_op}\n{ANSWER}"})
    name, opening, python, needs_torch = [
        ("data.so", "", "cp3{0}-cp3{0}", False),
        ("data.abi3.so", "#define Py_LIMITED_API 0x030a0000", "cp3{0}-abi3", False),
        ("data.so", projects.USES_TORCH, "cp3{0}-cp3{0}", True),
    ][seed]
    text = f"{in_data}\n{projects.module('data', 1, opening)}"
    (source / "mine" / name).write_bytes(projects.library(tmp_path / "data", text, "-Wl,--as-needed"))
    prepare = "from setuptools import build_meta as b; print(b.prepare_metadata_for_build_wheel('.'))"
    prepared = source / support.python(prepare, cwd=source).stdout.split()[-1] / "METADATA"
    prepared = [line[15:] for line in prepared.read_text().splitlines() if line.startswith("Requires-Dist: ")]
    wheel = wheel_of(source)
    assert f"-{python.format(sys.version_info.minor)}-" in wheel.name
    assert (wheels.requirements_of(wheel), len(prepared)) == (prepared, needs_torch)
    if not needs_torch:  # auditwheel does not know that torch is there
        assert f'"{wheel.stem.split("-")[-1]}"' in wheels.auditwheel("show", wheel).stdout
    if "abi3" in python:
        run(sys.executable, "-m", "abi3audit", "--strict", wheel)
