"""Changes to where the compiler and the linker find things. Each one changes the op's number from 1 to 2."""

import os
import random
import shutil

import pytest

import opbuild
from opbuild.toolchain.flags import flag_words
from tests import layouts, support
from tests.support import need

ONE, TWO = "#define V 1", "#define V 2"
LINKERS = ("bfd", "gold", "lld", "mold")


def if_there(name):
    return f"#if __has_include({name})\n#define V 2\n#else\n#define V 1\n#endif"


# The opening text; then the files and the flags before the change; then the files that it writes, and any new flags.
CHANGES = {
    "an earlier folder gets the header": (
        "#include <v.h>",
        {"src/ops/v.h": ONE},
        "-Iover -Isrc/ops",
        {"over/v.h": TWO},
    ),
    "the source's folder gives way to another": (
        "#include <v.h>",
        {"src/ops/v.h": ONE, "alt/v.h": TWO},
        "-Isrc/ops",
        {},
        "-Ialt",
    ),
    "a header gets a neighbour": (
        "#include <top.h>",
        {"j/top.h": '#include "v.h"', "i/v.h": ONE},
        "-Ii -Ij",
        {"j/v.h": TWO},
    ),
    "another header of the same name is forced": (
        "",
        {"config.h": ONE, "debug/config.h": TWO},
        "-include config.h",
        {},
        "-include debug/config.h",
    ),
    "-isystem moves a folder last": (
        "#include <v.h>",
        {"a/v.h": ONE, "b/v.h": TWO},
        "-Ia -Ib",
        {},
        "-Ia -Ib -isystem a",
    ),
    "a tested header appears through CPATH": (if_there("<v.h>"), {}, "", {"cpath/v.h": ""}),
    "a tested header goes from CPATH": (
        "#if __has_include(<v.h>)\n#define V 1\n#else\n#define V 2\n#endif",
        {"cpath/v.h": ""},
        "",
        {"cpath/v.h": None},
    ),
    "a macro's header is hidden": ("#define H <v.h>\n#include H", {"b/v.h": ONE}, "-Ia -Ib", {"a/v.h": TWO}),
    "a macro's tested header appears": (f"#define H <v.h>\n{if_there('H')}", {}, "-Ia", {"a/v.h": ""}),
    "a response file's folder gets the header": (
        "#include <v.h>",
        {"flags.rsp": "-Ia -Ib", "b/v.h": ONE},
        "@flags.rsp",
        {"a/v.h": TWO},
    ),
    "a response file is edited": ("", {"flags.rsp": "-DV=1"}, "@flags.rsp", {"flags.rsp": "-DV=2"}),
    "the assembler's input is edited": (
        'asm(".section .rodata\\ndata: .incbin \\"d.bin\\"\\n.previous");\n'
        'extern "C" __attribute__((visibility("hidden"))) const char data[];\n#define V data[0] - 48',
        {"a/d.bin": "1"},
        "-Ia",
        {"a/d.bin": "2"},
    ),
    "a header with a wide space in its name is edited": (
        '#include "v\u3000.h"',
        {"src/ops/v\u3000.h": ONE},
        "",
        {"src/ops/v\u3000.h": TWO},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_search_for_headers_gives_the_new_code(number, change, monkeypatch, tmp_path):
    opening, files, flags, written, *new_flags = CHANGES[change]
    monkeypatch.setenv("CPATH", str(tmp_path / "cpath"))
    assert number(opening, files, extra_cflags=[flags]) == 1
    assert number(opening, written, extra_cflags=new_flags or [flags]) == 2


def test_a_header_beside_one_source_hides_nothing_from_the_other_and_its_object_is_not_reused(number):
    files = {"a/v.h": ONE, "b/y.cpp": '#include "v.h"\nint y() { return V; }'}
    arguments = {"source": "a/x.cpp", "more_sources": ["b/y.cpp"], "extra_include_paths": ["a"]}
    assert number("int y();\n#define V y()", files, **arguments) == 1
    assert number("int y(); // an edit\n#define V y()", {"b/v.h": TWO}, **arguments) == 2


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_precompiled_header_that_is_made_again_gives_the_new_code(number, tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CXX", need(compiler))
    for value in (1, 2):
        (tmp_path / "made.h").write_text(f"#define V {value}\n")
        (tmp_path / "p.h").write_text("#error the precompiled header was not used\n")
        support.run(compiler, "-std=c++20", "-fPIC", "-xc++-header", "made.h", "-o", "p.h.gch", cwd=tmp_path)
        assert number("", extra_cflags=["-std=c++20", "-include p.h"]) == value


def test_a_copy_of_a_project_that_forces_a_header_on_clang_is_not_built_again(number, monkeypatch, cache):
    monkeypatch.setenv("CXX", need("clang++"))
    for copy in ("old", "new"):
        files = {f"{copy}/forced/f.h": '#define H "v.h"', f"{copy}/v.h": ONE}
        assert number("#include H", files, f"{copy}/k.cpp", extra_cflags=[f"-include {copy}/forced/f.h"]) == 1
        shutil.rmtree(copy)
    assert len(support.libraries(cache)) == 1


def make_archive(folder, value, options):
    (folder / "f.cpp").write_text(f"int f() {{ return {value}; }}")
    support.run(need("g++"), "-fPIC", "-c", "f.cpp", cwd=folder)
    if options:
        (folder / "libf.a").unlink(missing_ok=True)
        support.run(need("ar"), options, "libf.a", "f.o", cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("linker", LINKERS)
def test_each_linker_follows_a_thin_archives_member_and_a_new_archive(number, tmp_path, linker):
    need(f"ld.{linker}")
    for value, options in ((1, "rcT"), (2, ""), (3, "rc"), (4, "rc")):
        make_archive(tmp_path, value, options)
        assert number("int f();\n#define V f()", extra_ldflags=[f"-fuse-ld={linker}", "-L.", "-lf"]) == value


def test_a_linker_may_write_its_list_to_stderr_but_not_keep_it_to_itself(number, tmp_path, monkeypatch, cache):
    def with_list_going_to(place):
        linking = f'case "$*" in *--trace*) exec g++ "$@" >{place};; esac'
        monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=linking)))
        return number("int f();\n#define V f()", extra_ldflags=["-L.", "-lf"])

    make_archive(tmp_path, 1, "rc")
    with pytest.raises(opbuild.OpBuildError, match="cannot tell what k was linked from"):
        with_list_going_to("/dev/null")
    assert not support.libraries(cache)
    assert with_list_going_to("&2") == 1
    make_archive(tmp_path, 2, "rc")
    assert with_list_going_to("&2") == 2


@pytest.mark.parametrize("spoil", ["rm unit0.o.d", ": >unit0.o.d", "echo junk >unit0.o.d"])
def test_a_compilers_list_that_is_missing_or_empty_fails_the_build(number, tmp_path, monkeypatch, cache, spoil):
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=support.when_compiling(f'g++ "$@"; {spoil}; exit'))))
    with pytest.raises(opbuild.OpBuildError, match="cannot tell what k was built from"):
        number(ONE)
    assert not support.libraries(cache)


@pytest.mark.parametrize(
    ("seed", "compiler"),
    [(0, "g++"), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, "g++"), (2, "clang++"), (3, "g++")])],
)
def test_random_changes_to_a_random_layout_give_what_a_fresh_compile_gives(tmp_path, seed, compiler):
    need(compiler), need(f"ld.{LINKERS[seed]}")
    counts, wrong = layouts.compare(tmp_path, seed, 12, compiler, LINKERS[seed])
    assert not wrong
    assert counts["another number"]


def test_a_response_file_is_split_as_gcc_splits_it(tmp_path):
    chance, pieces = random.Random(0), ["a", "b", " ", "\t", "\n", "\\\\", "\\ ", "\\a", "\\'", '\\"', "$", "\u3000"]

    def part():
        quote = chance.choice(("", "'", '"'))
        inside = [*pieces, *({"'", '"'} - {quote})] if quote else [each for each in pieces if each not in " \t\n"]
        return quote + "".join(chance.choices(inside, k=chance.randint(0, 4))) + quote

    text = "".join(f"-Dmark{part()}{part()}{part()}{chance.choice((' ', chr(10), '  '))}" for _ in range(300))
    (tmp_path / "flags.rsp").write_text(text)
    printer = support.script(tmp_path / "print", "printf '%s\\0' \"$@\"")
    passed = support.run(need("g++"), "-wrapper", printer, "-E", "-xc", "/dev/null", f"@{tmp_path}/flags.rsp").stdout
    assert [f"-D{word}" for word in passed.split("\0") if word.startswith("mark")] == flag_words.words_of_response_file(
        text
    )


def test_a_folder_that_is_dropped_or_misspelt_is_an_edit(number):
    opening = '#if __has_include("v.h")\n#include "v.h"\n#else\n#define V 0\n#endif'
    assert number(opening, {"inc/v.h": "#define V 1"}, extra_include_paths=["inc"]) == 1
    assert [number(opening), number(opening, extra_include_paths=["icn"])] == [0, 0]


def test_a_flag_that_would_shorten_the_compilers_list_hides_no_edit(number):
    flags = ["-MMD", "-isystem dep"]
    assert [number("#include <v.h>", {"dep/v.h": f"#define V {n}"}, extra_cflags=flags) for n in (1, 2)] == [1, 2]


def test_clang_follows_a_source_in_a_folder_whose_name_it_would_misspell(number, monkeypatch):
    monkeypatch.setenv("CXX", need("clang++"))
    assert [number('#include "v.h"', {"a\\b\t/v.h": f"#define V {n}"}, "a\\b\t/k.cpp") for n in (1, 2)] == [1, 2]


def test_a_header_can_be_hidden_under_any_name_by_which_it_is_reached(number):
    for folder, value in (("src", 1), ("first", 2)):
        files = {f"{folder}/ops/v.h": f"#define V {value}"}
        assert number("#include <ops/v.h>", files, extra_include_paths=["first", "src"]) == value


def test_a_copy_of_a_project_reads_its_own_files_where_a_system_header_reaches_out(number):
    for copy in (1, 2):
        files = {f"{copy}/dep/include/dep.h": '#include "../v.h"', f"{copy}/dep/v.h": f"#define V {copy}"}
        flags = [f"-isystem {copy}/dep/include"]
        assert number("#include <dep.h>", files, f"{copy}/src/k.cpp", extra_cflags=flags) == copy


@pytest.mark.slow
def test_another_path_or_another_kind_of_folder_in_the_flags_gives_other_code(number):
    assert [number("", {f"{n}/v.h": f"#define V {n}"}, extra_cflags=[f"-imacros {n}/v.h"]) for n in (1, 2)] == [1, 2]
    assert [number("#include <v.h>", extra_cflags=[f"{option} 2 -I 1"]) for option in ("-iquote", "-I")] == [1, 2]


@pytest.mark.parametrize("way", ["by its path", "by -L"])
def test_another_shared_library_gives_other_code(number, tmp_path, way):
    rpath = f"-Wl,-rpath,{tmp_path}/1:{tmp_path}/2"
    for version in (1, 2):
        (folder := tmp_path / str(version)).mkdir()
        (folder / "f.cpp").write_text(f"int f() {{ return {version}; }}")
        soname = [f"-Wl,-soname,libf.so.{version}"] * (way == "by -L")
        support.run(need("g++"), "-shared", "-fPIC", *soname, "f.cpp", "-o", f"libf.so.{version}", cwd=folder)
        (folder / "libf.so").symlink_to(f"libf.so.{version}")
        link = [f"-L{folder}", "-lf", rpath] if soname else [f"{folder}/libf.so"]
        assert number("int f();\n#define V f()", extra_ldflags=link) == version


def test_an_absent_folder_does_not_block_an_op_that_has_a_header_of_the_same_name(number, tmp_path, monkeypatch):
    files = {"src/ops/v.h": "#define V (W + 1)", "dep/dep.h": '#include "v.h"', "dep/v.h": "#define W 10"}
    opening = '#include "v.h"\n#include <dep.h>'
    assert number(opening, files, extra_include_paths=["dep"]) == 11
    shutil.rmtree(tmp_path / "dep")
    monkeypatch.setenv("OPBUILD_NO_COMPILE", "1")
    assert number(opening, extra_include_paths=["dep"]) == 11


def test_two_dots_after_a_symlink_in_a_variable_lead_where_they_lead_the_compiler(number, tmp_path, monkeypatch):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/inner")
    monkeypatch.setenv("CPATH", "link/..")
    assert number("#include <v.h>", {"v.h": "#define V 9", "far/v.h": "#define V 1"}) == 1
    assert number("#include <v.h>", {"far/v.h": "#define V 2"}) == 2


@pytest.mark.slow
def test_an_empty_folder_counts_where_it_keeps_gcc_from_dropping_a_repeated_one(cache, tmp_path):
    assert layouts.compare(tmp_path, 120, 9, "g++")[1] == []


def archive_with(number, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    support.run(
        "sh", "-c", f"echo 'int v = {number};' | gcc -fPIC -xc -c - -o v.o && ar rc {path} v.o", cwd=path.parent
    )


@pytest.mark.parametrize("place", [f"libs/{os.uname().machine}-linux-gnu", "lib"])
def test_an_archive_that_appears_where_gcc_looks_beside_a_library_path_is_noticed(number, tmp_path, monkeypatch, place):
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path / "libs"))
    for value, folder in ((1, "libs"), (2, place)):
        archive_with(value, tmp_path / folder / "libv.a")
        assert number("extern int v;\n#define V v", extra_ldflags=["-lv"]) == value


@pytest.mark.parametrize("name", ["inner.ld", '"{}/inner.ld"'])
def test_an_edit_of_a_file_that_a_linker_script_includes_is_noticed(number, tmp_path, name):
    (tmp_path / "outer.ld").write_text(f"INCLUDE {name.format(tmp_path)}\n")
    for value in (1, 2):
        archive_with(value, archive := tmp_path / f"{value}/libv.a")
        (tmp_path / "inner.ld").write_text(f"INPUT({archive})\n")
        assert number("extern int v;\n#define V v", extra_ldflags=[f"-L{tmp_path}", f"{tmp_path}/outer.ld"]) == value
