"""pip's words mean what they mean to pip."""

import os
import subprocess

import pytest

from tests import pip_commands, projects, support
from tests.projects import package_wheel, source_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [*range(20), 84])
@pytest.mark.long
def test_a_random_command_does_what_it_does_with_plain_pip(tmp_path, cache, pip, sound, broken, seed):
    assert not pip_commands.compare(seed, tmp_path, pip, sound, broken).difference


def needing_helper(folder, index, **options):
    """A project whose build needs `helper`, and prints its version into a file beside the project."""
    for version in "12":
        projects.wheel(index, "helper", version, {"helper.py": f"version = {version!r}"})
    note = f"import helper; open({str(folder.parent / 'helper-version')!r}, 'w').write(helper.version)"
    wheel = projects.wheel(index, "demo", "1", {"demo.py": ""})
    return source_of(wheel, folder, requires=["helper"], during=note, **options)


@pytest.mark.parametrize("way", ["constraints file", "abbreviation", "pip.conf", "UTF-16 file"])
def test_build_requirements_come_from_where_pip_takes_its_own(each_env, tmp_path, index, way):
    folder, variables = needing_helper(tmp_path / "a", index), {"PIP_INDEX_URL": (tmp_path / "nowhere").as_uri()}
    (simple := tmp_path / "simple/helper").mkdir(parents=True)
    (simple / "index.html").write_text(f'<a href="{next(index.glob("helper-2*")).as_uri()}">helper</a>')
    (tmp_path / "c.txt").write_text(f"--no-index\n--find-links {index}\n", "utf-16" if "16" in way else "utf-8")
    (tmp_path / "pip.conf").write_text(f"[install]\nfind-links = {index}\ntarget = {tmp_path / 'target'}\n")
    words = {"abbreviation": ["--extra-index", simple.parent.as_uri()], "pip.conf": []}.get(way, ["-c", "c.txt"])
    variables |= {"PIP_CONFIG_FILE": tmp_path / "pip.conf"} if way == "pip.conf" else {}
    each_env.opbuild("pip", "install", *words, folder, cwd=tmp_path, **variables)
    assert (tmp_path / "helper-version").read_text() == "2"
    assert not [*each_env.packages.glob("helper*"), *tmp_path.glob("target/helper*")]


def test_a_build_constraint_counts_and_the_installed_version_stays(each_env, pip, tmp_path, index):
    folder, is_known = needing_helper(tmp_path / "a", index), pip.name == "newest pip"
    each_env.add(next(index.glob("helper-2*")))
    (tmp_path / "c.txt").write_text("helper<2")
    each_env.install("-f", index, "--build-constraint", tmp_path / "c.txt", folder, ok=is_known)
    assert each_env.installed == ["demo-1"] * is_known + ["helper-2"]
    assert [path.read_text() for path in tmp_path.glob("helper-version")] == ["1"] * is_known


def test_another_version_never_stands_in_for_a_build_requirement(env, tmp_path, index):
    folder = source_of(projects.wheel(index, "demo", "1", {"demo.py": ""}), tmp_path / "a", requires=["helper<2"])
    env.add(projects.wheel(index, "helper", "2", {"helper.py": ""}))
    assert "cannot fetch what the build requires" in env.install(folder, ok=False)


def test_a_build_requirement_that_cannot_be_fetched_fails_the_build_as_with_pip(env, tmp_path):
    folder = projects.project(tmp_path / "a", requires=["setuptools", "not-on-any-index"])
    assert "--no-build-isolation builds without it" in env.install(folder, ok=False)


def test_a_constraint_in_a_variable_counts_for_a_build_as_it_does_with_pip(each_env, tmp_path, index):
    folder, versions = needing_helper(tmp_path / "a", index), []
    each_env.add(next(index.glob("helper-2*")))
    (tmp_path / "c.txt").write_text("helper<2")
    for program in (["pip"], ["opbuild", "pip"]):
        each_env.run("-m", *program, "install", "--no-index", "-f", index, folder, PIP_CONSTRAINT=tmp_path / "c.txt")
        versions.append((tmp_path / "helper-version").read_text())
    assert versions[0] == versions[1]


def test_the_program_of_an_installed_build_requirement_is_on_the_path(env, tmp_path, index):
    env.add(projects.wheel(index, "tool", "1", {"tool-1.data/scripts/made-up-tool": "#!/bin/sh\n"}))
    (env.folder / "venv/bin/made-up-tool").chmod(0o755)
    wheel = projects.wheel(index, "demo", "1", {"demo.py": ""})
    env.install(source_of(wheel, tmp_path / "a", requires=["tool"], during="assert not os.system('made-up-tool')"))
    assert env.installed == ["demo-1", "tool-1"]


def test_a_native_extension_that_has_nothing_to_do_with_torch_gets_no_stamp_and_no_check(env, tmp_path):
    script = "from setuptools import *\nsetup(name='demo', version='1', ext_modules=[Extension('demo', ['demo.cpp'])])"
    folder = projects.project(tmp_path / "a", files={"setup.py": script, "demo.cpp": support.c_module("demo", 1)})
    assert env.install(folder).endswith(f"opbuild: pip has run in the environment {env.folder}/venv\n")
    assert (env.number(), list(env.packages.glob("*/opbuild.json"))) == (1, [])


def test_nothing_is_fetched_under_no_build_isolation(each_env, tmp_path, index):
    said = each_env.install("-f", index, "--no-build-isolation", needing_helper(tmp_path / "a", index), ok=False)
    assert "No module named 'helper'" in said


def test_a_misspelt_key_in_the_build_system_is_ignored_as_by_pip(each_env, tmp_path, index):
    wheel = projects.wheel(index, "demo", "1", {"demo.py": ""})
    each_env.install(source_of(wheel, tmp_path / "a", more_settings="build_backend = 'other'"))
    assert each_env.installed == ["demo-1"]


def test_a_source_with_a_platform_tag_and_no_library_is_built_once(each_env, tmp_path, index):
    wheel = projects.wheel(tmp_path, "demo", "1", {"demo.py": ""}, tag=f"py3-none-linux_{os.uname().machine}")
    projects.sdist(
        source_of(wheel, tmp_path / "a", during=f"open({str(tmp_path / 'builds')!r}, 'a').write('.')"), index
    )
    for _ in range(2):
        assert each_env.install("-f", index, "--force-reinstall", "demo").count("opbuild: ") == 1
    assert (tmp_path / "builds").read_text() == "."


def test_global_options_reach_the_script_with_a_pip_that_has_them(each_env, pip, tmp_path):
    before = "import sys; has_ops = '--cpp_ext' in sys.argv and not sys.argv.remove('--cpp_ext')"
    folder = projects.project(
        tmp_path / "a", before=before, extensions="[CppExtension('demo', ['demo.cpp'])] * has_ops"
    )
    is_known = pip.name == "oldest pip"
    done = each_env.opbuild("pip", "install", "--no-index", "--global-option=--cpp_ext", folder, ok=is_known)
    assert ("demo 1: loads" in done.stdout, len(list(each_env.packages.glob("demo*.so")))) == (is_known, is_known)


def test_wheels_for_another_machine_are_not_opened(each_env, tmp_path, index, broken):
    projects.wheel(index, "demo", "1", {"demo.so": broken}, tag="py3-none-manylinux_2_28_s390x")
    words = ["--platform", "manylinux_2_28_s390x", "--no-deps", "--target", tmp_path / "target"]
    assert each_env.install("-f", index, *words, "demo").endswith(", with no check\n")
    assert (tmp_path / "target/demo.so").exists()


def test_pip_wheel_saves_the_torch_that_the_wheels_are_for(each_env, tmp_path, index, sound):
    import torch

    release = torch.__version__.partition("+")[0]
    for version in (release, "99"):
        projects.wheel(index, "torch", version, {"torch/__init__.py": "raise SystemError"})
    package_wheel(index, {"op.so": sound}, requires=["torch"])
    said = each_env.opbuild("pip", "wheel", "--no-index", "-f", index, "-w", tmp_path / "out", "demo").stderr
    assert sorted(path.name.split("-")[:2] for path in (tmp_path / "out").iterdir()) == [
        ["demo", "1"],
        ["torch", release],
    ]
    assert said.endswith("; checked\n")


def test_requirements_from_a_pipe_are_still_there_when_a_source_is_built_instead(
    each_env, tmp_path, index, sound, broken
):
    projects.sdist(source_of(package_wheel(tmp_path, {"op.so": sound}), tmp_path / "source"), index)
    package_wheel(index, {"op.so": broken})
    command = [each_env.python, "-m", "opbuild", "pip", "install", "-r", "/dev/stdin"]
    text = f"--no-index\n-f {index}\ndemo\n"
    subprocess.run(command, input=text, text=True, env=support.environment(**each_env.variables), check=True)
    assert each_env.number() == 1


def test_our_options_may_stand_before_the_command_and_another_python_is_refused(env, index, broken):
    env.opbuild("pip", "--no-check", "install", "--no-index", "--", package_wheel(index, {"op.so": broken}))
    assert "--python is not supported" in env.opbuild("pip", "--python", env.python, "install", "x", ok=False).stderr
