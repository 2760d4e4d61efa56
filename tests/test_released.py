"""Programs and data of each earlier release still work. That release's own code writes the data, from git's history."""

import json
import shutil
from typing import NamedTuple

import pytest

from tests import support
from tests.support import python

FIRST, SECOND, THIRD, FOURTH = "7173ef9", "22b0e2e", "a5044cf", "3be108d"
OPTIMIZERS = """
import sys, torch, opbuild
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

CASES = {
    "plain": ("CPUAdam", torch.float32, {}),
    "master": ("FusedAdam", torch.bfloat16, {"master_weights": True, "max_grad_norm": 0.5}),
    "stochastic": ("FusedAdam", torch.bfloat16, {"stochastic_rounding": True, "seed": 5}),
    "nearest": ("FusedAdam", torch.bfloat16, {"stochastic_rounding": False}),
    "half": ("FusedAdam", torch.float16, {"stochastic_rounding": False}),
    "default": ("CPUAdam", torch.bfloat16, {}),
}
folder, is_first = sys.argv[1], sys.argv[2] == "7173ef9"
if not is_first:
    CASES["torchs"] = ("Adam", torch.float32, {"maximize": True})
    CASES["decoupled"] = ("AdamW", torch.bfloat16, {"stochastic_rounding": True, "seed": 3})
if sys.argv[2] in ("a5044cf", "3be108d"):
    CASES["coded"] = ("AdamW", torch.bfloat16, {"optim_bits": 8, "stochastic_rounding": False})

def make(case, seed):
    name, dtype, options = CASES[case]
    torch.manual_seed(seed)
    model = torch.nn.Linear(33, 131, dtype=dtype)
    return model, getattr(opbuild, name)(model.parameters(), lr=0.01, weight_decay=0.1, **options)

def train(model, optimizer):
    for step in range(3):
        for param in model.parameters():
            param.grad = (torch.arange(param.numel()).view_as(param) % 7 - step).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"]
"""
WRITE = """
for case in CASES:
    model, optimizer = make(case, seed=0)
    train(model, optimizer)
    torch.save((model, optimizer), f"{folder}/{case}.pickle")
    torch.save((model.state_dict(), optimizer.state_dict()), f"{folder}/{case}.checkpoint")
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=f"{folder}/{case}.distributed")
    torch.save(train(model, optimizer), f"{folder}/{case}.expected")
torch.save(opbuild.OpBuildError("summary", "needed", ["found"], "fix", "log"), f"{folder}/error.pickle")
"""
READ = """
def from_pickle(case):
    return torch.load(f"{folder}/{case}.pickle", weights_only=False)

def from_checkpoint(case):
    restored = make(case, seed=1)
    for target, state in zip(restored, torch.load(f"{folder}/{case}.checkpoint")):
        target.load_state_dict(state)
    return restored

def from_distributed_checkpoint(case):
    restored = make(case, seed=1)
    dcp.load(state := dict(zip("mo", get_state_dict(*restored))), checkpoint_id=f"{folder}/{case}.distributed")
    set_state_dict(*restored, model_state_dict=state["m"], optim_state_dict=state["o"])
    return restored

for case in CASES:
    for restore in (from_pickle, from_checkpoint, from_distributed_checkpoint):
        model, optimizer = restore(case)
        # The first release's fp16 moments are widened, unless a pickle has kept the optimizer's choice of dtype.
        is_widened = is_first and case == "half" and restore is not from_pickle
        weights, saved = torch.load(f"{folder}/{case}.checkpoint")
        found = (model.state_dict(), optimizer.state_dict()["state"])
        torch.testing.assert_close(found, (weights, saved["state"]), rtol=0, atol=0, check_dtype=not is_widened)
        assert not is_widened or found[1][0]["exp_avg"].dtype == torch.float32
        # The noise differs between releases. A pickle keeps its options, and so the old default of rounding to nearest.
        keeps_nearest = restore is from_pickle and sys.argv[2] != "3be108d"
        has_other_noise = case in ("stochastic", "decoupled") or (case == "default" and not keeps_nearest)
        slack = {"rtol": 0.03, "atol": 0.02} if is_widened or has_other_noise else {"rtol": 0, "atol": 0}
        expected = torch.load(f"{folder}/{case}.expected")
        torch.testing.assert_close(train(model, optimizer), expected, check_dtype=not is_widened, **slack)
assert torch.load(f"{folder}/error.pickle", weights_only=False).fix == "fix"
"""
BUILDER = """
import opbuild
class Builder(opbuild.OpBuilder):
    NAME = "kept"
    def sources(self): return ["kept.cpp"]
    def include_paths(self): return ["include"]
    def cxx_args(self): return ["-O1", "-DTEXT=a b", self.cpu_arch(), self.simd_width()]
    def extra_ldflags(self): return ["-lm"]
"""
MODULE = '#include "number.h"' + support.c_module("kept", "NUMBER")
OPERATOR = """
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
static int registered = [] {
  TorchLibraryHandle library;
  aoti_torch_library_init_fragment("kept", __FILE__, __LINE__, &library);
  return aoti_torch_library_def(library, "one() -> int");
}();
"""
# Prints each public name, with the parameters of each function and method, each command's options and each setting.
INTERFACE = """
import argparse, importlib, inspect, json, os, opbuild
from opbuild import build_backend
from opbuild.cli import main

def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name] for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

def options(parser, prefix):
    for action in parser._actions:
        yield from (f"{prefix} {option}" for option in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from options(command, f"{prefix} {name}")

has_base = "base" in os.listdir(opbuild.__path__[0])
settings = importlib.import_module("opbuild.base.settings" if has_base else "opbuild.settings")
public = {name: getattr(opbuild, name) for name in opbuild.__all__}
if "cpp_extension.py" in os.listdir(opbuild.__path__[0]):
    module = importlib.import_module("opbuild.cpp_extension")
    public |= {f"cpp_extension.{name}": getattr(module, name) for name in module.__all__}
    public["shipping"] = build_backend.shipping
found = dict.fromkeys([*settings.OWN, *options(main._parser(), "opbuild")], [])
for name, value in public.items():
    found[name] = parameters(value)
    for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
        if not member.startswith("_"):
            found[f"{name}.{member}"] = parameters(method) if inspect.isfunction(method) else []
print(json.dumps(found))
"""


class Release(NamedTuple):
    commit: str
    folder: object

    @property
    def options(self):
        """Those that make a new process run the release, with a cache of its own."""
        return {"cwd": self.folder, "PYTHONPATH": self.folder, "OPBUILD_CACHE_DIR": self.folder / "cache"}


@pytest.fixture(params=[SECOND, *(pytest.param(each, marks=pytest.mark.slow) for each in (FIRST, THIRD, FOURTH))])
def release(request, shared):
    def unpack(folder):
        archive = ("archive", "--output", folder / "release.tar", request.param, "opbuild", "csrc")
        if support.run(support.need("git"), *archive, cwd=support.ROOT, ok=None).returncode:
            support.lacking(f"this checkout's history does not reach {request.param}")
        shutil.unpack_archive(folder / "release.tar", folder)
        loaded = python(f"{support.LOAD_ADAM}; print(opbuild.__file__)", **Release(request.param, folder).options)
        assert loaded.stdout.split()[-1].startswith(str(folder))

    return Release(request.param, support.made_once(shared / request.param, unpack))


@pytest.mark.slow
def test_its_names_arguments_options_and_settings_are_all_still_there(release):
    then, now = (json.loads(python(INTERFACE, **options).stdout) for options in (release.options, {}))
    assert len(then) > 100
    assert set(then) <= set(now)
    for name, parameters in then.items():
        by_position = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(by_position)] == by_position, name
        assert {each[0] for each in parameters} <= {each[0] for each in now[name]}, name


@pytest.mark.slow
def test_its_pickles_checkpoints_and_distributed_checkpoints_open_whole_and_go_on(release, tmp_path):
    python(OPTIMIZERS + WRITE, tmp_path, release.commit, **release.options)
    python(OPTIMIZERS + READ, tmp_path, release.commit)


def prebuilt_by(release, folder, source, builder=BUILDER):
    """The options for a process of today that may use only what the release has built from this source."""
    (folder / "include").mkdir()
    for name, text in {"mine.py": builder, "kept.cpp": source, "include/number.h": "#define NUMBER 7"}.items():
        (folder / name).write_text(text)
    support.cli("prebuild", "mine:Builder", "--output", folder / "store", **release.options | {"cwd": folder})
    return {"cwd": folder, "OPBUILD_PATH": folder / "store", "OPBUILD_NO_COMPILE": 1}


@pytest.mark.slow
def test_its_store_serves_an_unchanged_op_and_says_why_it_passes_over_a_changed_one(release, cache, tmp_path):
    options = prebuilt_by(release, tmp_path, MODULE)
    code = "import mine; print(mine.Builder().load().number)"
    assert python(code, **options).stdout == "7\n"
    (tmp_path / "include/number.h").write_text("#define NUMBER 8")
    assert "built from other sources" in python(code, ok=False, **options).stderr
    assert python(code, **options | {"OPBUILD_NO_COMPILE": None}).stdout == "8\n"


@pytest.mark.slow
@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_its_operators_load_beside_others_and_are_refused_if_registered_already(release, cache, tmp_path):
    options = prebuilt_by(release, tmp_path, OPERATOR)
    code = """
        import mine, opbuild, pytest, torch
        rival = torch.library.Library("kept", "FRAGMENT")
        rival.define("one() -> int")
        with pytest.raises(opbuild.OpBuildError, match="restart Python, or rename"):
            mine.Builder().load()
        rival._destroy()
        torch.library.define("kept::two", "() -> int")
        assert mine.Builder().load().one
    """
    python(code, **options)


FLAGS = {
    "native": ["-march=native"],
    "a feature": ["-mavx2"],
    "folders": ["-Iinclude", "-isystem", "other"],
    "a response file": ["@{folder}/flags.rsp"],
    "a forced header": ["-include", "{folder}/include/number.h"],
}


@pytest.mark.slow
@support.on_x86
@pytest.mark.parametrize("kind", FLAGS)
def test_its_entries_load_whatever_their_flags_and_the_cache_builds_them_once_more(release, cache, tmp_path, kind):
    (tmp_path / "flags.rsp").write_text("-DUNUSED=1")
    builder = f"{BUILDER}    def cxx_args(self): return {[flag.format(folder=tmp_path) for flag in FLAGS[kind]]}"
    options = prebuilt_by(release, tmp_path, MODULE, builder)
    code = "import mine; print(mine.Builder().load().number)"
    assert python(code, **options).stdout == "7\n"
    (tmp_path / "store").rename(cache)
    assert python(code, cwd=tmp_path, OPBUILD_NO_COMPILE=1).stdout == "7\n"
    assert ["building" in python(code, cwd=tmp_path).stderr for _ in range(2)] == [
        release.commit != FOURTH,  # whose entries say what built them
        False,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("release", [THIRD, FOURTH], indirect=True)
def test_its_entry_with_several_linked_files_loads_until_one_of_them_changes(release, cache, tmp_path):
    def write(name, value):
        support.run("sh", "-c", f"echo 'int {name} = {value};' | gcc -fPIC -xc -c - -o {name}.o", cwd=tmp_path)

    for name in "abc":
        write(name, 1)
    support.run("ar", "rcT", "thin.a", "c.o", cwd=tmp_path)
    builder = (
        f"{BUILDER}    def extra_ldflags(self): return {[str(tmp_path / name) for name in ('a.o', 'b.o', 'thin.a')]}"
    )
    options = prebuilt_by(release, tmp_path, "extern int a, b, c;" + support.c_module("kept", "a + b + c"), builder)
    code = "import mine; print(mine.Builder().load().number)"
    for name in "abc":
        assert python(code, **options).stdout == "3\n"
        write(name, 2)
        assert f"{name}.o has changed" in python(code, ok=False, **options).stderr
        write(name, 1)


@pytest.mark.slow
@pytest.mark.parametrize("release", [THIRD, FOURTH], indirect=True)
def test_its_recording_builds_a_store_that_serves_the_job_and_gains_nothing_from_a_new_run(release, cache, tmp_path):
    prebuilt_by(release, tmp_path, MODULE)
    job = f"""
        import mine
        from opbuild.cpp_extension import load, load_inline
        print(mine.Builder().load().number, load("kept", "kept.cpp", ["-O1"], extra_include_paths=["include"]).number)
        print(load_inline("text", {support.c_module("text", 8)!r}, no_implicit_headers=True).number)
    """
    options = {"cwd": tmp_path, "OPBUILD_RECORD": "ops.json"}
    python(job, **release.options | options)
    recorded = (tmp_path / "ops.json").read_text()
    support.cli("prebuild", "--from", "ops.json", "--output", "today", cwd=tmp_path)
    support.cli("cache", "clear")
    assert python(job, OPBUILD_PATH="today", OPBUILD_NO_COMPILE=1, **options).stdout == "7 7\n8\n"
    assert (tmp_path / "ops.json").read_text() == recorded


def test_its_own_kernel_is_listed_and_passed_over_with_the_reason(release):
    old_cache = {"OPBUILD_CACHE_DIR": release.folder / "cache"}
    [entry] = (each for each in support.cli_json("cache", "list", **old_cache)["entries"] if each["op"] == "cpu_adam")
    assert entry["kind"] == "entry"
    assert entry["reason"] == "it is from another version of opbuild"
    assert "built from other sources" in python(support.LOAD_ADAM, ok=False, OPBUILD_NO_COMPILE=1, **old_cache).stderr


@pytest.mark.parametrize("release", [SECOND, pytest.param(FOURTH, marks=pytest.mark.slow)], indirect=True)
def test_its_own_kernel_still_loads_while_the_sources_are_the_same(release, tmp_path):
    shutil.rmtree(support.copy_of_project(tmp_path) / "csrc")
    shutil.copytree(release.folder / "csrc", tmp_path / "csrc")
    if release.commit == SECOND:  # which had one source fewer
        definitions = tmp_path / "opbuild/optim/kernels/definitions.py"
        definitions.write_text(definitions.read_text().replace('CSRC / "cpu_adam_extras.cpp", ', ""))
    options = release.options | {"cwd": tmp_path, "PYTHONPATH": tmp_path}
    assert support.load(support.LOAD_ADAM, OPBUILD_NO_COMPILE=1, **options) == (support.BEST, "cache")
    assert support.cli_json("cache", "list", **options)["entries"][0]["runs_here"]
