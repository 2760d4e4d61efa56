"""The guard in a wheel that opbuild has built for uv, with the real uv and made-up torches."""

import importlib.util
import shutil
import sys
import zipfile
from types import SimpleNamespace

import pytest

from opbuild.packages import hooking
from opbuild.packages.check import guard
from tests import installers
from tests.installers import uv

slow = pytest.mark.slow
REFUSAL = "opbuild: demo was built for another torch\n  needed  torch 2.20.0 (20)\n  found   torch 2.21.0 (21)\n  fix"
OPEN_IT = "import ctypes, sysconfig, torch; ctypes.CDLL(sysconfig.get_path('platlib') + '/demo/op.so')"


def move_to_another_torch(work, *options):
    """Build `demo` for torch 2.20, and then have plain uv put torch 2.21 beside it."""
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync", *options)
    work.run(uv(), "add", "torch==2.21.0")
    work.builds()


def test_a_stale_library_does_not_open_until_it_is_built_again(work):
    move_to_another_torch(work)
    for code in ("import demo", "import torch, demo", OPEN_IT, "try: import demo\nexcept (ImportError, OSError): pass"):
        assert REFUSAL in work.run(work.python, "-c", code, ok=False).stderr
    work.uv("sync")
    assert work.numbers() == (21, 21)


@slow
@pytest.mark.parametrize(
    "script",
    [
        "$UV_ITSELF run python -c 'import demo'",
        "uv run --no-project --isolated $FROM --with torch==2.21.0 --with demo python -c 'import demo'",
        "uv tool run --from torch==2.21.0 --with demo $FROM python -c 'import demo'",
        "$UV_ITSELF venv other; $UV_ITSELF pip install -p other torch==2.21.0 demo; other/bin/python -c 'import demo'",
    ],
)
def test_no_way_of_taking_the_wheel_from_uvs_cache_gets_past_the_guard(work, script):
    move_to_another_torch(work)
    shutil.rmtree(work.folder / ".venv")
    assert REFUSAL in work.script(script, ok=False, UV_ITSELF=uv())


@slow
@pytest.mark.parametrize("place", [[], ["--no-project", "--isolated", "--with=torch==2.21.0"]], ids=["project", "none"])
def test_the_fix_for_uv_run_with_works(work, place):
    work.write_project("torch==2.20.0")
    work.script("uv run --with-requirements <(echo demo) python -c 'import demo'; uv add torch==2.21.0")
    words = (*place, *work.from_index, "--with=demo", "python", "-c", "import demo; assert demo.number == 21")
    assert REFUSAL in work.uv("run", *words, ok=False)
    work.uv("run", "--no-cache", *words)


@slow
def test_the_doctor_calls_a_guarded_package_broken_and_mends_it(work):
    move_to_another_torch(work)
    doctor = ("run", "--", *hooking.call_in(work.python, "cli.main", "run", "doctor", "--installed"))
    said = work.opbuild(*doctor, ok=False).stdout
    assert "BROKEN" in said
    assert "op.so opens only beside torch 2.20.0" in said
    work.opbuild(*doctor, "--fix")
    assert work.numbers() == (21, 21)


@slow
def test_the_doctor_mends_a_dependency_before_the_package_whose_build_imports_it(work):
    work.publish("above", requires=["demo"], during="import demo")
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync")
    work.uv("add", "above")
    work.run(uv(), "add", "torch==2.21.0")
    work.opbuild("run", "--", *hooking.call_in(work.python, "cli.main", "run", "doctor", "--installed", "--fix"))
    assert work.numbers("above") == (21, 21)


@slow
def test_a_stale_package_hinders_nothing_but_its_own_libraries(work):
    move_to_another_torch(work)
    shutil.copytree(work.packages / "demo", work.folder / "demo")  # as in a checkout that was built in place
    others = "import torch, demo, ctypes, sqlite3; ctypes.CDLL(None); ctypes.CDLL(b'libm.so.6'); print(demo.number)"
    assert work.run(work.python, "-c", others).stdout == "20\n"
    mocked = "import sys, unittest.mock; sys.modules['torch'] = unittest.mock.Mock(); import importlib.util as u; "
    work.run(work.python, "-c", mocked + "assert u.find_spec('demo')", cwd="/")


@slow
def test_beside_its_own_torch_the_guard_adds_no_audit_hook(work):
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync")
    code = "import sys; del sys.addaudithook; import demo; print('__opbuild_guard_demo' in str(sys.meta_path))"
    assert work.run(work.python, "-c", code).stdout == "True\n"


@slow
def test_the_refusal_is_shown_if_torch_turns_it_into_an_os_error_that_the_package_ignores(work):
    move_to_another_torch(work)
    assert REFUSAL in work.run(work.python, "-c", f"try: {OPEN_IT}\nexcept Exception: pass").stderr


@slow
def test_without_a_torch_each_guard_looks_for_it_once(monkeypatch):
    searches = []
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=lambda name, *_: searches.append(name))])
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    for number in range(5):
        guard.install(f"p{number}", ("2.20.0", "20"), [f"p{number}/op.so"])
    spec = importlib.util.find_spec("torch")
    monkeypatch.undo()
    assert (spec, len(searches)) == (None, 6)


@slow
def test_the_guard_is_removed_with_its_package(work):
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync")
    assert len(list(work.packages.glob("*opbuild*"))) == 2
    work.uv("remove", "demo")
    assert not list(work.packages.glob("*opbuild*"))


@slow
def test_no_check_leaves_the_guard_out(work):
    move_to_another_torch(work, "--no-check")
    assert work.numbers() == (21, 20)


@slow
def test_a_library_on_the_stable_abi_gets_no_guard(work):
    uses_only_c = 'extern "C" __attribute__((weak)) int aoti_torch_f();\nint f() { return aoti_torch_f(); }\n'
    work.publish("stable", opening=uses_only_c + "namespace torch { namespace stable { void own() {} } }\n")
    work.write_project("torch==2.20.0", "stable")
    work.uv("sync")
    work.run(uv(), "add", "torch==2.21.0")
    assert work.numbers("stable") == (21, 20)


@slow
def test_a_wheel_that_is_built_to_be_published_gets_no_guard(work, tmp_path):
    source = installers.source(tmp_path / "mine", to_build=["torch==2.20.0"])
    work.uv("build", "--wheel", *work.from_index, source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        added = [name for name in wheel.namelist() if "opbuild" in name]
    assert added == ["demo-1.dist-info/opbuild.json"]
