"""The native shortcut takes only what the rules in Python take, gives the same bits, and is really used."""

import ctypes
import functools
import gc
import itertools
import math
import os
import random
import sys
import threading

import pytest
import torch

import opbuild
from opbuild.frontends.adam_modules import CpuAdamModule
from opbuild.optim.kernels import abi, c_interface, device_kernel, loading, python_api
from opbuild.optim.step import PendingStep
from opbuild.optim.threads import policy as threads
from opbuild.optim.threads.cores import Cores
from tests import adam, support
from tests.adam import assert_same_bits

NUMBERS = (
    0,
    0.0,
    -0.0,
    1e-45,
    0.5,
    1 - 1e-16,
    1,
    1 + 1e-9,
    1.005,
    2,
    3.39e38,
    3.4e38,
    1e39,
    -1e-30,
    -1e-13,
    -2e-13,
    -1,
    -3.4e38,
    -1e39,
    math.inf,
    math.nan,
    None,
    "1",
)


def outcomes(make_call):
    """For the native path and then for Python's: whether that path did the call, and the tensors afterwards."""
    found = []
    for is_native in (True, False):
        module = type(opbuild.CPUAdamBuilder().load())(loading.loaded("cpu_adam"), {0: False, 1: True})
        name, arguments = make_call()
        if is_native:
            module._finish_in_python = lambda *_: "declined"
        else:
            module._apply = lambda _: abi.DECLINED
        try:
            done = getattr(module, name)(*arguments) == 0
        except (ValueError, RuntimeError, TypeError):
            done = False
        found.append((done, [each for each in arguments if torch.is_tensor(each)]))
    return found


def test_both_take_exactly_the_same_hyper_parameters():
    def make_call(seed):
        chance = random.Random(seed)
        numbers = [3, 0.5, 0.9, 0.99, 1e-8, 2.0, 1.0]  # step, lr, the betas, eps, weight_decay, grad_scale
        for place in chance.sample(range(7), chance.randint(1, 2)):
            numbers[place] = chance.choice(NUMBERS[:-1] if place == 6 else NUMBERS if place else (-1, 0, 1, 2**40))
        tensors = [adam.noise(k, 5).abs() for k in range(4)]
        name, scale = ("adam_rollback", []) if seed % 3 == 0 else ("adam_update_scaled", numbers[6:])
        return name, [seed % 2, *numbers[:6], True, *tensors, *scale]

    verdicts = set()
    for seed in range(600):
        (natively, native_result), (in_python, result) = outcomes(lambda seed=seed: make_call(seed))
        assert natively == in_python, make_call(seed)
        assert_same_bits(native_result, result)
        verdicts.add(natively)
    assert verdicts == {True, False}


def test_tensors_that_the_native_path_takes_python_takes_too_with_the_same_bits():
    def make_call(seed):
        chance = random.Random(seed)
        shape, dtype = chance.choice([(), (1,), (7,), (3, 4), (4, 1, 3)]), chance.choice(adam.DTYPES)
        dtypes = [dtype, dtype, *[chance.choice((dtype, adam.F32))] * 2, adam.BF16]
        tensors = [adam.noise(k, *shape, dtype=kind).abs() for k, kind in enumerate(dtypes)]
        changes = (
            lambda t: adam.relaid(chance, t),
            lambda t: t.to(chance.choice((*adam.DTYPES, torch.float64, torch.int32))),
            lambda t: chance.choice(tensors),
            lambda t: t.flatten()[:1].clone().view([1] * t.dim()).expand(t.shape),
            lambda t: t.flatten()[1:],
            lambda t: t.unsqueeze(0),
        )
        for place in chance.sample(range(5), chance.randint(0, 2)):
            tensors[place] = chance.choice(changes)(tensors[place]) if tensors[place].numel() else tensors[place]
        name, rest = ("adam_update_scaled_copy", [0.5, tensors[4]]) if seed % 3 == 0 else ("adam_update", [])
        return name, [1, 2, 0.1, 0.9, 0.99, 1e-8, 0.1, True, *tensors[:4], *rest]

    verdicts = set()
    for seed in range(600):
        (natively, native_result), (in_python, result) = outcomes(lambda seed=seed: make_call(seed))
        untouched = [each for each in make_call(seed)[1] if torch.is_tensor(each)]
        assert_same_bits(native_result, result if natively else untouched)
        verdicts.add((natively, in_python))
    assert verdicts == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": False}], ids=str)
@pytest.mark.parametrize("dtype", adam.DTYPES)
@pytest.mark.parametrize("make", [opbuild.FusedAdam, opbuild.AdamW])
def test_ordinary_parameters_never_take_the_path_through_python_after_their_first_step(
    monkeypatch, dtype, options, make
):
    image = adam.noise(0, 2, 3, 4, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)
    optimizer = make([*adam.simple(sizes=(5, 0, 70), dtype=dtype), adam.parameter(image, image.clone())], **options)
    optimizer.step()
    monkeypatch.setattr(PendingStep, "_add", lambda *_: pytest.fail("the native gatherer declined"))
    optimizer.step()
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


def _python_calls_in(step):
    calls = []
    gc.disable()  # a collection could run any object's finaliser
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        step()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"master_weights": True}, {"optim_bits": 8}], ids=str)
@pytest.mark.parametrize("make", [opbuild.CPUAdam, opbuild.AdamW])
def test_a_step_makes_as_many_python_calls_for_2000_tensors_as_for_20(make, options):
    calls = []
    for count in (20, 2000):
        ones = functools.partial(torch.ones, 4096 if "optim_bits" in options else 257, dtype=adam.BF16)
        optimizer = make([adam.parameter(ones(), ones()) for _ in range(count)], **options)
        optimizer.step(), optimizer.step()
        calls.append(_python_calls_in(optimizer.step))
    assert "gather" in calls[0]
    assert calls[0] == calls[1]


@pytest.mark.parametrize("op", ["cpu_adam", "cpu_adam_8bit"])
def test_the_library_imports_all_that_python_offers(op):
    listed = c_interface.declare(loading.loaded(op).handle, "python_imports", ctypes.POINTER(abi.Import))()
    names = {each.name.decode() for each in itertools.takewhile(lambda each: each.name, listed)}
    assert {name for name in names if not name.startswith("Py")} == set(python_api.offered())


def test_deepspeeds_multi_tensor_call_takes_the_native_path(monkeypatch):
    monkeypatch.setattr(device_kernel.Kernel, "launch_of", lambda *_: pytest.fail("the native path declined"))
    lists = [[torch.ones(5)] for _ in range(4)]
    opbuild.FusedAdamBuilder().load().multi_tensor_adam(1, None, lists, 0.1, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)
    assert (lists[1][0] < 1).all()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("call", ["optimizer.step()", "module.adam_update(0, 1, 0.1, 0.9, 0.9, 1.0, 0.0, True, *four)"])
@pytest.mark.slow
def test_a_large_step_runs_on_more_than_one_thread(call):
    # A page is charged to the thread that touches it first, which shows who did the work without timing anything.
    code = f"""
        import mmap, pathlib, torch, opbuild
        torch.set_num_threads(2)
        pages = [mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE) for _ in range(4)]
        for memory in pages:
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        four = [torch.frombuffer(memory, dtype=torch.float32) for memory in pages]
        p = torch.nn.Parameter(four[0]); p.grad = four[1]
        optimizer, module = opbuild.CPUAdam([p]), opbuild.CPUAdamBuilder().load()
        optimizer.state[p] = dict(step=0, exp_avg=four[2], exp_avg_sq=four[3])
        module.create_adam(0)
        stats = lambda: pathlib.Path("/proc/self/task").glob("*/stat")
        faults = lambda: {{path: int(path.read_text().rpartition(")")[2].split()[7]) for path in stats()}}
        before = faults()
        {call}
        print(sum(count - before.get(path, 0) >= 1000 for path, count in faults().items()))
    """
    assert support.python(code, OMP_NUM_THREADS=None).stdout == "2\n"


@pytest.mark.parametrize("call", ["optimizer.step()", "module.adam_update(0, 1, 0.1, 0.9, 0.9, 1.0, 0.0, True, *four)"])
def test_a_large_step_on_one_thread_says_so_once(call, monkeypatch, capsys, unbound):
    monkeypatch.setattr(threads, "_notice_given", threading.Lock())
    monkeypatch.setattr(threads, "current", lambda: threads.decide(None, "1", None, Cores(2, 2, None)))
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for size, notices in ((threads.LARGE_STEP - 1, 0), (threads.LARGE_STEP, 1), (threads.LARGE_STEP + 1, 0)):
            four = [torch.zeros(size) for _ in range(4)]
            module = CpuAdamModule(loading.loaded("cpu_adam"), {0: True})
            optimizer = opbuild.CPUAdam([p := adam.parameter(*four[:2])])
            optimizer.state[p] = {"step": 0, "exp_avg": four[2], "exp_avg_sq": four[3]}
            exec(call, {"optimizer": optimizer, "module": module, "four": four})
            assert capsys.readouterr().err.count("runs on one thread") == notices
    finally:
        torch.set_num_threads(before)
