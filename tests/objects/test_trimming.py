"""The choice of headers, against the compiler, on random umbrellas of overloads and specialisations."""

import os
import random

from opbuild.objects.fast import analysis, expansion, trimming
from opbuild.objects.fast.job import write_files
from tests import support

TYPES = "#pragma once\nnamespace at { struct T {}; }\nnamespace c10::deep { struct U {}; }\n"
# Whatever the code uses has a meaning that needs no other header.
OPENING = """#include <torch/all.h>
struct Any { template <class X> constexpr Any(X) {} };
constexpr int f0(Any) { return 0; } constexpr int f1(Any) { return 0; } constexpr int f2(Any) { return 0; }
constexpr int operator+(Any, int) { return 0; }
"""
TRAIT = "namespace c10 { template <class X> struct trait { static const int value = 0; }; }\n"
TRAIT += "namespace c10 { template <class X> constexpr int pick() { return 0; } }\n"
ARGUMENTS = {"at": "at::T", "c10::deep": "c10::deep::U"}


def declarations():
    """Each possible one, with VALUE where its result goes."""
    for space, kind in ARGUMENTS.items():
        yield f"namespace {space} {{ constexpr int operator + (const {kind}&, int) {{ return VALUE; }} }}"
        yield f"namespace c10 {{ template <> struct [[nodiscard]] trait<{kind}> {{ enum {{ value = VALUE }}; }}; }}"
        yield f"template <> constexpr int c10::pick<{kind}>() {{ return VALUE; }}"
        for number, (where, form) in enumerate(
            [
                (space, 'constexpr int f0({}, const char* = "}}") {{ return VALUE; }}'),
                (space, "inline namespace v {{ template <int = 1> constexpr auto f1({}) {{ return VALUE; }} }}"),
                (
                    "torch::nn",
                    "extern \"C++\" {{ constexpr int\n__attribute((const)) f2({}, char = '{{') {{ return VALUE; }} }}",
                ),
            ]
        ):
            yield f"namespace {where} {{ {form.format(kind)} }}\n#define HAS_{number} 1"


def test_a_trimmed_umbrella_gives_what_the_whole_gives(tmp_path):
    def compiled(*flags):
        command = (support.need("g++"), "-std=c++17", *flags, "-isystem", "whole", "k.cpp", "-o", "-")
        return support.run(*command, cwd=tmp_path).stdout

    def owner_of(path):
        return expansion.Owner(path.endswith("k.cpp"), path.partition("/whole/")[2])

    left_out = 0
    for seed in range(40):
        chance = random.Random(seed)
        chosen = chance.sample(list(declarations()), 6)
        files = {
            f"torch/{n}.h": "#include <ATen/Tensor.h>\n" + text.replace("VALUE", str(n + 1))
            for n, text in enumerate(chosen)
        }
        files["torch/all.h"] = "".join(f"#include <{name}>\n" for name in ("ATen/Tensor.h", *files))
        write_files(tmp_path / "whole", files | {"ATen/Tensor.h": TYPES + TRAIT + "namespace torch::nn {}"})
        uses = ["f0(X{})", "f1(X{})", "JOIN(f, 2)(X{})", "X{} + 1", "c10::trait<X>::value", "c10::pick<X>()"]
        uses = [use.replace("X", chance.choice(list(ARGUMENTS.values()))) for use in chance.sample(uses, 2)]
        source = OPENING + chance.choice(["", "using namespace torch::nn;\n"]) + "#define JOIN(a, b) a##b\n"
        source += f"int results[] = {{{', '.join(uses)},\n#ifdef HAS_{chance.randrange(6)}\n9\n#endif\n}};\n"
        (tmp_path / "k.cpp").write_text(source)

        output = os.fsencode(compiled("-E", "-dD", "-dI"))
        unit = expansion.parse(output, lambda path: str(tmp_path / path), owner_of)
        headers = trimming.Headers(unit)
        kept = headers.needed_for(written=set(trimming.WORD.findall(source)), named=analysis.names_in([unit]))
        write_files(tmp_path / "trimmed", headers.trimmed(kept))
        assert compiled("-S", "-isystem", "trimmed") == compiled("-S"), seed
        left_out += len(files.keys() - kept)
    assert left_out > 10
