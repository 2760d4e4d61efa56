"""What the first release wrote still opens. That release's own code writes it, straight from git's history."""

import shutil

import pytest

from tests import support
from tests.support import python

RELEASE = "7173ef9"
OPTIMIZERS = """
import sys, torch, opbuild
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

CASES = {
    "plain": ("CPUAdam", torch.float32, {}),
    "master": ("FusedAdam", torch.bfloat16, {"master_weights": True, "max_grad_norm": 0.5}),
    "stochastic": ("FusedAdam", torch.bfloat16, {"stochastic_rounding": True, "seed": 5}),
    "half": ("FusedAdam", torch.float16, {}),
}

def make(case, seed):
    name, dtype, options = CASES[case]
    torch.manual_seed(seed)
    model = torch.nn.Linear(33, 7, dtype=dtype)
    return model, getattr(opbuild, name)(model.parameters(), lr=0.01, weight_decay=0.1, **options)

def train(model, optimizer):
    for step in range(3):
        for param in model.parameters():
            param.grad = (torch.arange(param.numel()).view_as(param) % 7 - step).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"]

folder = sys.argv[1]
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
        # fp16 moments are widened, unless a pickle has kept the optimizer's choice of dtype.
        is_widened = case == "half" and restore is not from_pickle
        weights, saved = torch.load(f"{folder}/{case}.checkpoint")
        found = (model.state_dict(), optimizer.state_dict()["state"])
        torch.testing.assert_close(found, (weights, saved["state"]), rtol=0, atol=0, check_dtype=not is_widened)
        assert not is_widened or found[1][0]["exp_avg"].dtype == torch.float32
        # That release's rounding noise was correlated between elements, so today's is other noise.
        slack = {"rtol": 0.03, "atol": 0.02} if is_widened or case == "stochastic" else {"rtol": 0, "atol": 0}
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


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The options that make a new process run the release, with a cache of its own."""
    folder = tmp_path_factory.mktemp("released")
    archive = ("archive", "--output", folder / "release.tar", RELEASE, "opbuild", "csrc")
    if support.run(support.need("git"), *archive, cwd=support.ROOT, ok=None).returncode:
        support.lacking(f"this checkout's history does not reach {RELEASE}")
    shutil.unpack_archive(folder / "release.tar", folder)
    options = {"cwd": folder, "PYTHONPATH": folder, "OPBUILD_CACHE_DIR": folder / "cache"}
    assert python(f"{support.LOAD}; print(opbuild.__file__)", **options).stdout.split()[-1].startswith(str(folder))
    return options


def test_its_pickles_checkpoints_and_distributed_checkpoints_open_whole_and_go_on(released, tmp_path):
    python(OPTIMIZERS + WRITE, tmp_path, **released)
    python(OPTIMIZERS + READ, tmp_path)


def test_its_store_serves_an_unchanged_op_and_says_why_it_passes_over_a_changed_one(released, cache, tmp_path):
    (tmp_path / "include").mkdir()
    for name, text in {"mine.py": BUILDER, "kept.cpp": MODULE, "include/number.h": "#define NUMBER 7"}.items():
        (tmp_path / name).write_text(text)
    support.cli("prebuild", "mine:Builder", "--output", tmp_path / "store", **released | {"cwd": tmp_path})
    options = {"cwd": tmp_path, "OPBUILD_PATH": tmp_path / "store", "OPBUILD_NO_COMPILE": 1}
    code = "import mine; print(mine.Builder().load().number)"
    assert python(code, **options).stdout == "7\n"
    (tmp_path / "include/number.h").write_text("#define NUMBER 8")
    assert "built from other sources" in python(code, ok=False, **options).stderr
    assert python(code, **options | {"OPBUILD_NO_COMPILE": None}).stdout == "8\n"


def test_its_own_kernel_is_listed_and_passed_over_with_the_reason(released):
    old_cache = {"OPBUILD_CACHE_DIR": released["OPBUILD_CACHE_DIR"]}
    [entry] = support.cli_json("cache", "list", **old_cache)["entries"]
    assert (entry["op"], entry["kind"], entry["reason"]) == (
        "cpu_adam",
        "entry",
        "it is from another version of opbuild",
    )
    assert "built from other sources" in python(support.LOAD, ok=False, OPBUILD_NO_COMPILE=1, **old_cache).stderr
