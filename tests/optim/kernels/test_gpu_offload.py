"""pytest -m gpu: offload=True. test_nvrtc.py runs these on the strict driver too."""

import copy
import gc
import os

import pytest
import torch

import opbuild
from opbuild.base.system import cgroups
from opbuild.optim import offload, sharding
from opbuild.optim.kernels import driver
from opbuild.optim.step import PendingStep
from tests import adam, gpu
from tests.adam import BF16, F32, after_steps, assert_same_bits, everything
from tests.gpu import OPTIONS, compiler, model, new_gradients  # noqa: F401

pytestmark = pytest.mark.gpu


def tensors_of(optimizer):
    return [sharding.shard_of(state[key]) for state in optimizer.state.values() for key in offload.KEYS if key in state]


def assert_offloaded(optimizer):
    assert tensors_of(optimizer)
    assert all(optimizer._host.has_whole(state) for state in optimizer.state.values())
    assert all(tensor.is_cpu for tensor in tensors_of(optimizer))


@pytest.fixture
def registered(monkeypatch):
    """The size of each range that is registered now, by its address."""
    sizes, call = {}, driver.call

    def noting(name, *arguments):
        call(name, *arguments)
        if name == "cuMemHostRegister_v2":
            sizes[arguments[0].value] = arguments[1].value
        elif name == "cuMemHostUnregister":
            del sizes[arguments[0].value]

    gc.collect()
    monkeypatch.setattr(driver, "call", noting)
    return sizes


@pytest.mark.parametrize("kind", [opbuild.Adam, opbuild.FusedAdam])
@pytest.mark.parametrize(("dtype", "options"), OPTIONS, ids=str)
def test_it_has_the_resident_bits_and_checkpoints_move_both_ways(kind, dtype, options):
    resident, moving = kind(twins := model(dtype), weight_decay=0.1, **options), None
    params = model(dtype)
    for stage, is_offloaded in enumerate((True, False, True, True)):
        earlier, moving = moving, kind(params, weight_decay=0.1, offload=is_offloaded, **options)
        if earlier:
            moving.load_state_dict(adam.saved(earlier) if stage % 2 else earlier.state_dict())
        for step in range(2):
            new_gradients(stage + step, params, twins)
            moving.step(), resident.step()
        assert_same_bits(everything(moving), everything(resident))
        if is_offloaded:
            assert_offloaded(moving)


def test_random_problems_have_the_resident_bits():
    for seed in range(25):
        cases = [adam.problem(seed, "cuda", extras=True) for _ in range(2)]
        optimizers = (
            opbuild.FusedAdam(c.params, offload=each, **c.options) for c, each in zip(cases, (True, False), strict=True)
        )
        assert_same_bits(*map(after_steps, optimizers))


def test_one_group_may_be_offloaded_and_a_cpu_parameter_stays_as_it_is():
    def made(is_offloaded):
        groups = [{"params": model(BF16)}, {"params": [*model(F32), *adam.simple()], "offload": is_offloaded}]
        return opbuild.AdamW(groups, max_grad_norm=1.0)

    assert_same_bits(after_steps(optimizer := made(True)), after_steps(made(False)))
    on_gpu = [
        [optimizer.state[param]["exp_avg"].is_cuda for param in group["params"]] for group in optimizer.param_groups
    ]
    assert on_gpu == [[True] * 4, [False] * 6]


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"optim_bits": 8}], ids=str)
def test_the_state_takes_one_registration_never_visits_the_gpu_and_is_given_back(options, registered, monkeypatch):
    params = gpu.on_gpu(adam.simple(sizes=(40_000, 4097, *[257] * 20), dtype=BF16))
    late, params[1].grad = params[1].grad, None
    optimizer = opbuild.AdamW(params, offload=True, **options)
    [size] = registered.values()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    params[1].grad = late
    optimizer.step()
    assert list(registered.values()) == [size]
    assert size <= 1.05 * sum(tensor.nbytes for tensor in tensors_of(optimizer))
    for checkpoint in (optimizer.state_dict, lambda: adam.saved(optimizer)):  # noqa: F821
        optimizer.load_state_dict(checkpoint())
        gc.collect()
        assert list(registered.values()) == [size]
    assert torch.cuda.max_memory_allocated() - before < 10_000
    monkeypatch.delattr(PendingStep, "_add")  # the path through Python
    optimizer.step()

    kept = optimizer.state[params[2]]["exp_avg"]
    expected = kept.clone()
    del optimizer, checkpoint
    gc.collect()
    assert registered
    assert torch.equal(kept, expected)
    del kept
    assert not registered


def test_the_host_may_read_the_state_as_soon_as_the_step_returns():
    (optimizer := opbuild.Adam(params := model(F32), betas=(0.0, 0.0), offload=True)).step()
    params[1].grad.fill_(5)
    gpu.keep_busy()
    optimizer.step()
    assert optimizer.state[params[1]]["exp_avg"].unique().tolist() == [5]
    assert gpu.is_idle()


def test_an_offloaded_step_replays_from_a_graph():
    replayed, plain = opbuild.AdamW(model(BF16), offload=True, capturable=True), opbuild.AdamW(model(BF16))
    replayed.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.step()
    graph.replay(), graph.replay()
    replayed.state_dict()  # waits for the replays
    assert_same_bits(everything(replayed), after_steps(plain))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_replaced_tensor_is_taken_in_and_the_old_one_is_left_alone(device, registered, caplog):
    ours, resident = (opbuild.AdamW(model(F32), offload=each) for each in (True, False))
    after_steps(ours), after_steps(resident)
    for _ in range(5):
        state, twin = (each.state[each.param_groups[0]["params"][1]] for each in (ours, resident))
        old, expected = state["exp_avg"], state["exp_avg"].clone()
        state["exp_avg"], twin["exp_avg"] = (old * 2).to(device), twin["exp_avg"] * 2
        assert_same_bits(after_steps(ours, 1), after_steps(resident, 1))
        assert torch.equal(old, expected)
        assert len(registered) <= 3
    assert_offloaded(ours)
    assert caplog.text.count("moves it back") == (device == "cuda")
    state["exp_avg"] = torch.zeros(3)
    with pytest.raises(RuntimeError, match="exp_avg has shape"):
        ours.step()


def test_a_parameter_that_gets_another_layout_and_a_copied_optimizer_go_on_alike():
    found = []
    for is_offloaded in (True, False):
        (optimizer := opbuild.AdamW(params := model(BF16), offload=is_offloaded)).step()
        params[-1].data = params[-1].data.contiguous()
        optimizer.step()
        copied = copy.deepcopy(optimizer)
        for twin, param in zip(copied.param_groups[0]["params"], params, strict=True):
            twin.grad = param.grad
        found.append(after_steps(copied))
        assert copied._host.devices == ({0} if is_offloaded else set())
    assert_same_bits(*found)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_read_and_drop_the_state():
    ours, resident = (opbuild.AdamW(model(F32), offload=each) for each in (True, False))
    ours.step()
    expected = tensors_of(ours)[0].tolist()
    if not (child := os.fork()):
        is_right = tensors_of(ours)[0].tolist() == expected
        ours.state.clear()
        os._exit(0 if is_right and not ours._host._regions else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(after_steps(ours, 2), after_steps(resident))


def test_memory_that_cannot_be_locked_is_refused_by_the_constructor(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cgroups, "free_memory", lambda: 1000)
        with pytest.raises(opbuild.OpBuildError, match="(?s)offload=True.*needed.*host memory.*are free"):
            opbuild.AdamW(model(F32), offload=True)
    with monkeypatch.context() as patch:
        patch.setattr(offload, "_PORTABLE_AND_MAPPED", 1 << 20)  # no driver takes this flag
        with pytest.raises(opbuild.OpBuildError, match="(?s)cuMemHostRegister_v2 gave CUDA error 1.*optim_bits=8"):
            opbuild.AdamW(model(F32), offload=True)
    assert_same_bits(*(after_steps(opbuild.AdamW(model(F32), offload=each)) for each in (True, False)))


def test_it_is_refused_where_torchs_own_step_would_ignore_it():
    with pytest.raises(ValueError, match="offload=True cannot apply"):
        opbuild.AdamW(model(F32), amsgrad=True, offload=True)


@pytest.mark.parametrize("options", [{"master_weights": True, "max_grad_norm": 0.5}, {"optim_bits": 8}], ids=str)
def test_the_dtensors_of_fsdp2_are_offloaded_to_the_same_bits(options, tmp_path):
    with gpu.one_rank(tmp_path) as sharded:
        found = []
        for is_offloaded in (True, False):
            params = [adam.parameter(*(sharded(adam.noise(k, 70, 64, dtype=BF16)) for k in (n, n + 9))) for n in (0, 1)]
            (first := opbuild.AdamW(params, offload=is_offloaded, **options)).step()
            (second := opbuild.AdamW(params, offload=is_offloaded, **options)).load_state_dict(first.state_dict())
            second.step(), second.step()
            found.append([each.detach().cpu() for each in (*map(sharding.shard_of, params), *tensors_of(second))])
            if is_offloaded:
                assert_offloaded(second)
        assert_same_bits(*found)
