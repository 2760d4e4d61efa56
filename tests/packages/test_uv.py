"""`opbuild uv`, with the real uv and made-up torches."""

import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from opbuild.packages.uv.command import UvCommand
from tests import installers, projects, support
from tests.installers import uv

slow = pytest.mark.slow


def forget_all(work):
    shutil.rmtree(work.folder / ".venv")
    shutil.rmtree(work.variables["UV_CACHE_DIR"])


def test_add_builds_against_the_projects_torch_and_then_nothing_is_built(work):
    work.write_project("torch==2.20.0")
    said = work.uv("add", "demo")
    assert re.search(r"opbuild: demo 1: built 1 library for the CPU and torch 2.20.0, in .*/.venv; checked\n$", said)
    assert (work.numbers(), work.builds()) == ((20, 20), ["demo 20"])
    work.run(uv(), "run", "python", "-c", "import demo")
    assert "opbuild" not in work.uv("sync")
    assert work.builds() == []


@slow
def test_the_files_come_out_as_uv_writes_them(work, tmp_path):
    work.write_project("torch==2.20.0")
    shutil.copytree(work.folder, plain := tmp_path / "plain")
    work.uv("add", "demo")
    work.run(uv(), "sync", cwd=plain, UV_CACHE_DIR=tmp_path / "other")
    work.run(uv(), "add", "demo", "--no-build-isolation", cwd=plain, UV_CACHE_DIR=tmp_path / "other")
    for name in ("pyproject.toml", "uv.lock"):
        assert (work.folder / name).read_text() == (plain / name).read_text()


@slow
@pytest.mark.parametrize(
    "words", [["sync", "--locked"], ["sync", "--no-cache"], ["run", "python", "-c", "import demo"]]
)
def test_a_fresh_clone_with_a_cold_cache_gets_the_locked_torch(work, words):
    work.write_project("torch<2.21", "demo")
    work.uv("lock")
    assert not (work.folder / ".venv").exists()
    work.write_project("torch", "demo")
    work.uv("sync")
    forget_all(work)
    work.builds()
    assert "demo 1: built 1 library" in work.uv(*words)
    assert (work.numbers(), work.builds()) == ((20, 20), ["demo 20"])


@slow
@pytest.mark.parametrize("is_made_anew", [False, True])
@pytest.mark.parametrize("kind", ["archive", "folder"])
def test_after_a_change_of_torch_it_is_built_again_in_uvs_cache_too(work, tmp_path, kind, is_made_anew):
    demo = "demo" if kind == "archive" else f"demo @ {installers.source(tmp_path / 'local').as_uri()}"
    work.write_project("torch==2.20.0", demo)
    work.uv("sync")
    if is_made_anew:
        shutil.rmtree(work.folder / ".venv")
    assert "demo was built for torch 2.20.0, so it is built again" in work.uv("add", "torch==2.21.0")
    assert (work.numbers(), work.builds()) == ((21, 21), ["demo 20", "demo 21"])
    shutil.rmtree(work.folder / ".venv")
    work.run(uv(), "sync")
    assert (work.numbers(), work.builds()) == ((21, 21), [])


@slow
def test_a_wheel_that_plain_uv_has_cached_is_built_again(work):
    work.publish("declares", to_build=["torch"])
    work.write_project("torch==2.20.0", "declares")
    work.run(uv(), "sync")
    assert work.numbers("declares") == (20, 21)
    shutil.rmtree(work.folder / ".venv")
    said = work.uv("sync")
    assert "declares does not say which torch it was built for" in said
    assert "has fetched torch 2.21.0 to build; it gets torch 2.20.0 instead" in said
    assert work.numbers("declares") == (20, 20)


@slow
@pytest.mark.parametrize(("extra", "minor"), [("old", 20), ("new", 21)])
def test_an_extra_chooses_the_torch(work, extra, minor):
    work.write_project("demo", more="[project.optional-dependencies]\nold = ['torch==2.20.0']\nnew = ['torch==2.21.0']")
    with open(work.folder / "pyproject.toml", "a") as file:
        file.write("conflicts = [[{extra = 'old'}, {extra = 'new'}]]")
    work.uv("sync", "--extra", extra)
    assert (work.numbers(), work.builds()) == ((minor, minor), [f"demo {minor}"])


@slow
def test_a_build_that_cannot_load_changes_nothing(work):
    work.publish("broken", opening=projects.FROM_ANOTHER_TORCH)
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync")
    before = projects.files_in(work.folder)
    said = work.uv("add", "broken", "torch==2.21.0", ok=False)
    assert said.split("\nopbuild: ")[-1].startswith("broken 1 was built, but cannot run here")
    assert projects.files_in(work.folder) == before
    work.uv("add", "broken", "--no-check")
    assert (work.packages / "broken").exists()


@slow
def test_a_ready_wheel_that_cannot_load_is_reported_with_a_mend_that_works(work, broken):
    projects.package_wheel(work.index, {"op.so": broken})
    work.write_project("torch==2.20.0", "demo")
    said = work.uv("sync", ok=False)
    assert "demo 1 was built for another torch" in said
    work.uv("sync", *re.search("`(--no-binary.*)`", said)[1].split())
    assert work.numbers() == (20, 20)


@slow
def test_a_package_that_wants_no_torch_stays_isolated(work, tmp_path):
    wheel = projects.wheel(tmp_path / "plain", "plain", "1", {"plain.py": ""})
    check = "import importlib.util; assert not importlib.util.find_spec('torchs_need')"
    projects.sdist(projects.source_of(wheel, tmp_path / "source", before=check), work.index, "plain")
    work.write_project("torch==2.20.0")
    work.uv("sync")
    assert "opbuild" not in work.uv("add", "plain")


@slow
def test_with_no_torch_in_the_project_it_says_so(work):
    work.write_project()
    assert "name torch among your own requirements" in work.uv("add", "demo", ok=False).split("\nopbuild: ")[-1]


@slow
@pytest.mark.parametrize("installed", [[], ["torch==2.21.0"]], ids=["no torch", "another torch"])
@pytest.mark.parametrize("way", ["typed", "file", "pipe", "pip sync"])
def test_uv_pip_builds_against_the_torch_that_the_user_names(work, installed, way):
    work.make_venv(*installed)
    (work.folder / "in").mkdir()
    (work.folder / "in/torch.txt").write_text("\ufefftorch == 2.20.0 \\\r\n  # ours\r\n")
    (work.folder / "in/all.txt").write_text("--no-index\n-f ../../index\n-r torch.txt\ndemo\n")
    words = {
        "typed": "install $FROM demo torch==2.20.0",
        "file": "install --requirement in/all.txt",
        "pipe": "install $FROM -r <(echo demo) -r - <<<torch==2.20.0",
        "pip sync": "sync in/all.txt",
    }
    assert "this command asks for torch 2.20.0, so the builds get that" in work.script(f"uv pip {words[way]}")
    assert (work.numbers(), work.builds()) == ((20, 20), ["demo 20"])


@slow
def test_a_mere_dependency_never_replaces_torch_under_uv_pip(work):
    work.make_venv("torch==2.20.0")
    projects.wheel(work.index, "needy", "1", {"needy.py": ""}, requires=["torch>=2.21"])
    before = projects.files_in(work.folder)
    message = work.uv("pip", "install", *work.from_index, "needy", ok=False).split("\nopbuild: ")[-1]
    assert re.search(r"(?s)never replaced unasked.*needy.*torch>=2.21", message)
    assert projects.files_in(work.folder) == before

    work.publish("modest", requires=["torch"])
    (work.index / f"torch-2.20.0-{installers.PLATFORM}.whl").unlink()  # as if it came from another index
    work.uv("pip", "install", *work.from_index, "-U", "modest")
    assert work.numbers("modest") == (20, 20)


@slow
@pytest.mark.parametrize("option", ["--reinstall", "--upgrade"])
def test_a_torch_from_a_wheel_file_does_not_give_way_to_the_indexs_of_the_same_version(work, tmp_path, option):
    work.make_venv(shutil.copy(next(work.index.glob("torch-2.21*")), tmp_path))
    projects.wheel(work.index, "modest", "1", {"modest.py": ""}, requires=["torch"])
    work.uv("pip", "install", *work.from_index, option, "modest")
    assert (work.packages / "torch-2.21.0.dist-info/direct_url.json").exists()


@slow
def test_a_relative_directory_is_entered_once(work):
    work.write_project("torch==2.20.0", "demo")
    work.uv("--directory", work.folder.name, "sync", cwd=work.folder.parent)
    assert work.numbers() == (20, 20)


@slow
def test_a_stale_package_that_the_command_does_not_install_is_not_said_to_be_built(work):
    work.make_venv("torch==2.20.0")
    work.uv("pip", "install", *work.from_index, "demo")
    said = work.uv("pip", "install", *work.from_index, "torch==2.21.0", ok=False)
    assert "demo was built for torch 2.20.0, and this command does not install it" in said
    assert "fix     run `opbuild doctor --installed --fix`" in said
    assert ("built again" in said, work.builds()) == (False, ["demo 20"])


@slow
@pytest.mark.parametrize("option", ["--target", "--prefix"])
def test_another_folder_gets_no_cached_wheel_for_another_torch(work, option):
    work.make_venv("torch==2.20.0")
    work.uv("pip", "install", *work.from_index, "--target=first", "demo")
    work.run(uv(), "pip", "install", *work.from_index, "torch==2.21.0")
    assert work.uv("pip", "install", *work.from_index, option, "second", "demo").endswith("; checked\n")
    assert work.builds() == ["demo 20", "demo 21"]


@slow
def test_uv_run_reinstalls_once(work, tmp_path):
    work.write_project("torch==2.20.0", f"demo @ {installers.source(tmp_path / 'local').as_uri()}")
    work.uv("run", "--reinstall-package=demo", "true")
    assert work.builds() == ["demo 20"]


@slow
@pytest.mark.parametrize("has_a_cached_wheel", [False, True])
def test_a_script_gets_a_build_for_the_torch_that_it_declares(work, has_a_cached_wheel):
    if has_a_cached_wheel:
        work.write_project("torch==2.21.0", "demo")
        work.uv("sync")
    block = "# /// script\n# dependencies = ['torch==2.20.0', 'demo']\n# ///\n"
    (work.folder / "job.py").write_text(f"{block}import demo, sys\nprint(demo.number, *sys.argv[1:])", newline="\r\n")
    for builds in (["demo 20"], []):
        work.builds()
        assert work.opbuild("uv", "run", *work.from_index, "job.py", "--script").stdout == "20 --script\n"
        assert work.builds() == builds


def write_script(work, *dependencies, code="print('ran')"):
    (work.folder / "job.py").write_text(f"# /// script\n# dependencies = {list(dependencies)}\n# ///\n{code}\n")


@slow
@pytest.mark.parametrize("option", ["--active", "--isolated", "--no-sync"])
def test_no_option_leaves_a_script_with_a_cached_wheel_for_another_torch(work, option):
    work.write_project("torch==2.21.0", "demo")
    work.uv("sync")
    write_script(work, "torch==2.20.0", "demo", code="import demo; assert demo.number == 20")
    work.uv("run", *work.from_index, option, "job.py", VIRTUAL_ENV=work.folder / ".venv")


@slow
def test_a_script_runs_with_options_that_uv_sync_lacks(work):
    write_script(work, "torchs-need")
    options = ("--show-resolution", "--max-recursion-depth=5", "--inexact", "--no-project", "--no-check")
    assert work.opbuild("uv", "run", *work.from_index, *options, "job.py").stdout == "ran\n"


@slow
def test_the_oldest_uv_runs_a_script_that_has_no_lock_under_locked(work, tmp_path):
    work.variables["PATH"] = path_with_uv("0.10.0", work, tmp_path / "old")
    write_script(work, "torchs-need")
    for options, variables in ((["--locked"], {}), ([], {"UV_FROZEN": 1})):
        assert work.opbuild("uv", "run", *work.from_index, *options, "job.py", **variables).stdout == "ran\n"


@slow
def test_a_script_that_only_mentions_the_block_runs_in_its_project(work):
    work.write_project("torch==2.20.0", "demo")
    (work.folder / "job.py").write_text("import demo; print('# /// script')\n# /// script\n# ///\n")
    assert work.uv("run", "job.py").endswith("; checked\n")


@slow
@pytest.mark.parametrize(("options", "variables"), [(["--reinstall"], {}), ([], {"UV_NO_CACHE": 1})])
def test_a_scripts_package_is_built_once(work, tmp_path, options, variables):
    write_script(work, "torch==2.20.0", f"mine @ {installers.source(tmp_path / 'mine', 'mine').as_uri()}")
    work.uv("run", *work.from_index, *options, "job.py", **variables)
    assert work.builds() == ["mine 20"]


@slow
@pytest.mark.parametrize("uv_version", ["", "0.10.0"])
def test_a_scripts_lock_chooses_the_torch_of_its_builds(work, tmp_path, uv_version):
    if uv_version:
        work.variables["PATH"] = path_with_uv(uv_version, work, tmp_path / "old")
    for torch in ("torch<2.21", "torch"):
        write_script(work, torch, "demo")
        work.uv("lock", *work.from_index, "--script=job.py")
    work.uv("run", *work.from_index, "job.py")
    assert work.builds() == ["demo 20"]


@slow
def test_the_fix_for_a_stale_build_requirement_works(work):
    work.publish("above", to_build=["demo"], during="import demo")
    work.write_project("torch==2.20.0", "demo")
    work.uv("sync")
    work.write_project("torch==2.21.0", "demo", "above")
    assert "\n  fix     run `uv cache clean demo`" in work.uv("sync", ok=False)
    work.run(uv(), "cache", "clean", "demo")
    work.uv("sync")
    assert (work.numbers(), work.numbers("above")) == ((21, 21), (21, 21))


@slow
def test_a_stale_package_is_built_after_the_stale_package_that_its_build_imports(work):
    projects.wheel(work.index, "between", "1", {"between.py": "import demo"}, requires=["demo"])
    work.publish("above", requires=["between"], during="import between")
    work.write_project("torch==2.20.0", "between")
    work.uv("sync")
    work.uv("add", "above")
    work.uv("add", "torch==2.21.0")
    assert (work.numbers(), work.numbers("above")) == ((21, 21), (21, 21))


@slow
def test_adding_to_a_script_leaves_the_project_beside_it_alone(work):
    work.write_project("torch==2.20.0", "demo")
    work.uv("lock")
    (work.folder / "job.py").write_text("# /// script\n# dependencies = ['torch==2.20.0', 'demo']\n# ///\n")
    work.uv("sync", *work.from_index, "--script=job.py")
    work.uv("add", *work.from_index, "--script=job.py", "torchs-need")
    assert not (work.folder / ".venv").exists()


@slow
@pytest.mark.parametrize("names_torch", [True, False])
def test_a_folder_for_another_machine_gets_no_build_for_another_torch(work, names_torch):
    work.publish("modest", requires=["torch"])
    work.make_venv("torch==2.20.0")
    work.uv("pip", "install", *work.from_index, "modest")
    platform = f"--python-platform={os.uname().machine}-unknown-linux-gnu"
    words = ("pip", "install", *work.from_index, "--target=there", platform, "modest")
    if names_torch:
        work.uv(*words, "torch==2.21.0")
        assert work.builds() == ["modest 20", "modest 21"]
    else:
        assert "modest was built for torch 2.20.0\n  needed  torch 2.21.0" in work.uv(*words, ok=False)


@slow
@pytest.mark.parametrize("folder", [".", "member"])
def test_a_members_torch_comes_from_the_index_that_the_workspace_names(work, tmp_path, folder):
    (own := tmp_path / "own/torch").mkdir(parents=True)
    shutil.move(wheel := next(work.index.glob("torch-2.20*")), own)
    (own / "index.html").write_text(f'<a href="{wheel.name}">torch</a>')
    (work.folder / "member").mkdir()
    work.write_project("torch", "demo")
    member = (work.folder / "pyproject.toml").read_text().partition("[tool.uv]")[0].replace("'work'", "'member'")
    (work.folder / "member/pyproject.toml").write_text(member)
    (tmp_path / "empty").mkdir()
    (work.folder / "pyproject.toml").write_text(
        "[tool.uv]\nfind-links = ['../index']\nworkspace.members = ['member']\nsources.torch.index = 'own'\n"
        f"index = [{{name = 'own', url = '{own.parent}', explicit = true}}, {{url = '../empty', default = true}}]"
    )
    next(work.index.glob("torch-2.21*")).unlink()
    work.uv("sync", "--all-packages", cwd=work.folder / folder)
    assert work.numbers() == (20, 20)


@slow
def test_a_project_on_another_python_borrows_opbuild(work):
    work.run(uv(), "venv", "--python", installers.python_3_10())
    assert work.uv("pip", "install", *work.from_index, "torch==2.20.0", "demo", PYTHONPATH=support.ROOT).endswith(
        "checked\n"
    )


@slow
def test_uv_run_keeps_the_programs_words_streams_and_status(work):
    work.write_project()
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    command = [sys.executable, "-m", "opbuild", "uv", "run", "-q", "python", "-c", code, "--no-check", "--", "-h"]
    variables = support.environment(**work.variables)
    done = subprocess.run(command, env=variables, cwd=work.folder, input="line", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--no-check', '--', '-h'] line\n", "")


@slow
def test_a_real_setup_py_builds_under_uv_and_its_objects_are_kept(env, work, tmp_path):
    folder = projects.project(tmp_path / "a")
    work.run(
        sys.executable, "-m", "pip", "download", "-d", tmp_path / "tools", "setuptools", **dict.fromkeys(work.variables)
    )
    for each, count in ((env, 0), (projects.Environment(tmp_path / "second"), 1)):
        words = ("pip", "install", "--no-index", "-f", tmp_path / "tools", "-p", each.python, "--no-cache", folder)
        assert f"{count} of 1 objects from the cache" in work.uv(*words)
        assert each.number() == 1


def test_the_words_that_uv_gets_mean_what_the_typed_words_mean(tmp_path):
    options = ["-q", "-vv", "-U", "-Pa", "-P b", "-UPc", "-f=/x", "--find-links /y", "--no-deps", "-n", "--reinstall"]
    options += ["--python-version 3.12", "--exclude-newer=2020-01-01", "-C a=b", "-nC c=-d", "one", "two==2"]
    options += ["--config-settings e=f", "--constraint /dev/null", "--force-reinstall", "--trusted-host h"]
    choose = random.Random(0)
    for _ in range(30):
        typed = " ".join(["--no-config pip install", *choose.sample(options, 5), "last"]).split()
        ours = [*typed[:3], "--cuda-arch", "9.0", *typed[3:], "--no-check"]
        words = UvCommand(uv(), ours, {}, "/").words()
        theirs, mine = (
            support.run(uv(), "--show-settings", *each, ok=None, cwd=tmp_path) for each in (typed, words[1:])
        )
        assert theirs.returncode == mine.returncode
        assert len({re.sub(r"tv_n?sec: \d+", "", each.stdout) for each in (mine, theirs)}) == 1, typed


@pytest.mark.parametrize(
    "words", [["--version"], ["cache", "dir", "-q"], ["pip", "list", "--format", "json"], ["pip"], ["no"]]
)
def test_any_other_command_is_uvs_own(words):
    ours, theirs = support.cli("uv", *words, ok=None), support.run(uv(), *words, ok=None)
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


@slow
def test_a_script_that_imports_torch_by_a_detour_is_checked_with_that_torch(env, work, tmp_path):
    support.run(sys.executable, "-m", "pip", "download", "-d", work.index, "setuptools")
    (folder := tmp_path / "a/demo").mkdir(parents=True)
    (folder / "__init__.py").touch()  # it does not import its library, so the check opens that beside torch
    (folder.parent / "op.cpp").write_text(projects.module("op"))
    (folder.parent / "setup.py").write_text(
        "import importlib, setuptools\ntools = importlib.import_module('torch.utils.cpp_extension')\n"
        "setuptools.setup(name='demo', version='1', packages=['demo'], cmdclass={'build_ext': tools.BuildExtension},\n"
        "    ext_modules=[tools.CppExtension('demo.op', ['op.cpp'])])"
    )
    assert work.uv("pip", "install", *work.from_index, "-p", env.python, folder.parent).endswith("; checked\n")


def path_with_uv(version, work, folder):
    support.run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, f"uv=={version}")
    return f"{folder}/bin:{work.variables['PATH']}"


@slow
def test_the_oldest_uv_builds_and_builds_again(work, tmp_path):
    work.variables["PATH"] = path_with_uv("0.10.0", work, tmp_path / "old")
    work.write_project("torch==2.20.0")
    assert work.uv("add", "demo").endswith("; checked\n")
    work.uv("add", "torch==2.21.0")
    assert work.numbers() == (21, 21)
    work.uv("pip", "install", *work.from_index, "torch==2.20.0", "demo")
    assert work.numbers() == (20, 20)


@slow
def test_an_older_uv_is_refused_or_left_to_itself(work, tmp_path):
    work.variables["PATH"] = path_with_uv("0.8.0", work, tmp_path / "old")
    work.write_project("torch==2.20.0")
    assert "needed  uv 0.10 or later" in work.uv("sync", ok=False)
    assert "uv 0.8.0 runs by itself" in work.script("uv sync")
