"""Precompiled headers, with real compilers. Most tests have a made-up torch, which is as long but far quicker."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opbuild import cpp_extension
from opbuild.cache.store import header_room, places, prune, size_limit
from tests import fast_builds, support

both = pytest.mark.parametrize("compiler", ["g++", "clang++"])
TORCH = "#include <torch/long.h>\n"
HEADERS = {
    "torch/long.h": f"""#pragma once
        #include <inner.h>
        #ifdef CHECKED
        inline int checked() {{ return 1; }}
        #else
        inline int checked() {{ return 0; }}
        #endif
        #define FROM_TORCH 5
        const int counted = __COUNTER__;
        inline const char* name() {{ return "Float"; }}
        inline const char* filling() {{ return "{"x" * (2 << 20)}"; }}
        namespace at {{
        struct Tensor {{}};
        inline int pick(...) {{ return 1; }}
        template <class T> int picked(T value) {{ return pick(value); }}
        inline int use() {{ return picked(Tensor()); }}
        struct Announced;
        template <class T> int size(decltype(sizeof(T))) {{ return 2; }}
        template <class T> int size(...) {{ return 1; }}
        template <class T, class U> int add(U value) {{ return (value + 1) + size<T>(0); }}
        }}
        namespace other {{ struct Type {{}}; }}
        struct Global {{ operator int() {{ return 0; }} }};
        inline int use_global() {{
          return at::picked(Global()) + at::picked(other::Type()) + at::add<at::Announced>(Global());
        }}
    """,
    "inner.h": "#ifndef INNER\n#define INNER 1\ninline int inner() { return INNER; }\n#endif\n",
    "unguarded.h": "extern int again;\n#undef FROM_TORCH\n",
}


class Project:
    """A folder of sources, on made-up headers in a folder of the system's kind."""

    def __init__(self, root):
        self.sources, self.headers = root / "src", root / "headers"
        self.sources.mkdir()
        for name, text in HEADERS.items():
            (self.headers / name).parent.mkdir(parents=True, exist_ok=True)
            (self.headers / name).write_text(text)

    def build(self, *texts, compiler="g++", flags=(), **options):
        """The result for each source. Each object must be the ordinary command's."""
        paths = [self.sources / f"k{number}.cpp" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        flags = ("-isystem", str(self.headers), "-O1", *flags)
        workspace = fast_builds.workspace_for(paths, compiler, flags, [self.headers], **options)
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(fast_builds.core_for(workspace).make, workspace.commands))
        for command, result in zip(workspace.commands, results, strict=True):
            ordinary = support.run(
                *command.compiler, "-c", command.input, "-o", "plain.o", cwd=workspace.folder, ok=None
            )
            assert bool(ordinary.returncode) == bool(result.problem), result.printed
            if not result.problem:
                assert (workspace.folder / command.output).read_bytes() == (workspace.folder / "plain.o").read_bytes()
        return results

    def uses_one(self, value, preamble=TORCH, **options):
        """Whether a source that returns this value is compiled with a precompiled header."""
        [result] = self.build(f"{preamble}auto f() {{ return {value}; }}\n", **options)
        is_used = any(word.endswith(("/opening.h", "/opening.pch")) for word in result.words)
        assert result.problem or is_used == ("precompiled header" in result.dependencies.shortcuts)
        return is_used


@pytest.fixture
def project(cache, tmp_path):
    return Project(tmp_path)


def images(cache):
    return sorted(cache.glob("*/headers/*/opening*.[gp]ch"))


@both
def test_one_that_is_asked_for_is_shared_by_other_ops(project, cache, compiler):
    options = {"compiler": compiler, "precompiles": True}
    assert project.uses_one(1, **options)
    flags = ["-DTORCH_EXTENSION_NAME=other", f"-I{project.sources}"]
    assert project.uses_one(2, f"// a comment\n{TORCH}#include <inner.h>\n", label="other", flags=flags, **options)
    assert len(images(cache)) == 1


@pytest.mark.parametrize("is_fast_build", [False, True])
def test_unasked_no_source_is_even_preprocessed_however_it_is_edited(project, cache, tmp_path, is_fast_build):
    """With OPBUILD_FAST_BUILD too, as these sources include no header that a lighter set replaces."""
    compiler = support.wrapper(tmp_path, first=f'echo "$*" >>{tmp_path}/calls')
    assert project.uses_one(0, compiler=compiler, precompiles=True)
    (tmp_path / "calls").unlink()
    for edit in range(2):
        texts = [f"{TORCH}int f{number}() {{ return {edit}; }}" for number in range(3)]
        project.build(*texts, compiler=compiler, lighter_headers=project.headers if is_fast_build else None)
    on_sources = [call for call in (tmp_path / "calls").read_text().splitlines() if "/src/k" in call]
    assert [" -c " in call and "opening" not in call for call in on_sources] == [True] * 12  # six are the test's own
    assert sum("ggc-min-heapsize" in call for call in on_sources) == 6


@both
def test_an_undef_before_the_includes_holds(project, compiler):
    options = {"compiler": compiler, "flags": ["-DCHECKED"], "precompiles": True}
    assert project.uses_one("checked()", **options)
    assert project.uses_one("checked()", f"#undef CHECKED\n{TORCH}", **options)


@both
@pytest.mark.parametrize("seed", range(2))
def test_a_random_preamble_gives_the_ordinary_object(project, compiler, seed):
    lines = [
        "#define CHECKED",
        "#undef CHECKED",
        "#define INNER 7",
        "#undef INNER",
        "#undef FROM_TORCH",
        "extern int own;",
    ]
    lines += ["#include <inner.h>", "#include <unguarded.h>", '#include "own.h"', '#pragma push_macro("CHECKED")']
    lines += ["#ifndef FROM_TORCH\n#define EARLY 1\n#endif", "#if __COUNTER__\n#endif", '#line 70 "other.cpp"']
    chance, used = random.Random(seed), 0
    for _ in range(6):
        own = [*chance.sample(lines[:8], 1), *chance.sample([TORCH, ""], 1)]
        (project.sources / "own.h").write_text("\n".join(["#ifndef OWN_H\n#define OWN_H", *own, "#endif\n"]))
        preamble = "\n".join([*chance.sample(lines, chance.randrange(3)), TORCH, *chance.sample(lines, 1), ""])
        tests = "".join(
            f"\n#ifdef {name}\n+ {4 << n}\n#endif\n" for n, name in enumerate(["CHECKED", "EARLY", "FROM_TORCH"])
        )
        flags = chance.choice([[], ["-DCHECKED"]])
        value = f"checked() + 100 * (__COUNTER__ + counted + __LINE__){tests}"
        used += project.uses_one(value, preamble, compiler=compiler, flags=flags, precompiles=True)
    assert used


@both
def test_a_changed_or_hidden_header_is_never_served_stale(project, compiler):
    options = {"compiler": compiler, "flags": [f"-I{project.sources}"], "precompiles": True}
    assert project.uses_one("inner()", **options)
    before = (project.headers / "inner.h").stat()
    (project.headers / "inner.h").write_text(HEADERS["inner.h"].replace("INNER 1", "INNER 2"))
    os.utime(project.headers / "inner.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.uses_one("inner() + 0", **options)
    (project.sources / "inner.h").write_text(HEADERS["inner.h"].replace("INNER 1", "INNER 3"))
    assert project.uses_one("inner() + 0", **options)


@both
def test_one_with_a_flipped_bit_is_made_again(project, cache, compiler):
    assert project.uses_one("name()", compiler=compiler, precompiles=True)
    [image] = images(cache)
    damaged = bytearray(image.read_bytes())
    damaged[max(0, damaged.find(b"Float\0"))] ^= 1
    image.write_bytes(damaged)
    assert project.uses_one("+name()", compiler=compiler, precompiles=True)
    assert image.read_bytes() != damaged


@pytest.mark.parametrize(
    ("value", "later"),
    [
        ("at::use()", "namespace at { inline int pick(Tensor) { return 2; } }"),
        ("use_global()", "inline int pick(Global) { return 2; }"),
        ("use_global()", "inline int operator+(Global, int) { return 2; }"),
        ("use_global()", "struct at::Announced {};"),
        ("use_global()", "namespace other { inline int pick(Type) { return 2; } }"),
    ],
)
def test_clang_lets_the_headers_templates_see_what_the_source_declares(project, cache, value, later):
    assert project.uses_one(
        value, f"{TORCH}namespace mine {{ int pick(int); }}\n", compiler="clang++", precompiles=True
    )
    assert project.uses_one(value, f"{TORCH}{later}\n", compiler="clang++", precompiles=True)
    assert len(images(cache)) == 2


@both
@pytest.mark.parametrize("pragma", ["pack(push, 1)", "pack(1)", "GCC visibility push(hidden)"])
def test_a_pragma_that_the_preamble_leaves_in_force_holds(project, compiler, pragma):
    (project.headers / "inner.h").write_text(f"#pragma {pragma}\n")
    assert not project.uses_one(
        "sizeof(S)", f"{TORCH}struct S {{ char c; int n; }};", compiler=compiler, precompiles=True
    )


def test_a_warning_that_a_header_silences_does_not_fail_the_build(project):
    template = "template <class T> char narrow(T n) { return char{n}; } template <class T> T over() { return T{300}; }"
    silenced = f'#pragma GCC diagnostic ignored "-Wnarrowing"\n{template}'
    (project.headers / "inner.h").write_text(f"#pragma GCC diagnostic push\n{silenced}\n#pragma GCC diagnostic pop\n")
    [result] = project.build(f"{TORCH}auto c = over<char>();", flags=["-Wsystem-headers"], precompiles=True)
    assert not result.problem


def test_one_does_not_serve_other_flags_that_a_wrapper_adds(project, tmp_path, monkeypatch):
    (project.headers / "inner.h").write_text("struct S { char c; int n; };")
    options = {"compiler": support.wrapper(tmp_path, before="$MORE"), "precompiles": True}
    assert project.uses_one("sizeof(S)", **options)
    monkeypatch.setenv("MORE", "-fpack-struct")
    assert project.uses_one("sizeof(S) + 0", **options)


def test_a_raw_string_that_looks_like_a_line_marker_builds(project):
    [result] = project.build(TORCH + 'auto text = R"(\n# 1 "C:\\x" 1\n)";', precompiles=True)
    assert not result.problem


def test_an_preamble_that_uses_the_ops_name_is_compiled_in_the_ordinary_way(project, cache):
    (project.headers / "inner.h").write_text("#pragma once\nconst int TORCH_EXTENSION_NAME = 3;")
    assert not project.uses_one("k", flags=["-DTORCH_EXTENSION_NAME=k"], precompiles=True)
    assert not images(cache)


def test_a_mistake_costs_one_compile(project, tmp_path):
    compiler = support.wrapper(tmp_path, first=support.when_compiling(f"echo >>{tmp_path}/compiles"))
    assert project.uses_one("no_such", compiler=compiler, precompiles=True)
    assert (tmp_path / "compiles").read_text() == "\n"


def test_one_that_is_pruned_during_the_compile_costs_only_time(project, cache, tmp_path):
    compiler = support.wrapper(tmp_path, first=support.when_compiling(f"rm -r {cache}/*/headers"))
    assert not project.uses_one(1, compiler=compiler, precompiles=True)


def test_none_is_made_behind_ccache(project, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    (tmp_path / "g++").symlink_to(support.need("ccache"))
    assert not project.uses_one(1, compiler=tmp_path / "g++", precompiles=True)


def test_they_take_a_third_of_the_limit_and_one_in_use_does_not_give_way(project, cache, monkeypatch):
    options = {"compiler": "clang++", "precompiles": True}
    assert project.uses_one(1, **options)
    [first] = images(cache)
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", str(3 * (11 * (2 << 20) + first.stat().st_size // 2)))
    assert not project.uses_one(2, flags=["-O2"], **options)
    for path in (first.parent, *first.parent.iterdir()):
        os.utime(path, (time.time() - 3600,) * 2)
    assert project.uses_one(3, flags=["-O2"], **options)
    assert len(images(cache)) == 1
    assert not first.exists()
    header_room.free_space(places.writable(), limit=1 << 20)
    assert not images(cache)


def test_one_goes_before_an_older_object_when_the_cache_is_trimmed(project, cache):
    assert [project.uses_one(number, precompiles=bool(number)) for number in range(2)] == [False, True]
    size_limit.enforce(places.writable(), limit=prune.size_on_disk(cache) - (1 << 20))
    assert (len(images(cache)), len(list(cache.rglob("unit.o")))) == (0, 2)


@pytest.mark.slow
def test_a_full_disk_costs_only_speed(tmp_path):
    code = """
import os, sys
from pathlib import Path
from tests import tiny
from tests.cache.objects.test_precompiled import Project, images
project, cache = Project(Path(sys.argv[1])), Path(os.environ["OPBUILD_CACHE_DIR"])
assert project.uses_one(1, compiler="clang++", precompiles=True)
free = os.statvfs(cache)
(cache / "filling").write_bytes(bytes(free.f_bavail * free.f_frsize - 8192))
assert not project.uses_one(1, compiler="clang++", precompiles=True, flags=["-O2"])
assert tiny.load().info.path.is_relative_to(cache / "opbuild-v1/ops") and not images(cache)
"""
    (disk := tmp_path / "disk").mkdir()
    shell = 'mount -t tmpfs -o size=170m,mode=700 none "$1" && exec "$0" -c "$2" "$3"'
    support.with_own_mounts(shell, disk, code, tmp_path, OPBUILD_CACHE_DIR=disk)


@pytest.mark.slow
def test_an_op_on_torchs_headers_uses_one_only_with_use_pch(cache, monkeypatch):
    monkeypatch.setenv("CXX", support.need("clang++"))

    def number(name, value, **options):
        text = f"#include <ATen/core/Tensor.h>\n{support.c_module(name, f'at::Tensor().defined() + {value}')}"
        return cpp_extension.load_inline(name, text, no_implicit_headers=True, **options).number

    assert [number("edited", 1), number("edited", 2, use_pch=True), number("other", 3)] == [1, 2, 3]
    entries = sorted(support.cli_json("cache", "list")["entries"], key=lambda entry: (entry["op"], entry["shortcuts"]))
    assert [entry["shortcuts"] for entry in entries] == [[], ["precompiled header"], []]
    assert support.cli_json("cache", "list")["sizes"][str(cache)]["headers"] > 10**7
    support.cli("cache", "clear")
    assert not list(cache.glob("*/headers/*"))
