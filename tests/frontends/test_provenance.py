"""A cache serves only what today's compiler, variables, system headers and folders would build."""

import ctypes
import os
import shutil

import pytest

from opbuild import OpBuildError, cpp_extension
from opbuild.base.system import children
from opbuild.jit.loading import loader
from tests import support

LOAD = """
import ctypes, sys
from opbuild.cpp_extension import load
print(ctypes.CDLL(load("k", ["k.cpp"], is_python_module=False)).number())
"""


@pytest.fixture
def op(tmp_path, cache, monkeypatch, capfd):
    """Loads a source as a new process would. Gives its `number`, and whether it was built."""
    monkeypatch.chdir(tmp_path)

    def loaded(value="V", opening="", source="k.cpp", result=ctypes.c_int, **arguments):
        monkeypatch.setattr(loader, "_versions", {})
        (tmp_path / source).parent.mkdir(exist_ok=True)
        (tmp_path / source).write_text(f'{opening}\nextern "C" auto number() {{ return {value}; }}')
        capfd.readouterr()
        function = ctypes.CDLL(cpp_extension.load("k", [source], is_python_module=False, **arguments)).number
        function.restype = result
        return function(), "building k" in capfd.readouterr().err

    return loaded


def defining(path, value):
    return support.script(path, f'exec {support.need("g++")} -DV={value} "$@"')


def test_each_compiler_has_its_own_entry_and_going_back_builds_nothing(op, monkeypatch):
    found = []
    for compiler in ("g++", "clang++", "g++", "clang++"):
        monkeypatch.setenv("CXX", support.need(compiler))
        found.append(op("__GNUC__ == 4"))  # as clang has it
    assert found == [(0, True), (1, True), (0, False), (1, False)]


@pytest.mark.slow
@pytest.mark.parametrize("cxx", ["", "g++", "env g++", "{}/site/cc"])
def test_another_compiler_that_comes_first_on_path_is_noticed(op, tmp_path, monkeypatch, cxx):
    support.script(tmp_path / "site/cc", 'exec g++ "$@"')
    for value in (1, 2):
        for name in ("g++", "c++"):
            defining(tmp_path / f"module{value}" / name, value)
    monkeypatch.setenv("CXX", cxx.format(tmp_path))
    path, found = os.environ["PATH"], []
    for value in (1, 2, 1):
        monkeypatch.setenv("PATH", f"{tmp_path}/module{value}:{path}")
        found.append(op())
    assert found == [(1, True), (2, True), (1, False)]


def test_an_edited_wrapper_is_noticed_and_a_touched_one_builds_nothing(op, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(wrapper := defining(tmp_path / "cxx", 1)))
    assert op() == (1, True)
    wrapper.touch()
    assert op() == (1, False)
    before = wrapper.stat()
    os.utime(defining(wrapper, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert op() == (2, True)


def test_a_warm_load_starts_no_process_and_ignores_folders_on_path_that_hold_no_compiler(op, tmp_path, monkeypatch):
    op(1)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}:/bin")
    monkeypatch.setattr(children, "_Process", None)
    assert op(1) == (1, False)


def test_a_variable_that_the_linker_reads_is_noticed(op, cache, monkeypatch):
    for folder in ("/opt/one", "/opt/two"):
        monkeypatch.setenv("LD_RUN_PATH", folder)
        assert op(1) == (1, True)
    assert sorted(b"/opt/two" in library.read_bytes() for library in support.libraries(cache)) == [False, True]


def test_another_linker_that_comes_first_on_path_or_appears_in_a_named_folder_is_noticed(op, tmp_path, monkeypatch):
    def linker(path, value):
        support.script(tmp_path / path, f'exec /usr/bin/ld.bfd --defsym=linked={value} "$@"')

    linker("one/ld.bfd", 1), linker("two/ld.bfd", 2)
    for folder in ("one", "two"):
        monkeypatch.setenv("PATH", f"{tmp_path / folder}:{os.environ['PATH']}")
        assert [op(1, extra_ldflags=["-fuse-ld=bfd"])[1] for _ in range(2)] == [True, False]
    flags = [f"-B{tmp_path}/tools"]
    assert [op(1, extra_ldflags=flags)[1] for _ in range(2)] == [True, False]
    linker("tools/ld", 3)
    assert op(1, extra_ldflags=flags)[1]


def test_the_order_of_system_folders_in_cpath_is_noticed(op, tmp_path, monkeypatch):
    for value in (1, 2):
        (tmp_path / f"sysroot/{value}").mkdir(parents=True)
        (tmp_path / f"sysroot/{value}/v.h").write_text(f"#define V {value}")
    for order in ((1, 2), (2, 1), (1,)):
        monkeypatch.setenv("CPATH", ":".join(f"{tmp_path}/sysroot/{value}" for value in order))
        assert op(opening="#include <v.h>")[0] == order[0]


def test_a_header_in_cpath_that_names_its_own_path_gets_todays(op, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "v.h").write_text("static const char* V = __FILE__;")
        monkeypatch.setenv("CPATH", str(tmp_path / name))
        assert op(opening="#include <v.h>", result=ctypes.c_char_p)[0] == os.fsencode(tmp_path / name / "v.h")


def test_where_nothing_can_be_built_any_toolchains_entry_serves(op, monkeypatch, caplog):
    op(1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert op(1) == (1, False)
    assert caplog.messages == ["opbuild: k is from another toolchain than CXX asks for, as there is no compiler"]
    monkeypatch.setenv("CXX", support.need("clang++"))
    monkeypatch.setenv("OPBUILD_NO_COMPILE", "1")
    assert op(1) == (1, False)


def test_a_compiler_that_refuses_the_op_does_not_get_anothers_entry(op, monkeypatch):
    arguments = (1, "#ifdef __clang__\n#error not for clang\n#endif")
    op(*arguments)
    monkeypatch.setenv("CXX", support.need("clang++"))
    with pytest.raises(OpBuildError, match="not for clang"):
        op(*arguments)


@pytest.mark.slow
def test_an_upgraded_header_in_usr_include_is_noticed(cache, tmp_path):
    (tmp_path / "k.cpp").write_text('#include <ar.h>\nextern "C" int number() { return SARMAG; }')
    (tmp_path / "newer.h").write_text("#define SARMAG 9")
    run, header = '"$0" -c "$1"', "/usr/include/ar.h"
    shell = f"{run} && mount --bind newer.h {header} && {run} && umount {header} && {run}"
    done = support.with_own_mounts(shell, LOAD, cwd=tmp_path)
    assert (done.stdout.split(), done.stderr.count("building k")) == (["8", "9", "8"], 2)


def test_a_tested_header_that_the_system_comes_to_have_is_noticed(op, tmp_path, monkeypatch):
    (folder := tmp_path / "sysroot/include").mkdir(parents=True)
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, before=f"-isystem {folder}")))
    opening = "#if __has_include(<extra.h>)\n#define V 2\n#else\n#define V 1\n#endif"
    assert op(opening=opening) == (1, True)
    (folder / "extra.h").touch()
    assert op(opening=opening) == (2, True)


def test_each_checkout_of_a_source_that_names_its_own_path_gets_its_own(op, tmp_path):
    found = [op("__FILE__", source=f"{name}/k.cpp", result=ctypes.c_char_p) for name in "aba"]
    assert found == [
        (os.fsencode(tmp_path / name / "k.cpp"), is_new) for name, is_new in zip("aba", (1, 1, 0), strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "is_built_again"), [("-g", True), ("-ggdb3", True), ("-g0", False), ("-O1", False)])
def test_each_checkout_gets_its_own_debug_information(op, flag, is_built_again):
    found = [op(1, source=f"{name}/k.cpp", extra_cflags=[flag])[1] for name in "ab"]
    assert found == [True, is_built_again]


def test_an_op_that_names_its_path_only_through_torchs_checks_is_shared(op):
    arguments = {
        "value": "(C10_STRINGIZE(__LINE__), assert(rand() >= 0), 1)",
        "opening": "#include <c10/macros/Macros.h>\n#include <cstdlib>",
    }
    assert [op(source=f"{name}/k.cpp", **arguments) for name in "ab"] == [(1, True), (1, False)]


@pytest.mark.parametrize(
    ("name", "text"),
    [("more.cpp", "int linked = V;"), ("more.S", '.data\n.globl linked\nlinked: .long V\n.section .note.GNU-stack,""')],
)
def test_a_source_among_the_link_flags_is_built_each_time_with_the_reason(op, tmp_path, caplog, name, text):
    (tmp_path / name).write_text(f'#include "v.h"\n{text}\n')
    for value in (1, 2):
        (tmp_path / "v.h").write_text(f"#define V {value}\n")
        assert op("linked", "extern int linked;", extra_ldflags=[name]) == (value, True)
    assert (
        caplog.messages
        == [f"opbuild: k: it is built each time, as the link compiles {name}, and does not list what that includes"] * 2
    )


def test_an_untracked_op_that_comes_out_the_same_is_not_opened_twice(number, tmp_path):
    (tmp_path / "more.cpp").write_text("int linked;")
    number("#define V 1", extra_ldflags=["more.cpp"])
    modules = [cpp_extension.load("k", ["src/ops/k.cpp"], extra_ldflags=["more.cpp"]) for _ in range(2)]
    assert modules[0] is modules[1]


def test_a_header_that_a_macro_named_like_the_compilers_own_tests_for_is_noticed(op, tmp_path):
    opening = '#define __has_opt __has_include("opt.h")\n#if __has_opt\n#define V 2\n#else\n#define V 1\n#endif'
    assert op(opening=opening) == (1, True)
    (tmp_path / "opt.h").touch()
    assert op(opening=opening) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["link", "link/.", "outer"])
def test_a_link_that_is_switched_away_and_back_during_the_compile_is_noticed(op, tmp_path, monkeypatch, folder):
    for value in (1, 2):
        (tmp_path / str(value)).mkdir()
        (tmp_path / f"{value}/v.h").write_text(f"#define V {value}")
    (tmp_path / "link").symlink_to("1")
    (tmp_path / "outer").symlink_to("link")
    switch = f'ln -sfn 2 {tmp_path}/link; g++ "$@"; ln -sfn 1 {tmp_path}/link; exit'
    once = support.when_compiling(f"if mkdir {tmp_path}/done 2>/dev/null; then {switch}; fi")
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=once)))
    assert op(opening="#include <v.h>", extra_include_paths=[folder])[0] == 1
    assert (tmp_path / "done").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [".o", ".a"])
def test_the_record_of_many_linked_files_grows_with_their_number_and_misses_none(op, cache, tmp_path, ending):
    def write(path, code):
        support.run(
            "sh",
            "-c",
            f"echo '{code}' | gcc -fPIC -xc -c - -o x.o && ar rc x.a x.o && mv x{ending} {path}",
            cwd=tmp_path,
        )

    write("empty", "")
    names = [shutil.copy("empty", f"a-name-as-long-as-those-of-real-projects-{n}{ending}") for n in range(940)]
    sizes = []
    for count, value in ((470, 1), (940, 2)):
        write(names[400], f"int linked = {value};")
        assert op("linked", "extern int linked;", extra_ldflags=names[:count]) == (value, True)
        sizes.append(max(path.stat().st_size for path in cache.rglob("manifest.json")))
    assert sizes[1] < 2.1 * sizes[0]
    write(names[400], "int linked = 3;")
    assert op("linked", "extern int linked;", extra_ldflags=names) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize("has_directory", [True, False])
@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ({"extra_cflags": ["-g", "-gsplit-dwarf"]}, "k.dwo"),
        ({"extra_cflags": ["--coverage"], "extra_ldflags": ["--coverage"]}, "k.gcno"),
        ({"extra_cflags": ["-save-temps"]}, "k.ii"),
        ({"extra_ldflags": ["-Wl,-Map=k.map"]}, "k.map"),
    ],
)
def test_files_that_flags_leave_last_and_come_back_if_removed(op, cache, tmp_path, flags, left, has_directory):
    (tmp_path / "build").mkdir()
    arguments, place = (flags | {"build_directory": "build"}, tmp_path / "build") if has_directory else (flags, cache)
    assert [op(1, **arguments) for _ in range(2)] == [(1, True), (1, False)]
    [file] = place.rglob(left)
    file.unlink()
    assert op(1, **arguments) == (1, True)
    assert file.exists()


@pytest.mark.parametrize("flags", ["-Wl,-Map={}", "-Xlinker -Map -Xlinker {}", "-Wl,-Map,{}"])
def test_a_file_that_a_flag_writes_is_not_taken_for_an_input(op, tmp_path, flags):
    (written := tmp_path / "k.map").touch()
    assert [op(1, extra_ldflags=[flags.format(written)])[1] for _ in range(2)] == [True, False]
    assert "number" in written.read_text()


@pytest.mark.slow
def test_builds_that_leave_files_in_one_folder_at_once_keep_their_own_objects(cache, tmp_path):
    (tmp_path / "k.cpp").write_text('extern "C" int number() { return V; }')
    both = f'g++ "$@"; echo >>{tmp_path}/done; while [ $(wc -l <{tmp_path}/done) != 2 ]; do sleep 0.02; done; exit'
    compiler = support.wrapper(tmp_path, first=f'case "$*" in *" -c "*k.cpp*) {both};; esac')
    code = LOAD.replace('["k.cpp"]', f'["{tmp_path}/k.cpp"], ["-fstack-usage", "-DV=%d"], build_directory="{tmp_path}"')
    builders = [support.start(code % value, CXX=compiler) for value in (1, 2)]
    assert [builder.communicate(timeout=300)[0] for builder in builders] == ["1\n", "2\n"]


def test_each_compiler_has_its_own_left_files_in_the_cache(op, monkeypatch):
    found = []
    for compiler in ("g++", "clang++", "g++"):
        monkeypatch.setenv("CXX", support.need(compiler))
        found.append(op(1, extra_cflags=["-g", "-gsplit-dwarf"])[1])
    assert found == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("folder", [None, "."])
def test_a_profile_that_one_build_generates_is_used_by_the_next(cache, tmp_path, folder):
    (tmp_path / "k.cpp").write_text('extern "C" int number() { return 5; }')
    for flags in (["-fprofile-generate"], ["-fprofile-use", "-Werror=missing-profile"]):
        code = LOAD.replace("is_python", f"{flags}, extra_ldflags={flags[:1]}, build_directory={folder!r}, is_python")
        done = support.python(code, cwd=tmp_path)
        assert done.stdout == "5\n"
    assert "it is built each time, as no tool lists the files that -fprofile-use reads" in done.stderr


def test_clearing_the_cache_during_the_build_of_inline_sources_does_not_stop_it(cache, tmp_path, monkeypatch):
    command = f"PYTHONPATH={support.ROOT} {children.python_program()} -m opbuild cache clear"
    clear = f"mkdir {tmp_path}/done 2>/dev/null && {command}"
    monkeypatch.setenv("CXX", str(support.wrapper(tmp_path, first=support.when_compiling(clear))))
    source = 'extern "C" int number() { return 6; }'
    library = cpp_extension.load_inline("inline", source, is_python_module=False, no_implicit_headers=True)
    assert (ctypes.CDLL(library).number(), (tmp_path / "done").exists()) == (6, True)


@pytest.mark.slow
def test_a_miss_opens_no_header_that_the_build_does_not_read(cache, tmp_path):
    (tmp_path / "k.cpp").write_text('#define NAME "v.h"\n#include NAME\nextern "C" int number() { return V; }')
    (tmp_path / "v.h").write_text("#define V 4")
    for number in range(300):
        (tmp_path / f"unrelated{number}.h").touch()
    watch = "sys.addaudithook(lambda event, given: event == 'open' and 'unrelated' in str(given[0]) and print(given))"
    code = f"import sys; {watch}\n{LOAD}\nassert 'opbuild.cache.store.released' not in sys.modules"
    assert support.python(code, cwd=tmp_path).stdout == "4\n"
