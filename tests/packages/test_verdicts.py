"""What is refused, what is doubted and what is `checked`. A plain import afterwards says whether that is true."""

import json
import os
import random
import sysconfig
from pathlib import Path

import pytest

from opbuild.packages.check import package, scanning
from tests import projects, support
from tests.projects import USES_TORCH, library, module, package_wheel, project

pytestmark = pytest.mark.slow

NEEDS_A_FUNCTION = f"{USES_TORCH}int supplied();\nint f() {{ return supplied(); }}\n"
OPTIONAL = "from .op import number\ntry:\n    from . import _mpi\nexcept ImportError:\n    pass"
BY_VERSION = "torch.ops.load_library(__path__[0] + '/torch-new/libop.so'); number = 1"


def supplier(folder, name="libsupplier.so"):
    """The bytes of a library that defines `supplied`, and the flags that link to it."""
    data = library(folder, "int supplied() { return 1; }", f"-Wl,-soname,{name}")
    (folder / name).write_bytes(data)
    return data, ("-Wl,--no-as-needed", folder / name)


def status_in_doctor(env, name="demo"):
    report = json.loads(env.opbuild("doctor", "--installed", "--json", ok=None).stdout)
    return next(each["status"] for each in report["packages"] if each["name"] == name)


def assert_plain_import_works(env):
    assert env.run("-c", "import demo; print(demo.number)", cwd="/").stdout == "1\n"


@pytest.mark.parametrize("kind", ["aborts", "only library", "misnamed", "raises in its init"])
def test_a_package_that_cannot_work_is_refused(env, index, broken, kind):
    dying = module("op", 1, f"{USES_TORCH}int early = (__builtin_abort(), 1);")
    raising = (
        f'{USES_TORCH}#include <Python.h>\nPyMODINIT_FUNC PyInit_op() {{ return PyErr_Format(PyExc_TypeError, "x"); }}'
    )
    wheel = {
        "aborts": lambda: package_wheel(index, {"op.so": library(index, dying)}),
        "only library": lambda: package_wheel(index, {"op.so": broken}, code="", platform="manylinux2014"),
        "misnamed": lambda: projects.native_wheel(index, module("other")),
        "raises in its init": lambda: package_wheel(index, {"op.so": library(index, raising)}),
    }[kind]()
    said = env.install(wheel, ok=False)
    evidence = {"aborts": "SIGABRT", "only library": "since_removed", "misnamed": "defines the module other"}
    assert (evidence.get(kind, "does not open: x") in said, env.installed) == (True, [])


@pytest.mark.parametrize("kind", ["one for each torch", "optional", "picked by the CPU"])
def test_a_library_that_the_package_does_without_is_only_a_doubt(env, tmp_path, index, sound, broken, kind):
    if kind == "one for each torch":
        libraries, code = {"torch-old/libop.so": broken, "torch-new/libop.so": sound}, BY_VERSION
    elif kind == "optional":
        lacking = library(index, module("_mpi", 1, NEEDS_A_FUNCTION), *supplier(tmp_path / "gone")[1])
        libraries, code = {"op.so": sound, "_mpi.so": lacking}, OPTIONAL
    else:
        illegal = library(index, f"{USES_TORCH}int early = (__builtin_trap(), 1);")
        libraries, code = {"op.so": sound, "libfast.so": illegal}, "from .op import number"
    said = env.install(package_wheel(index, libraries, code=code))
    assert said.endswith("the package may work without\n")
    assert status_in_doctor(env) == "unsure"
    assert_plain_import_works(env)


@pytest.mark.parametrize("is_built", [False, True])
def test_symbols_may_come_from_a_requirements_requirement_in_the_same_command(env, tmp_path, index, is_built):
    opening = "import ctypes; ctypes.CDLL(__path__[0] + '/libsupplier.so', ctypes.RTLD_GLOBAL)"
    projects.wheel(index, "base", "1", {"base/__init__.py": opening, "base/libsupplier.so": supplier(tmp_path)[0]})
    projects.wheel(index, "middle", "1", {"middle.py": "import base"}, requires=["base"])
    env.add(projects.wheel(tmp_path, "middle", "0", {"middle.py": ""}))
    libraries = {"op.so": library(index, module("op", 1, NEEDS_A_FUNCTION))}
    wheel = package_wheel(index, libraries, code="import middle\nfrom .op import number", requires=["middle>0"])
    said = env.install("-f", index, projects.source_of(wheel, tmp_path / "source") if is_built else wheel)
    assert (said.endswith("; checked\n"), status_in_doctor(env)) == (True, "loads")
    assert_plain_import_works(env)


def test_a_library_finds_an_installed_packages_by_a_relative_path(env, tmp_path, index):
    data, flags = supplier(tmp_path)
    env.add(projects.wheel(index, "base", "1", {"base/libsupplier.so": data}))
    op = library(index, module("op", 1, NEEDS_A_FUNCTION), *flags, "-Wl,-rpath,$ORIGIN/../base")
    assert env.install(package_wheel(index, {"op.so": op})).endswith("; checked\n")
    assert_plain_import_works(env)


def test_a_file_of_the_old_version_does_not_make_the_new_one_pass(env, tmp_path, index, sound):
    env.add(package_wheel(tmp_path, {"op.so": sound, "helper.py": ""}))
    said = env.install(package_wheel(index, {"op.so": sound}, version="2", code="from . import helper"))
    assert "but `import demo` fails with ImportError: cannot import name 'helper'" in said


@pytest.mark.parametrize("code", ["from .op import number", "try: from .op import number\nexcept ImportError: pass"])
def test_a_package_that_opens_its_library_before_torch_says_to_import_torch_first(env, index, sound, code):
    said = env.install(projects.wheel(index, "demo", "1", {"demo/__init__.py": code, "demo/op.so": sound}))
    assert said.endswith("; import torch first: `import demo` needs that\n")
    env.run("-c", "import demo; demo.number", cwd="/", ok=False)
    assert env.number() == 1


def test_a_library_that_lies_among_the_build_requirements_is_a_doubt(env, tmp_path, index):
    projects.wheel(index, "helper", "1", {"helper/__init__.py": "", "helper/libsupplier.so": supplier(tmp_path)[0]})
    folders = "library_dirs=helper.__path__, runtime_library_dirs=helper.__path__"
    extensions = f"[CppExtension('demo', ['demo.cpp'], libraries=['supplier'], {folders})]"
    options = {"before": "import helper", "requires": ["setuptools", "helper"], "extensions": extensions}
    folder = project(tmp_path / "a", files={"demo.cpp": module("demo", 1, NEEDS_A_FUNCTION)}, **options)
    assert "but it opens libsupplier.so in " in env.install("-f", index, folder)
    env.run("-c", "import torch, demo", cwd="/", ok=False)


def test_a_package_that_is_named_like_one_of_nvidias_is_checked(env, index, broken):
    assert "nvidia-curobo 1 was built for" in env.install(
        package_wheel(index, {"op.so": broken}, name="nvidia_curobo"), ok=False
    )


def test_an_import_that_starts_a_daemon_does_not_hold_up_the_install(env, tmp_path, index, sound):
    code = f"import subprocess; open({str(tmp_path / 'pid')!r}, 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    assert env.install(package_wheel(index, {"op.so": sound}, code=code)).endswith("; checked\n")
    support.wait_for(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}/cwd"), 30)


def test_an_editable_project_that_installs_no_package_gets_the_cause_and_the_fix(env, tmp_path):
    files = {"pkg/x": "", "setup.cfg": "[options]\npackages = find:"}
    folder = project(tmp_path / "a", files=files, extensions="[CppExtension('pkg.demo', ['demo.cpp'])]")
    said = env.install("-e", folder).splitlines()[-1]
    assert ("built 1 library" in said, "add an __init__.py to its folder" in said) == (True, True)
    (folder / "pkg/__init__.py").write_text("import torch\nfrom .demo import number")
    assert env.install("-e", folder).endswith("; checked\n")


def test_an_old_library_in_an_editables_submodule_does_not_count(env, tmp_path, broken):
    files = {"pkg/__init__.py": "import torch\nfrom .demo import number", "pkg/vendored/__init__.py": ""}
    files["setup.cfg"] = "[options]\npackages = find:"
    folder = project(tmp_path / "a", files=files, extensions="[CppExtension('pkg.demo', ['demo.cpp'])]")
    (folder / "pkg/vendored/op.so").write_bytes(broken)
    assert (env.install("-e", folder).endswith("; checked\n"), status_in_doctor(env)) == (True, "loads")


@pytest.mark.parametrize(
    ("name", "data"), [("METADATA", b"Name: demo\nAuthor: M\xfcller"), ("direct_url.json", b'{"u')]
)
def test_damaged_metadata_gets_a_line_from_the_doctor(env, index, sound, name, data):
    env.add(package_wheel(index, {"op.so": sound}))
    (env.packages / "demo-1.dist-info" / name).write_bytes(data)
    assert f"demo 1: unsure\n  note    its {name} is " in env.opbuild("doctor", "--installed").stdout


def test_the_quick_scan_finds_the_libraries_that_the_whole_check_finds():
    libraries = sorted(path for path in Path(sysconfig.get_path("platlib")).rglob("*.so") if path.stat().st_size < 5e7)
    of_torch = [path for path in libraries if "/torch/" in str(path)]
    sample = [*of_torch, *random.Random(0).sample(libraries, min(150, len(libraries)))]
    quick = {path: scanning._any_uses_torch([path]) for path in sample}
    assert quick == {path: bool(package.op_libraries_among([path])) for path in sample}
    assert {*quick.values()} == {True, False}


def test_a_plugin_in_another_distributions_package_is_imported_itself(env, index):
    env.add(projects.wheel(index, "core", "1", {"acme/__init__.py": ""}))
    files = {
        "acme/ops/__init__.py": "import torch\nfrom . import op",
        "acme/ops/op.so": library(index, module("other")),
    }
    assert "defines the module other" in env.install(projects.wheel(index, "acme_ops", "1", files), ok=False)


def test_a_name_is_read_from_a_dist_info_that_has_kept_its_hyphens():
    names = ("My-Ops-1.0.dist-info", "my_ops-1.0-py3-none-any.whl", "my.ops.egg-info", "my_ops-1-py3.11.egg-info")
    assert set(map(scanning.name_in, names)) == {"my-ops"}


def test_a_library_that_nothing_leads_the_loader_to_is_a_doubt(env, tmp_path, index):
    data, flags = supplier(tmp_path)
    libraries = {"op.so": library(index, module("op", 1, NEEDS_A_FUNCTION), *flags), "lib/libsupplier.so": data}
    assert "op.so needs libsupplier.so" in env.install(package_wheel(index, libraries, code=""))
    env.run("-c", "import demo.op", cwd="/", ok=False)


@pytest.mark.parametrize("folder", ["sysconfig.get_path('purelib')", "site.getsitepackages()[0]"])
def test_a_package_finds_a_new_requirements_library_by_asking_python_for_its_folder(env, tmp_path, index, folder):
    data, flags = supplier(tmp_path)
    code = f"import ctypes, site, sysconfig; ctypes.CDLL({folder} + '/base/libsupplier.so'); from .op import number"
    libraries = {"op.so": library(index, module("op", 1, NEEDS_A_FUNCTION), *flags)}
    base = projects.wheel(index, "base", "1", {"base/libsupplier.so": data})
    assert env.install(base, package_wheel(index, libraries, code=code)).endswith("; checked\n")
    assert_plain_import_works(env)


def test_a_build_may_need_a_function_of_a_new_requirement_that_takes_a_tensor(env, tmp_path, index):
    declared = "namespace at { class Tensor; }\nint supplied(int, const at::Tensor*)"
    base = library(index, declared + " { return 1; }")
    opening = "import ctypes, torch; ctypes.CDLL(__path__[0] + '/libbase.so', ctypes.RTLD_GLOBAL)"
    projects.wheel(index, "base", "1", {"base/__init__.py": opening, "base/libbase.so": base})
    op = library(index, module("op", "supplied(0, 0)", f"{USES_TORCH}{declared};"))
    wheel = package_wheel(index, {"op.so": op}, code="import base\nfrom .op import number", requires=["base"])
    assert env.install("-f", index, projects.source_of(wheel, tmp_path / "source")).endswith("; checked\n")
    assert_plain_import_works(env)


def test_a_folder_that_pip_keeps_in_a_target_is_not_called_checked(env, tmp_path, index, sound):
    (tmp_path / "target/demo").mkdir(parents=True)
    said = env.install("-t", tmp_path / "target", package_wheel(index, {"op.so": sound}))
    assert said.endswith(f"but pip keeps the old {tmp_path}/target/demo, unless it gets --upgrade\n")
