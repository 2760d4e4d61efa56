"""The environment stays as it was, file for file, until all that pip has chosen is proved."""

import os
import shlex
import signal
import sys
import zipfile

import pytest

from tests import projects, support
from tests.projects import module, package_wheel, source_of

pytestmark = pytest.mark.slow


@pytest.fixture
def working(each_env, tmp_path, sound):
    """An environment with demo 1, its requirement, and a file of the user's where demo 2 has one."""
    old = tmp_path / "old"
    each_env.add(package_wheel(old, {"op.so": sound}), projects.wheel(old, "needed", "1", {"needed.py": ""}))
    (each_env.packages / "demo/notes.txt").write_text("the user's")
    return each_env


def second_version(index, library, **options):
    projects.wheel(index, "needed", "2", {"needed.py": "new = 1"})
    return package_wheel(index, {"op.so": library, "notes.txt": ""}, version="2", requires=["needed>=2"], **options)


@pytest.mark.parametrize("words", [["-U"], ["-I"], ["-U", "--prefix", "elsewhere"]], ids=" ".join)
def test_a_broken_upgrade_changes_no_file(working, tmp_path, index, broken, words):
    second_version(index, broken)
    before = working.files
    said = working.install("-f", index, *words, "demo", ok=False, cwd=tmp_path)
    assert "demo 2 was built for another torch" in said
    assert said.splitlines()[-1].startswith("  result  nothing changed in ")
    assert (working.files, (tmp_path / "elsewhere").exists()) == (before, False)


@pytest.mark.parametrize("source", ["sound", "broken", "failing", "forbidden", "of another version"])
def test_a_refused_wheel_is_built_from_the_source_of_that_version_only(working, tmp_path, index, sound, broken, source):
    version = "1.5" if source == "of another version" else "2"
    made = package_wheel(tmp_path, {"op.so": broken if source == "broken" else sound}, version=version)
    folder = source_of(made, tmp_path / "source", during="1 / 0" if source == "failing" else "pass")
    projects.sdist(folder, index, version=version)
    second_version(index, broken)
    before, words = working.files, ["--only-binary", "demo"] * (source == "forbidden")
    said = working.install("-f", index, "--pre", "-U", "demo", *words, ok=source == "sound")
    assert ("so its source is used" in said) == (source in ("sound", "broken", "failing"))
    if source == "sound":
        assert (working.installed, working.number()) == (["demo-2", "needed-1"], 1)  # the source requires nothing
        assert said.endswith("; checked\n")
        assert not (working.packages / "demo-2.dist-info/direct_url.json").exists()
    else:
        ending = "cannot build demo\n  found   ZeroDivisionError" if source == "failing" else "demo 2 was built"
        assert (working.files, ending in said.split("\nopbuild: ")[-1]) == (before, True)


def test_a_build_that_is_refused_never_reaches_pips_cache(each_env, tmp_path, index, broken):
    projects.sdist(source_of(second_version(index, broken), tmp_path / "source"), index, version="2")
    assert "demo 2 was built, but cannot run here" in each_env.install("-f", index, "demo", ok=False)
    assert (list(each_env.variables["PIP_CACHE_DIR"].rglob("*.whl")), each_env.installed) == ([], [])


def test_no_check_installs_what_would_be_refused(each_env, index, broken):
    said = each_env.install("--no-check", package_wheel(index, {"op.so": broken}))
    assert (each_env.installed, said.endswith(", with no check\n")) == (["demo-1"], True)


def pausing(tmp_path):
    """Python code that says that it has been reached, and waits for leave to go on."""
    reached, go = str(tmp_path / "reached"), str(tmp_path / "go")
    wait = f"[__import__('time').sleep(0.05) for _ in range(1200) if not __import__('os').path.exists({go!r})]"
    return f"open({reached!r}, 'w').write(str(__import__('os').getpid())); {wait}"


STOPS = {
    "Ctrl-C": (os.killpg, signal.SIGINT),
    "SIGTERM": (os.kill, signal.SIGTERM),
    "SIGKILL": (os.kill, signal.SIGKILL),
}


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("stage", ["metadata", "build", "check of a build", "check of a ready wheel"])
def test_a_stop_at_any_stage_before_the_install_changes_no_file(working, tmp_path, index, sound, stage, stop):
    pause = pausing(tmp_path)
    wheel = second_version(index, sound, code=pause if stage.startswith("check") else "")
    if stage != "check of a ready wheel":
        options = {"metadata": {"before": pause}, "build": {"during": pause}}.get(stage, {})
        projects.sdist(source_of(wheel, tmp_path / "source", **options), index, version="2")
    before, process = working.files, working.start("-f", index, "-U", "demo")
    support.wait_for(lambda: (tmp_path / "reached").exists() and (tmp_path / "reached").read_text())
    send, number = STOPS[stop]
    send(process.pid, number)
    assert process.wait(60)
    (tmp_path / "go").touch()
    assert "Traceback" not in process.communicate(timeout=60)[1]
    support.wait_for(lambda: not os.path.exists(f"/proc/{(tmp_path / 'reached').read_text()}/cwd"))
    assert working.files == before


def test_an_install_beside_a_refused_one_is_left_alone(working, tmp_path, index, broken):
    folder = source_of(second_version(index, broken), tmp_path / "source", during=pausing(tmp_path))
    working.add(projects.wheel(tmp_path, "unrelated", "1", {"unrelated.py": ""}))
    process = working.start("-f", index, folder)
    support.wait_for((tmp_path / "reached").exists)
    working.install(projects.wheel(tmp_path, "unrelated", "2", {"unrelated.py": ""}))
    after_the_other = working.files
    (tmp_path / "go").touch()
    assert "cannot run here" in process.communicate(timeout=60)[1]
    assert (process.returncode, working.files) == (1, after_the_other)
    assert working.installed == ["demo-1", "needed-1", "unrelated-2"]


@pytest.mark.parametrize("is_built", [False, True])
def test_a_disk_that_fills_during_the_check_changes_no_file(working, tmp_path, index, sound, is_built):
    wheel = package_wheel(index, {"op.so": sound, "large": bytes(40 << 20)}, version="2")
    before, wanted = working.files, source_of(wheel, tmp_path / "source") if is_built else wheel
    # One small disk covers every temporary folder. These may lie in such a folder, and must stay in sight.
    in_sight = shlex.join(map(str, [support.ROOT, sys.prefix, tmp_path.parent.parent]))
    shell = f"""set -e
    mount -t tmpfs -o size={60 if is_built else 20}m none "$3"
    for folder in {in_sight}; do mkdir -p "$3$folder"; mount --rbind "$folder" "$3$folder"; done
    for folder in /var/tmp /dev/shm /tmp; do mkdir -p "$3$folder"; mount --rbind "$3$folder" $folder; done
    HOME=/tmp OPBUILD_CACHE_DIR=/tmp TMPDIR=/tmp "$1" -m opbuild pip install --no-index "$2"
    """
    (tmp_path / "small").mkdir()
    done = support.with_own_mounts(shell, working.python, wanted, tmp_path / "small", ok=False, **working.variables)
    assert "No space left" in done.stderr
    assert "nothing changed" in done.stderr
    assert working.files == before


@pytest.mark.parametrize(
    "words",
    [["needy"], ["variant"], ["--force-reinstall", "plain"], ["-I", "torch"], ["-I", "--root", "/", "plain"]],
    ids=" ".join,
)
def test_the_installed_torch_is_never_replaced(each_env, index, words):
    import importlib.metadata

    installed = importlib.metadata.version("torch")
    other_variant = f"{installed.partition('+')[0]}+other"
    for name, version in {"needy": "1", "variant": other_variant, "plain": installed}.items():
        projects.wheel(index, "torch", version, {"torch/__init__.py": ""})
        projects.wheel(index, name, "1", {f"{name}.py": ""}, requires=[f"torch=={version}"])
    assert "torch is never replaced" in each_env.install("-f", index, *words, ok=False)
    assert not each_env.installed


def test_a_package_that_is_installed_already_and_broken_gets_its_mend(env, index, broken):
    env.add(package_wheel(index, {"op.so": broken}))
    said = env.install("demo")
    assert "demo 1 is installed already, and it was built for another torch; mend it with `opbuild pip install" in said


@pytest.mark.parametrize("mark", ["uv-receipt.toml", "pipx_metadata.json"])
def test_from_a_tools_environment_it_refuses_with_the_fix(env, tmp_path, index, mark):
    (env.folder / "venv" / mark).touch()
    said = env.install(projects.wheel(index, "demo", "1", {"demo.py": ""}), ok=False, VIRTUAL_ENV=tmp_path / "active")
    assert f"`opbuild run -- {tmp_path}/active/bin/python -m pip ...`" in said.splitlines()[-1]
    assert env.installed == []


def test_a_pip_that_lacks_a_seam_is_checked_afterwards(env, index):
    wheel = projects.native_wheel(index, module("demo", 2, projects.FROM_ANOTHER_TORCH))
    code = """if True:
        import sys
        from pip._internal.commands import install
        from opbuild.cli import main
        vars(sys.modules["builtins"])["build"] = vars(install).pop("build")
        sys.exit(main.main())
    """
    done = env.run("-c", code, "pip", "install", "--no-index", wheel, ok=False)
    assert ("this pip has no `build`" in done.stderr, "demo 1: BROKEN" in done.stdout) == (True, True)


def test_a_command_with_nothing_to_do_with_torch_never_imports_the_check(each_env, index):
    plain = {"plain.so": projects.library(index, support.c_module("plain", 1), "-Wl,--as-needed")}
    wheel = projects.wheel(index, "plain", "1", plain)
    said = each_env.run("-X", "importtime", "-m", "opbuild", "pip", "install", "--no-index", wheel).stderr
    assert ("opbuild.packages.gate" in said, "check.checker" in said, "elftools" in said) == (True, False, False)
    assert said.splitlines()[-1] == f"opbuild: pip has run in the environment {each_env.folder}/venv"


def test_a_cached_wheel_that_does_not_load_is_built_again_and_then_no_more(each_env, tmp_path, index, sound, broken):
    projects.sdist(source_of(package_wheel(tmp_path, {"op.so": sound}), tmp_path / "source"), index)
    each_env.install("-f", index, "demo", "--target", tmp_path / "first")
    [cached] = each_env.variables["PIP_CACHE_DIR"].rglob("*.whl")
    with zipfile.ZipFile(cached) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(cached, "w") as archive:
        for name, data in (files | {"demo/op.so": broken}).items():
            archive.writestr(name, data)
    assert (each_env.install("-f", index, "demo").count("so its source is used"), each_env.number()) == (1, 1)


def test_a_refused_variant_does_not_leave_an_older_variant_as_the_result(each_env, tmp_path, index, sound, broken):
    each_env.add(package_wheel(tmp_path, {"op.so": sound}, version="1+a"))
    projects.sdist(source_of(package_wheel(tmp_path, {"op.so": sound}), tmp_path / "source"), index)
    package_wheel(index, {"op.so": broken}, version="1+b")
    each_env.install("-f", index, "-U", "demo")
    assert each_env.installed == ["demo-1"]


def test_a_users_own_folder_is_guarded_as_the_environment_is(each_env, tmp_path, index, sound, broken):
    settings = each_env.folder / "venv/pyvenv.cfg"  # pip allows --user only where the system's packages are seen
    settings.write_text(settings.read_text().replace("site-packages = false", "site-packages = true"))
    user = {"PYTHONUSERBASE": tmp_path / "user"}
    assert each_env.install("--user", package_wheel(index, {"op.so": sound}), **user).endswith("; checked\n")
    before = projects.files_in(tmp_path / "user")
    said = each_env.install("--user", package_wheel(index, {"op.so": broken}, version="2"), ok=False, **user)
    assert f"nothing changed in {tmp_path}/user" in said
    assert (projects.files_in(tmp_path / "user"), each_env.number(**user)) == (before, 1)
