"""The launcher in front of commands as any build system writes them, held against the bare compiler."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import threading

import pytest

from opbuild.base.system import tools
from opbuild.cache.deps import lists
from opbuild.cache.objects import launcher
from opbuild.cache.objects.command import take_apart
from opbuild.cache.objects.server import Server, answer_launchers, launcher_command, referral
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store import places
from opbuild.toolchain.chosen import Toolchain
from tests import support

SOURCE = '#include "a b.h"\n#include <stddef.h>\n#warning heard\nsize_t value = V;\n'


@pytest.fixture
def project(tmp_path):
    for folder in ("src", "include $x", "out/deep"):
        (tmp_path / "project" / folder).mkdir(parents=True)
    (tmp_path / "project/src/k.cpp").write_text(SOURCE)
    (tmp_path / "project/include $x/a b.h").write_text("#define V 1")
    return tmp_path / "project"


@pytest.fixture
def server(cache, tmp_path, monkeypatch):
    """A server in this process, in a folder whose path is too long for a socket's address."""
    (folder := tmp_path / ("long" * 30)).joinpath("scratch").mkdir(parents=True)
    monkeypatch.chdir(folder)
    serving = Server(Workspace(folder, "any", Toolchain(()), places.writable()))
    with serving.serving(2):
        yield serving


def launch(server, *words, cwd, **variables):
    return support.run(*launcher_command(server.workspace.folder), *words, cwd=cwd, ok=None, **variables)


def random_compile(choose, project):
    """Returns a working directory and a command. Its parts come in any order and in any of their spellings."""
    cwd = choose.choice([project, project / "out", project / "out/deep"])
    spell = choose.choice([str, lambda path: os.path.relpath(path, cwd)])
    (cwd / "flags.rsp").write_text(f"'-I{spell(project / 'include $x')}'")
    depfiles = [
        [],
        ["-MD"],
        ["-MMD", "-MP"],
        ["-MD", "-MF", "k.deps"],
        ["-MD", "-MT", "a b", "-MQ", "$c", "-MF", "x.d"],
    ]
    parts = [
        ["-c"],
        [spell(project / "src/k.cpp")],
        choose.choice([[], ["-o", "k.cpp.o"], ["-omine.o"], ["-o", spell(project / "out/far.o")]]),
        choose.choice([["-I", spell(project / "include $x")], [f"-I{spell(project / 'include $x')}"], ["@flags.rsp"]]),
        choose.choice([["-O1"], ["-DNAME=k.cpp"], ["-fPIC"]]),
        choose.choice(depfiles),
    ]
    choose.shuffle(parts)
    return cwd, [support.need("g++"), *(word for part in parts for word in part)]


def take_outputs(project, cwd):
    """Removes and returns all that a compile has written. A depfile gives its targets and the files that it lists."""
    found = {}
    for path in sorted(project.rglob("*")):
        if path.suffix == ".o":
            found[path] = path.read_bytes()
        elif path.suffix in (".d", ".deps"):
            text = path.read_text()
            listed = {os.path.realpath(cwd / name) for name in lists.listed_in_depfile(text)}
            own = {name for name in listed if name.startswith(str(project))}
            found[path] = (sorted(text.partition(":")[0].split()), own, "b.h:\n" in text)
        else:
            continue
        path.unlink()
    return found


@pytest.mark.parametrize("seed", range(25))
def test_a_compile_and_its_hit_leave_what_the_compiler_would(server, project, seed):
    cwd, words = random_compile(random.Random(seed), project)
    printed = support.run(*words, cwd=cwd).stderr
    expected = take_outputs(project, cwd)
    for is_a_hit in (False, True):
        server.results.clear()
        done = launch(server, *words, cwd=cwd)
        assert (done.returncode, take_outputs(project, cwd)) == (0, expected), words
        assert [result.was_reused for result in server.results.values()] == [is_a_hit]
        assert done.stderr == printed != ""


def test_a_failure_gives_the_compilers_output_and_status_and_stops_no_later_command(server, project):
    compiler = support.wrapper(
        project, first='case "$*" in *BAD*k.cpp*) echo "k.cpp:1:1: error: no" >&2; exit 7;; esac'
    )
    words = (compiler, "-Iinclude $x", "-c", "src/k.cpp")
    done = launch(server, words[0], "-DBAD", *words[1:], cwd=project)
    assert (done.returncode, done.stderr) == (7, "k.cpp:1:1: error: no\n")
    assert launch(server, *words, cwd=project).returncode == 0


@pytest.mark.parametrize("flags", ["--version", "-E -P src/k.cpp", "-fsyntax-only -c src/k.cpp", "-c src/none.cpp"])
def test_any_other_command_runs_as_it_is(server, project, flags):
    words = (support.need("g++"), "-Iinclude $x", *flags.split())
    bare, done = support.run(*words, cwd=project, ok=None), launch(server, *words, cwd=project)
    assert (done.returncode, done.stdout, done.stderr) == (bare.returncode, bare.stdout, bare.stderr)
    assert not server.results


@pytest.mark.parametrize("flag", ["-omine.obj", "--output=mine.obj"])
def test_an_output_in_a_rare_spelling_is_written_where_the_caller_asked(server, project, flag):
    assert launch(server, support.need("g++"), "-Iinclude $x", "-c", "src/k.cpp", flag, cwd=project).returncode == 0
    assert [path.name for path in project.glob("*.o*")] == ["mine.obj"]


@pytest.mark.parametrize("flags", ["-I", "-o", "-MD -MF", "-MD -MT"])
def test_a_last_option_without_its_value_gets_the_compilers_own_error(server, project, flags):
    words = (support.need("g++"), "-Iinclude $x", "-c", "src/k.cpp", *flags.split())
    bare, done = support.run(*words, cwd=project, ok=None), launch(server, *words, cwd=project)
    assert (done.returncode, done.stderr) == (bare.returncode, bare.stderr)


def test_a_caller_with_other_variables_gets_the_object_that_those_give(server, project):
    for number in (2, 3):
        (folder := project / f"version{number}").mkdir()
        (folder / "a b.h").write_text(f"#define V {number}")
        support.run("g++", "-c", "src/k.cpp", "-o", "expected.o", cwd=project, CPATH=folder)
        assert launch(server, "g++", "-c", "src/k.cpp", cwd=project, CPATH=folder).returncode == 0
        assert (project / "k.o").read_bytes() == (project / "expected.o").read_bytes()


def test_ninja_builds_again_after_an_edit_of_a_header_that_only_a_hit_has_listed(server, project):
    in_front = subprocess.list2cmdline(launcher_command(server.workspace.folder))
    rule = f"command = {in_front} g++ '-Iinclude $$x' -MD -MT $out -MF $out.d -o $out -c $in"
    text = f"rule cxx\n  {rule}\n  depfile = $out.d\n  deps = gcc\nbuild out/k.o: cxx src/k.cpp\n"
    (project / "build.ninja").write_text(text)

    def was_reused():
        server.results.clear()
        support.run(tools.ninja(), cwd=project)
        return [result.was_reused for result in server.results.values()]

    assert was_reused() == [False]
    shutil.rmtree(project / "out")
    with contextlib.suppress(FileNotFoundError):
        (project / ".ninja_deps").unlink()
    assert [was_reused(), was_reused()] == [[True], []]
    (project / "include $x/a b.h").write_text("#define V 2")
    assert was_reused() == [False]


def test_a_referred_launcher_runs_the_new_words_with_the_new_variables(server, project, tmp_path):
    def refer(cwd, words, variables):
        return referral(server.workspace.folder, (*words, "-Iinclude $x"), {**variables, "ADDED": "yes"})

    (tmp_path / "first/scratch").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"../first/{launcher.SOCKET}")
        listener.listen()
        threading.Thread(target=answer_launchers, args=(listener, refer), daemon=True).start()
        in_front = launcher_command(tmp_path / "first")
        support.run(*in_front, "g++", "-c", "src/k.cpp", cwd=project)
        assert list(server.results) == ["k.o"]
        assert support.run(*in_front, "sh", "-c", 'echo "$ADDED $0"', cwd=project).stdout == "yes -Iinclude $x\n"
        listener.shutdown(socket.SHUT_RDWR)


def test_an_equals_sign_within_an_options_name_names_no_depfile(project):
    words = ("nvcc", "-Xcompiler=-MMD", "-MD", "-c", "src/k.cpp", "-o", "k.o")
    assert take_apart(words, project).depfile.path == "k.d"


@pytest.mark.slow
def test_cmake_takes_the_launcher_as_it_is(server, project):
    lists_file = "cmake_minimum_required(VERSION 3.20)\nproject(k CXX)\nadd_library(k src/k.cpp)\n"
    (project / "CMakeLists.txt").write_text(f"{lists_file}target_include_directories(k PRIVATE headers)\n")
    (project / "include $x").rename(project / "headers")
    in_front = ";".join(launcher_command(server.workspace.folder))

    def was_reused(*arguments):
        server.results.clear()
        support.run(support.need("cmake"), *arguments, cwd=project)
        return [result.was_reused for result in server.results.values()]

    was_reused(
        "-B", "made", "-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools.ninja()}", f"-DCMAKE_CXX_COMPILER_LAUNCHER={in_front}"
    )
    assert was_reused("--build", "made") == [False]
    assert was_reused("--build", "made", "--clean-first") == [True]
    assert was_reused("--build", "made") == []
    (project / "headers/a b.h").write_text("#define V 2")
    assert was_reused("--build", "made") == [False]
