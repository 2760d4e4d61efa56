"""Installers that a command starts under `opbuild run`, in environments that lack opbuild."""

import os
import re
import sys

import pytest

from tests import installers, projects, support

pytestmark = pytest.mark.slow

PIP = ".venv/bin/python -m pip"


def test_a_setup_script_installs_torch_and_then_a_package(work, pip):
    work.make_venv(pip=pip)
    said = work.script(
        f"{PIP} install $FROM torchs-need; {PIP} install $FROM torch==2.20.0; sh -c '{PIP} install $FROM demo'"
    )
    assert re.search(r"opbuild: demo 1: built 1 library for the CPU and torch 2.20.0, in .*; checked\n$", said)
    assert work.numbers() == (20, 20)
    assert "opbuild" not in work.script(f"{PIP} list; {PIP} help install; {PIP} uninstall -y demo")


@pytest.mark.parametrize("installed", [[], ["torch==2.21.0"]], ids=["no torch", "another torch"])
def test_a_torch_that_the_requirements_name_is_installed_first(work, pip, installed):
    work.make_venv(*installed, pip=pip)
    said = work.script(f"{PIP} install $FROM -r <(printf 'demo\\ntorch==2.20.0')")
    assert re.search("you ask for torch 2.20.0.*, so that is installed first", said)
    assert (work.numbers(), work.builds()) == ((20, 20), ["demo 20"])


def test_the_ready_wheels_have_a_say_in_the_first_torch(work, pip):
    projects.wheel(work.index, "vision", "1", {"vision.py": ""}, requires=["torch==2.20.0"])
    work.make_venv(pip=pip)
    work.script(f"{PIP} install $FROM torch demo vision")
    assert (work.numbers(), work.builds()) == ((20, 20), ["demo 20"])


def test_requirements_in_conflict_change_nothing(work, pip):
    projects.wheel(work.index, "vision", "1", {"vision.py": ""}, requires=["torch==2.20.0"])
    work.make_venv("torch==2.20.0", pip=pip)
    before = projects.files_in(work.folder)
    assert "ResolutionImpossible" in work.script(f"{PIP} install $FROM torch==2.21.0 vision", ok=False)
    said = work.script(f"{PIP} install $FROM --dry-run torch==2.21.0")
    assert ("installed first" in said, projects.files_in(work.folder)) == (False, before)


def test_a_failure_after_the_change_of_torch_says_what_has_changed(work, pip):
    work.publish("fails", during="raise RuntimeError('no luck')")
    work.make_venv("torch==2.20.0", pip=pip)
    message = work.script(f"{PIP} install $FROM torch==2.21.0 fails", ok=False).split("\nopbuild: ")[-1]
    assert re.match(r"(?s)cannot build fails.*no luck.*torch 2.21.0 is installed, and nothing else changed", message)


def test_only_a_typed_torch_is_upgraded(work, pip):
    work.make_venv("torch==2.20.0", pip=pip)
    work.script(f"{PIP} install $FROM -U -r <(printf 'torch\\ndemo')")
    assert work.numbers() == (20, 20)
    work.script(f"{PIP} install $FROM -U torch")
    assert work.numbers() == (21, 20)


def test_the_dependency_that_wants_another_torch_is_named(work, pip):
    projects.wheel(work.index, "needy", "1", {"needy.py": ""}, requires=["torch>=2.21"])
    projects.wheel(work.index, "outer", "1", {"outer.py": ""}, requires=["needy"])
    work.make_venv("torch==2.20.0", pip=pip)
    assert "needy 1 wants torch>=2.21" in work.script(f"{PIP} install $FROM outer", ok=False)


def test_a_constraint_that_wants_another_torch_is_named(work, pip):
    projects.wheel(work.index, "modest", "1", {"modest.py": ""}, requires=["torch"])
    work.make_venv("torch==2.20.0", pip=pip)
    said = work.script(f"{PIP} install $FROM -c <(echo torch==2.21.0) modest", ok=False)
    assert "a constraint wants torch==2.21.0" in said.split("\nopbuild: ")[-1]


def test_another_torch_may_go_to_another_folder_but_nothing_is_built_for_it(work, pip):
    work.make_venv("torch==2.20.0", pip=pip)
    said = work.script(f"{PIP} install $FROM --target t torch==2.21.0 demo", ok=False)
    assert ("cannot build demo here" in said, (work.folder / "t").exists()) == (True, False)
    assert "nothing is checked" in work.script(f"{PIP} install $FROM --target t torch==2.21.0")
    assert (work.folder / "t/torch-2.21.0.dist-info").exists()
    assert (work.packages / "torch-2.20.0.dist-info").exists()


def test_a_cached_build_does_not_stop_the_first_torch(work, pip):
    projects.wheel(work.index, "outer", "1", {"outer.py": ""}, requires=["demo"])
    work.make_venv("torch==2.20.0", pip=pip)
    work.script(f"{PIP} install $FROM demo; {PIP} uninstall -y torch demo; {PIP} install $FROM torch==2.21.0 outer")
    assert work.numbers() == (21, 21)


def test_the_packages_of_one_command_build_at_the_same_time(work, pip, tmp_path):
    waits = "import time; open({!r}, 'w'); [time.sleep(0.05) for _ in range(600) if not os.path.exists({!r})]"
    for name, other in (("left", "right"), ("right", "left")):
        mine, others = str(tmp_path / name), str(tmp_path / other)
        work.publish(name, during=f"{waits.format(mine, others)}; assert os.path.exists({others!r})")
    work.make_venv("torch==2.20.0", pip=pip)
    assert work.script(f"{PIP} install $FROM left right").count("; checked") == 2


@pytest.mark.parametrize(
    "call", ["-c 'import sys, pip; sys.exit(pip.main(sys.argv[1:]))'", "-m pip --python .venv/bin/python"]
)
def test_pip_as_a_library_or_for_another_python_is_served(work, call, tmp_path):
    projects.fetch_pip("newest pip", tmp_path / "pip")
    work.make_venv("torch==2.20.0", pip=tmp_path / "pip")
    python = ".venv/bin/python" if "-c" in call else sys.executable
    assert "; checked" in work.script(f"{python} {call} install $FROM demo")


def test_uv_as_a_module_is_served(work):
    work.make_venv("torch==2.20.0")
    assert "; checked" in work.script(f"{sys.executable} -m uv pip install $FROM -p .venv demo")


def test_a_uv_that_is_called_by_its_path_builds_against_the_right_torch_and_says_what_is_missing(work):
    work.write_project("torch==2.20.0")
    said = work.script(f"{installers.uv()} add demo")
    assert "opbuild does not see this installer finish" in said
    assert work.numbers() == (20, 20)


def test_a_script_that_looks_for_uv_finds_none_where_there_is_none(work):
    work.script("! command -v uv", PATH="/usr/bin:/bin")


def test_the_options_of_run_reach_each_installer(work, pip):
    work.publish("broken", opening=projects.FROM_ANOTHER_TORCH)
    work.make_venv("torch==2.20.0", pip=pip)
    for installer in (PIP, "uv pip"):
        assert "needed  a CUDA build of torch" in work.script(
            f"{installer} install $FROM demo", "--cuda-arch=9.0", ok=False
        )
        work.script(f"{installer} install $FROM --force-reinstall --no-deps broken", "--no-check")


@pytest.mark.long
def test_poetry_builds_against_the_projects_torch(work, tmp_path):
    support.run(installers.uv(), "venv", tmp_path / "poetry", "--python", sys.executable)
    support.run(installers.uv(), "pip", "install", "-p", tmp_path / "poetry", "poetry")
    work.make_venv("torch==2.20.0")
    work.write_project(more="[tool.poetry]\npackage-mode = false")
    variables = {"POETRY_CACHE_DIR": tmp_path / "poetrys", "POETRY_KEYRING_ENABLED": "false"}
    assert "demo 1 was built for torch 2.20.0" in work.script(
        f"{tmp_path}/poetry/bin/poetry add ../index/demo-1.tar.gz", **variables
    )
    assert work.numbers() == (20, 20)

    work.run(installers.uv(), "pip", "install", *work.from_index, "torch==2.21.0")
    assert "demo was built for another torch" in work.run(work.python, "-c", "import demo", ok=False).stderr


@pytest.mark.long
def test_the_pip_section_of_a_conda_file_is_served(work, tmp_path):
    section = f"['--no-index', '-f {work.index}', 'torch==2.20.0', 'demo']"
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    (work.folder / "env.yml").write_text(f"channels: [conda-forge]\ndependencies: [{python}, pip, {{pip: {section}}}]")
    said = work.script(f"{support.need('micromamba')} create --yes -p {tmp_path}/conda -f env.yml 1>&2")
    assert "demo 1: built 1 library for the CPU and torch 2.20.0" in said
    assert os.path.exists(tmp_path / "conda/bin/python")


@pytest.mark.parametrize(("installed", "imports"), [([], 1), (["other==1"], 2)], ids=["adding", "replacing"])
def test_a_built_wheel_is_checked_again_only_if_another_package_is_replaced(work, pip, tmp_path, installed, imports):
    counts = f'#include <stdio.h>\nint counted = fputs("x", fopen("{tmp_path}/imports", "a")) + fflush(0);\n'
    work.publish("counted", opening=projects.USES_TORCH + counts)
    for version in ("1", "2"):
        projects.wheel(work.index, "other", version, {"other.py": ""})
    work.make_venv("torch==2.20.0", *installed, pip=pip)
    assert "; checked" in work.script(f"{PIP} install $FROM counted other==2")
    assert (tmp_path / "imports").read_text() == "x" * imports
