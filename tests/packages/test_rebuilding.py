"""`opbuild doctor --installed --fix`, after an upgrade of a made-up torch."""

import json
import shutil

import pytest

from opbuild.packages import project
from tests import installers, projects, support

pytestmark = pytest.mark.slow

PIP = ".venv/bin/python -m pip"
ONLY_FOR_20 = "namespace at { void only_20(); }\nvoid use() { at::only_20(); }\n"


@pytest.fixture
def home(work, shared, tmp_path):
    """A workplace with torch 2.20, whose default index has a stranger's package under the name of the user's own."""
    pip = support.made_once(shared / "newest pip", lambda folder: projects.fetch_pip("newest pip", folder))
    work.make_venv("torch==2.20.0", pip=pip)
    projects.wheel(public := tmp_path / "public", "demo", "1", {"demo.py": "number = 666"})
    work.variables |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": None}
    work.with_the_stranger = {"PIP_FIND_LINKS": public, "UV_FIND_LINKS": public}
    return work


def upgrade_and_fix(work, *options, **more):
    work.run(installers.uv(), "pip", "install", *work.from_index, "torch==2.21.0")
    work.builds()
    borrow = "import sys; sys.modules['opbuild_site'].call('cli.main', 'run', *sys.argv[1:])"
    words = ("run", "--", work.python, "-c", borrow, "doctor", "--installed", "--fix", "--json", *options)
    done = work.opbuild(*words, **work.with_the_stranger, **more)
    return done.stderr, {each["name"]: each for each in json.loads(done.stdout)["packages"]}


WAYS = {
    "index": f"{PIP} install $FROM demo",
    "folder": f"{PIP} install ../sources/demo",
    "archive": f"{PIP} install ../index/demo-1.tar.gz",
    "git": "git -C ../sources/demo init -q; git -C ../sources/demo add .; "
    "git -C ../sources/demo -c user.name=a -c user.email=a@example.com commit -qm a; "
    f"{PIP} install git+file://$(realpath ../sources/demo)",
    "wheel file": f"{PIP} wheel $FROM -w wheels demo; {PIP} install wheels/*.whl",
    "uv pip": "uv pip install $FROM demo",
    "uv project": "uv add demo",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_stamped_package_is_built_again_from_where_it_came(home, way):
    home.write_project("torch==2.20.0")
    if way != "uv project":
        (home.folder / "pyproject.toml").unlink()
    home.script(WAYS[way])
    was_direct = bool(list(home.packages.glob("demo-*/direct_url.json")))
    _, found = upgrade_and_fix(home)
    assert (found["demo"]["status"], home.numbers(), home.builds()) == ("loads", (21, 21), ["demo 21"])
    assert bool(list(home.packages.glob("demo-*/direct_url.json"))) == (was_direct and way != "wheel file")


@pytest.mark.parametrize("words", ["$FROM ../sources/demo", "demo"], ids=["folder", "index in a settings file"])
def test_what_uv_has_built_is_fixed_without_pip_and_with_uvs_settings(work, tmp_path, words):
    work.make_venv("torch==2.20.0")
    (tmp_path / "own.toml").write_text(f"no-index = true\nfind-links = ['{work.index}']")
    work.script(f"uv pip install {words}", UV_CONFIG_FILE=tmp_path / "own.toml")
    work.with_the_stranger = {"UV_OFFLINE": 1}
    upgrade_and_fix(work)
    assert work.numbers() == (21, 21)


def test_the_doctor_of_a_tool_checks_the_users_environment(work, tmp_path):
    work.make_venv("torch==2.20.0")
    work.uv("pip", "install", *work.from_index, "demo")
    (tool := projects.Environment(tmp_path / "tool", without=["torch"])).folder.joinpath("venv/uv-receipt.toml").touch()
    report = json.loads(work.run(tool.python, "-m", "opbuild", "doctor", "--installed", "--json").stdout)
    assert (report["torch"], [each["name"] for each in report["packages"]]) == ("2.20.0", ["demo"])


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_package_that_plain_pip_has_built_is_fixed_only_if_its_source_is_known(home, is_cached):
    shutil.rmtree(home.index.parent / "sources/demo")
    home.publish("demo", opening=ONLY_FOR_20)
    home.run(home.python, "-m", "pip", "install", "--no-build-isolation", *home.from_index, "demo")
    shutil.rmtree(home.index.parent / "sources/demo")
    home.publish("demo")
    if not is_cached:
        shutil.rmtree(home.variables["PIP_CACHE_DIR"])
    said, found = upgrade_and_fix(home, ok=is_cached)
    assert found["demo"]["status"] == ("loads" if is_cached else "BROKEN")
    assert ("demo 1 is left as it is" in said, home.builds()) == (not is_cached, ["demo 21"] * is_cached)
    assert not (home.packages / "demo.py").exists()


def test_a_wheel_file_with_no_known_source_is_never_sought_by_name(home, broken):
    home.run(home.python, "-m", "pip", "install", projects.package_wheel(home.folder / "wheels", {"op.so": broken}))
    _, found = upgrade_and_fix(home, ok=False)
    assert found["demo"]["fix"].endswith("--no-deps ITS_SOURCE")
    assert not (home.packages / "demo.py").exists()


def test_a_source_that_does_not_suit_the_new_torch_leaves_the_package_in_place(home):
    home.publish("picky", opening=ONLY_FOR_20)
    home.script(f"{PIP} install $FROM picky demo")
    said, found = upgrade_and_fix(home, ok=False)
    assert "picky 1 was built, but cannot run here" in said
    assert (found["picky"]["status"], found["demo"]["status"]) == ("BROKEN", "loads")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("https://user:secret@host/a@b/x.tar.gz?token=1#sha256=2", "https://host/a@b/x.tar.gz#sha256=2"),
        ("--index=mine=https://token@host/simple", "--index=mine=https://host/simple"),
        ("https://a:b@one/simple https://c:d@two/simple", "https://one/simple https://two/simple"),
        ("git+ssh://git@host/x.git@main", "git+ssh://git@host/x.git@main"),
    ],
)
def test_a_stamp_keeps_no_secret(text, kept):
    assert project.without_secrets(text) == kept


@pytest.mark.parametrize("option", ["--fix", "--cuda-arch=9.0"])
def test_its_options_need_installed(option):
    assert "add --installed" in support.cli("doctor", option, ok=False).stderr
