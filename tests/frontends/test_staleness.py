"""Whatever a build read decides whether its entry is current. The ops use only Python.h, so they build quickly."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest

import opbuild
from opbuild.cache.deps import lists
from opbuild.jit.loading import loader
from tests import support
from tests.support import need, python

# How each file comes to be read. The op's number has one digit from each.
WAYS = {
    "beside.h": "in the source's folder",
    "include/by_flag.h": "through include_paths",
    "include/deep/nested.h": "by another header, relative to that",
    "impl.cpp": "named by a macro",
    "quoted/it's #1.h": "through -iquote, under an odd name",
    "system/as_system.h": "through -isystem",
    "cpath/by_variable.h": "through CPATH",
    "forced/first.h": "by -include",
    "second.cpp": "as a source",
    "lib/libf.a": "by -L and -l",
    "object.o": "by its path",
}
MAIN = """
#include "beside.h"
#include <by_flag.h>
#include IMPL
#include "it's #1.h"
#include <as_system.h>
#include <by_variable.h>
#if __has_include("optional.h")
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
extern const long v8, v9, v10;
static long digits() {
  const long each[] = {v0, v1, v2, v3, v4, v5, v6, v7, v8, v9, v10, FLAG, OPTIONAL};
  long number = 1;
  for (const long digit : each) number = 10 * number + digit;
  return number;
}
"""


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.digits = folder, monkeypatch, dict.fromkeys([*WAYS, "flag", "optional"], 0)
        for name in WAYS:
            self.set(name, 0)
        (folder / "main.cpp").write_text(MAIN + support.c_module("digits", "digits()"))
        monkeypatch.setenv("CPATH", str(folder / "cpath"))

    def set(self, name, digit):
        self.digits[name] = digit
        if name == "optional":
            (self.folder / "optional.h").touch() if digit else (self.folder / "optional.h").unlink(missing_ok=True)
        elif name != "flag":
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            place = list(WAYS).index(name)
            text = f"{'extern' if place >= 8 else 'static'} const long v{place} = {digit};\n"
            if path.suffix in (".a", ".o"):
                (scratch := self.folder / "made.cpp").write_text(text)
                support.run(need("g++"), "-fPIC", "-c", scratch, "-o", path.with_suffix(".o"))
                if path.suffix == ".a":
                    support.run(need("ar"), "rc", path, path.with_suffix(".o"))
            else:
                path.write_text(text + ('#include "deep/nested.h"\n' if "by_flag" in name else ""))

    def move(self, folder):
        self.folder = self.folder.rename(folder)
        self.monkeypatch.setenv("CPATH", str(folder / "cpath"))

    def source_of_builder(self):
        at = self.folder
        flags = [
            '-DIMPL="impl.cpp"',
            f"-iquote{at}/quoted",
            "-isystem",
            f"{at}/system",
            f"-DFLAG={self.digits['flag']}",
        ]
        return (
            "import opbuild\nclass Builder(opbuild.OpBuilder):\n    NAME = 'digits'\n"
            f"    def sources(self): return {[f'{at}/main.cpp', f'{at}/second.cpp']}\n"
            f"    def include_paths(self): return {[f'{at}/include']}\n"
            f"    def cxx_args(self): return {[*flags, '-include', f'{at}/forced/first.h']}\n"
            f"    def extra_ldflags(self): return {[f'-L{at}/lib', '-lf', f'{at}/object.o']}\n"
        )

    def load(self):
        exec(self.source_of_builder(), names := {})
        return names["Builder"]().load().number

    def load_elsewhere(self, **options):
        return python(f"{self.source_of_builder()}print(Builder().load().number)", **options)

    def prebuild(self, *options):
        (self.folder / "mine.py").write_text(self.source_of_builder())
        return support.cli_json("prebuild", "mine:Builder", *options, cwd=self.folder, PYTHONDONTWRITEBYTECODE=1)[
            "ops"
        ][0]

    @property
    def expected(self):
        return int("1" + "".join(map(str, self.digits.values())))


@pytest.fixture
def project(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(loader, "_versions", {})  # each test starts as a new process would
    return Project(tmp_path / "project", monkeypatch)


@pytest.mark.slow
def test_the_loaded_value_follows_random_edits_of_every_input(project):
    chance = random.Random(0)
    assert project.load() == project.expected
    names = list(project.digits)
    for name in [*chance.sample(names, len(names)), *chance.choices(names, k=5)]:
        # Few values, so that some edits go back to a state that was built before.
        project.set(name, 1 - project.digits[name] if name == "optional" else (project.digits[name] + 1) % 2)
        assert project.load() == project.expected, WAYS.get(name, name)
    assert project.load_elsewhere(OPBUILD_NO_COMPILE=1).stdout == f"{project.expected}\n"


def test_a_new_file_that_would_be_found_first_counts_too(project):
    project.load()
    (project.folder / "include/by_variable.h").write_text("static const long v6 = 7;")
    project.digits["cpath/by_variable.h"] = 7
    assert project.load() == project.expected
    (project.folder / "include/by_variable.h").unlink()
    project.digits["cpath/by_variable.h"] = 0
    assert project.load() == project.expected


@pytest.mark.slow
def test_prebuild_notices_a_rebuilt_archive_and_a_load_names_the_file(project):
    assert [project.prebuild()["status"] for _ in range(2)] == ["built", "already built"]
    project.set("lib/libf.a", 5)
    assert "lib/libf.a has changed" in project.load_elsewhere(ok=False, OPBUILD_NO_COMPILE=1).stderr
    assert project.prebuild()["status"] == "built"
    assert project.load_elsewhere(OPBUILD_NO_COMPILE=1).stdout == f"{project.expected}\n"


def test_moved_sources_and_absent_build_only_files_still_load(project, tmp_path):
    project.prebuild("--output", tmp_path / "store")
    assert str(tmp_path) not in support.libraries(tmp_path / "store")[0].with_name("manifest.json").read_text()
    project.move(tmp_path / "moved")
    there = {"OPBUILD_PATH": tmp_path / "store", "OPBUILD_NO_COMPILE": 1, "PATH": ""}
    assert project.load_elsewhere(**there).stdout == f"{project.expected}\n"
    for name in ("include", "quoted", "system", "cpath", "forced", "lib"):
        shutil.rmtree(project.folder / name)
    (project.folder / "object.o").unlink()
    assert project.load_elsewhere(**there).stdout == f"{project.expected}\n"


def test_a_header_that_is_deleted_from_a_folder_that_remains_is_an_edit(project):
    project.load()
    (project.folder / "beside.h").unlink()
    with pytest.raises(opbuild.OpBuildError, match="the header beside.h"):
        project.load()


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Gives the units that the compiler has really been run on since the last call."""
    (log := tmp_path / "compiled").touch()
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=f'echo "$*" >> {log}')))

    def since_last_call():
        units = sorted(re.findall(r"-o (unit\d)\.o", log.read_text()))
        log.write_text("")
        return units

    return since_last_call


@pytest.mark.slow
def test_an_edit_recompiles_only_what_it_touches_and_prune_looks_after_the_objects(project, compiled, cache):
    project.load()
    assert compiled() == ["unit0", "unit1"]
    for name, units in (("second.cpp", ["unit1"]), ("include/deep/nested.h", ["unit0"]), ("lib/libf.a", [])):
        project.set(name, 3)
        assert (project.load(), compiled()) == (project.expected, units)
    for damaged in cache.glob("*/objects/digits/*/*/unit.o"):
        damaged.write_bytes(b"damaged")
    project.set("object.o", 3)
    assert (project.load(), compiled()) == (project.expected, ["unit0", "unit1"])
    assert "object" in {item["kind"] for item in support.cli_json("cache", "prune", "--max-size", "0")["removed"]}
    assert not list(cache.rglob("*.o"))


def test_a_failed_build_publishes_nothing_and_keeps_the_objects_that_compiled(project, compiled, cache, monkeypatch):
    started = cache.with_name("started")  # a compile that has not started by the time of the failure never does
    wait = f"for _ in $(seq 100); do [ -e {started} ] || sleep 0.05; done"
    in_order = f'case "$*" in *"-o unit0.o"*) touch {started};; *"-o unit1.o"*) {wait};; esac'
    monkeypatch.setenv(
        "CXX", str(support.wrapper(cache.with_name("outer"), first=in_order, compiler=os.environ["CXX"]))
    )
    (project.folder / "second.cpp").write_text("this is no C++")
    with pytest.raises(opbuild.OpBuildError, match=f"{project.folder}/second.cpp:1"):
        project.load()
    assert (support.libraries(cache), compiled()) == ([], ["unit0", "unit1"])
    project.set("second.cpp", 2)
    assert (project.load(), compiled()) == (project.expected, ["unit1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"), [("beside.h", "static const long v0 = 9;"), ("include/as_system.h", "static const long v5 = 9;")]
)
def test_a_header_that_is_written_as_the_compiler_ends_makes_the_build_start_again(
    project, tmp_path, monkeypatch, name, text
):
    once = f'mkdir {tmp_path}/done 2>/dev/null && echo "{text}" > {project.folder}/{name}'
    edit = support.when_compiling(f'g++ "$@" || exit; {once}; exit 0')
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=edit)))
    project.digits["beside.h" if name == "beside.h" else "system/as_system.h"] = 9
    assert project.load() == project.expected


def test_a_ccache_that_makes_paths_relative_hides_no_edit(project, monkeypatch, tmp_path):
    for name, value in {"CXX": f"{need('ccache')} g++", "CCACHE_BASEDIR": "/", "CCACHE_DIR": tmp_path / "cc"}.items():
        monkeypatch.setenv(name, str(value))
    for digit in (1, 2):
        project.set("system/as_system.h", digit)
        assert project.load() == project.expected


def test_the_compilers_list_is_read_right_whatever_the_names(tmp_path):
    chance, letters = random.Random(0), " \t#$:\\'%=;é\u3000ab"
    headers = [f"{tmp_path}/{n}{''.join(chance.choices(letters, k=6))}.h" for n in range(200)]
    headers = [header for header in headers if "\\:" not in header]  # gcc 10 writes a plain colon so
    for header in headers:
        Path(header).touch()
    (source := tmp_path / "k.cpp").write_text("".join(f'#include "{header}"\n' for header in headers))
    listed = lists.listed_in_depfile(support.run(need("g++"), "-MM", source).stdout)
    assert listed == [str(source), *headers]


def test_clang_lists_what_it_reads_too(project, monkeypatch):
    monkeypatch.setenv("CXX", need("clang++"))
    for digit in (1, 2):
        project.set("system/as_system.h", digit)
        assert project.load() == project.expected
