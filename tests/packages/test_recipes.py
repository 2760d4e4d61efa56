"""The commands of docs/recipes.md, with made-up packages in the place of the real ones."""

import re
import shlex
import shutil
import sys

import pytest

from tests import installers, projects, support

pytestmark = pytest.mark.slow

MADE_UP = {"chamferdist": "demo", "2.9.1": "2.22.0", "2.10.0": "2.23.0"}
BORROWS = "import sys; sys.modules['opbuild_site'].call('cli.main', 'run', *sys.argv[1:])"


def recipe(heading):
    text = (support.ROOT / "docs/recipes.md").read_text().partition(f"## {heading}\n")[2]
    block = re.search(r"(?s)```\w+\n(.*?)```", text)[1]
    return re.sub("|".join(map(re.escape, MADE_UP)), lambda name: MADE_UP[name[0]], block)


@pytest.fixture
def shell(work, tmp_path):
    """Runs shell text with `opbuild` on PATH: as a tool, or as if it were installed in the workplace's venv."""
    for minor in (22, 23):
        installers.torch_wheel(work.index, minor, cuda="13.0")
    (work.folder / "train.py").write_text("import demo")

    def run(text, *, is_in_venv=False):
        inner = ["run", "--", str(work.python), "-c", BORROWS] if is_in_venv else []
        support.script(tmp_path / "bin/opbuild", f'exec {shlex.join([sys.executable, "-m", "opbuild", *inner])} "$@"')
        variables = {
            "PATH": f"{tmp_path}/bin:{work.variables['PATH']}",
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": work.index,
        }
        return work.run("bash", "-ec", text, **variables).stderr

    return run


def test_a_uv_project(work, shell):
    work.write_project()
    shell(recipe("A uv project"))
    assert (work.numbers(), work.builds()) == ((23, 23), ["demo 22", "demo 23"])


def test_a_setup_script(work, shell):
    script = f"{sys.executable} -m venv .venv\nsource .venv/bin/activate\npip install torch==2.22.0\npip install demo\n"
    (work.folder / "setup.sh").write_text(script)
    assert "; checked" in shell(recipe("A setup script"))
    assert work.numbers() == (22, 22)


def test_a_dockerfile_in_two_stages(work, shell, tmp_path):
    projects.fetch_pip("newest pip", tmp_path / "pip")
    (work.folder / "requirements.txt").write_text("demo")
    for stage in recipe("A Dockerfile in two stages").split("FROM ")[1:]:
        shutil.rmtree(work.folder / ".venv", ignore_errors=True)
        work.make_venv("torch==2.22.0", pip=tmp_path / "pip")
        shell("\n".join(re.findall(r"(?m)^RUN (?:--mount\S+ )?(.*)", stage)), is_in_venv=True)
    assert (work.numbers(), work.builds()) == ((22, 22), ["demo 22"])


def test_ci(work, shell):
    work.write_project("torch==2.22.0", "demo")
    work.uv("lock")
    shell("\n".join(re.findall(r"(?m)^- run: (.*)", recipe("CI"))))
    assert (work.numbers(), work.builds()) == ((22, 22), ["demo 22"])
