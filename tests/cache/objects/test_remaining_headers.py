"""Has clang list what the headers outside each lighter set could change in a source that names none of them."""

import json
import os
import re
from pathlib import Path

import pytest

from opbuild.cache.objects.fast import lighter
from opbuild.cache.objects.fast.preprocessed import code_in
from tests import fast_builds, support

pytestmark = [pytest.mark.slow, pytest.mark.every_torch]
SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's python3-clang is for this one
HARMLESS = {
    "Without the specialisation, no use of it compiles.": [
        "specialisation std::hash<c10::TensorType>",
        "specialisation std::hash<c10::VaryingShape<T>>",
    ],
    "A Graph is reached only by its name or by a guarded one.": [
        "operator torch::jit::operator<<(std::ostream &, const torch::jit::Graph &)",
    ],
    "Its initialiser is a constant, so no code runs.": [
        "variable DOUBLE_INT_MAX",
        "variable LAYOUT_NAME_LEN",
        "variable MEMORY_FORMAT_NAME_LEN",
        "variable torch::jit::kJitOnlyOperatorTags",
        "variable pybind11::detail::function_record_PyTypeObject_methods::tp_methods_impl",
        "variable pybind11::detail::function_record_PyType_Slots",
        "variable pybind11::detail::function_record_PyType_Spec",
    ],
    "The sets only declare that name, or call a member or a function of c10's or std's that has it.": [
        "overload at::launch",
        "overload at::parallel_reduce",
        "overload torch::apply",
        "overload torch::isStorage",
        "overload torch::load",
        "overload torch::utils::is_numpy_bool",
        "overload torch::set_printoption_sci_mode",
        "overload torch::autograd::backward",
        "overload torch::autograd::grad",
    ],
}
NAMED = ("class", "function", "variable", "constant", "name", "template")


def full_name(declaration, field="name"):
    return "::".join([*declaration["path"], declaration[field]])


def is_free(declaration):
    return not (declaration["is_member"] or declaration["is_in_class"])


def is_guarded(declaration):
    return not lighter.GUARDED_NAMES.isdisjoint([declaration["name"], *declaration["path"][-1:]])


def ways_into_namespaces(kept, remaining):
    """Yield what gives code a type whose namespace it has not named, and so the remaining headers' functions there."""
    namespaces = {tuple(each["path"]) for each in remaining if each["role"] == "function" and is_free(each)}
    nested = {each for each in namespaces if each[:1] == ("torch",) and not lighter.is_found_by_argument(each)}
    for user in (each for each in kept if each["path"][:1] != ["std"]):  # std::hash<X> is reached by naming X
        for *namespace, name in (each.split("::") for each in user["types"]):
            if tuple(namespace) in nested and namespace[-1] not in user["path"] and not is_guarded(user):
                yield f"argument {namespace[-1]}::{name}, through {full_name(user)}"


def hazards(kept, remaining, called):
    """Yield what in the remaining headers can take part unnamed. `called` are the words that the set's code calls."""
    in_set = set(map(full_name, kept))
    only_in_remaining = set(map(full_name, remaining)) - in_set
    scopes = {tuple(each["path"]) for each in kept if each["role"] != "announcement"} | {("std",), ()}
    for each in remaining:
        role, name = each["role"], full_name(each)
        # A function cannot beat another if it needs a conversion to a class that the source cannot have named.
        can_be_chosen = tuple(each["path"]) in scopes and only_in_remaining.isdisjoint(each["parameters"])
        if role == "variable" and (not each["is_in_class"] or "::".join(each["path"]) in in_set):
            yield f"variable {name}"
        elif each["is_in_class"]:
            continue  # the class counts instead
        elif role == "specialisation":
            if name not in only_in_remaining and only_in_remaining.isdisjoint(each["types"]):
                yield f"specialisation {full_name(each, 'shown')}"
        elif role == "directive" or (name in in_set and (each["is_member"] or role == "template")):
            if any(scope[: len(each["path"])] == tuple(each["path"]) for scope in scopes):
                yield f"{role} {name}"
        elif role == "operator" and can_be_chosen:
            yield f"operator {full_name(each, 'shown')}"
        elif role == "function" and can_be_chosen and each["name"] in called:
            yield f"overload {name}"
        elif role == "class" and name in in_set:
            users = (user for user in kept if name in user["types"] and user["role"] != "announcement")
            yield from (f"class {name}, through {full_name(user)}" for user in users if not is_guarded(user))


def test_all_that_the_remaining_headers_declare_is_found_by_its_name_guarded_or_harmless(cache, tmp_path):
    if support.run(SYSTEM_PYTHON, "-c", "import clang.cindex", ok=None).returncode:
        support.lacking("python3-clang is not installed")
    (source := tmp_path / "src/k.cpp").parent.mkdir()
    source.write_text("#include <torch/extension.h>\n")
    lister = Path(__file__).with_name("clang_declarations.py")
    declarations = json.loads(support.run(SYSTEM_PYTHON, lister, source, *fast_builds.torchs_flags()).stdout)
    job, found = fast_builds.job_on_torch(source), set()
    for name in lighter.SETS:
        light = lighter.LighterSet(job, name)
        pieces = light.units[0].in_preamble
        files = {os.path.normpath(piece.files[-1]) for piece in pieces}
        kept = [each for each in declarations if each["file"] in files]
        remaining = [each for each in declarations if each["file"] not in files]

        harmless = {(word, *namespaces) for word, namespaces in lighter.HARMLESS_NAMES}
        by_clang = {(each["name"], *each["path"]) for each in remaining if each["role"] in NAMED and is_free(each)}
        by_us = {(word, *namespaces) for word, namespaces, _ in light.remaining[0].declared}
        assert not [each for each in by_us if "std" in each[1:]]
        assert len(by_clang) > 1000
        assert by_clang - by_us - harmless == set()
        functions = {
            (each["name"], *each["path"]) for each in remaining if each["role"] == "function" and is_free(each)
        }
        assert functions - harmless <= {
            (word, *spaces) for word, spaces, is_function in light.remaining[0].declared if is_function
        }

        of_torch = (piece for piece in pieces if re.search("/torch/include/(?!ATen/ops/)", piece.files[-1]))
        called = set(re.findall(r"(?<![\w.>])(\w+)\s*[(<]", "\n".join(code_in(of_torch))))
        called.update(word for word, *_ in harmless)
        found.update(hazards(kept, remaining, called), ways_into_namespaces(kept, remaining))
    assert found - {each for some in HARMLESS.values() for each in some} == set()
    assert {each.split()[0] for each in found} >= {"specialisation", "operator", "variable", "overload"}
