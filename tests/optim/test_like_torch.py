"""opbuild.Adam and AdamW beside torch's, on the cases that the installed torch tests its own optimizers with."""

import copy
import inspect
import pickle
import re

import pytest
import torch

import opbuild
from tests import adam, support
from tests.adam import BF16, F16, after_steps, assert_same_bits, everything, parameter, saved


@pytest.fixture(params=["Adam", "AdamW"])
def pair(request):
    """Our class and torch's."""
    return getattr(opbuild, request.param), getattr(torch.optim, request.param)


@pytest.fixture(scope="module")
def torchs_data():
    support.need_module("expecttest")
    from torch.testing._internal import common_optimizers

    return common_optimizers


def info_on(data, kind):
    return next(info for info in data.optim_db if info.optim_cls is kind)


def assert_alike(ours, theirs):
    mine, torchs = ours.state_dict(), theirs.state_dict()
    assert mine["param_groups"] == torchs["param_groups"]
    torch.testing.assert_close(mine["state"], torchs["state"])
    torch.testing.assert_close(everything(ours), everything(theirs))


def test_the_signature_is_torchs_and_then_our_options(pair):
    ours, theirs = ([(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()] for kind in pair)
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_each_of_torchs_configurations_gives_its_result(pair, torchs_data):
    info = info_on(torchs_data, pair[1])
    cases = torchs_data._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    cases += info.optim_inputs_func("cuda") + info.optim_inputs_func("mps")  # these add tensors as hyper-parameters
    compared = 0
    for case in cases:
        ours, theirs = (kind(adam.simple(), **copy.deepcopy(case.kwargs)) for kind in pair)
        if case.kwargs.get("capturable") and not case.kwargs.get("amsgrad"):
            theirs.param_groups[0]["capturable"] = False  # the kernels take it on a CPU too, where torch refuses it
        try:
            after_steps(theirs, 5)
        except (AssertionError, RuntimeError) as refusal:  # `capturable` on a CPU, or `differentiable` on leaves
            with pytest.raises(type(refusal), match=re.escape(str(refusal))):
                ours.step()
            continue
        after_steps(ours, 5)
        theirs.param_groups[0]["capturable"] = case.kwargs.get("capturable", False)
        assert_alike(ours, theirs)
        compared += 1
    assert compared >= 16


def test_each_of_torchs_errors_is_ours_too(pair, torchs_data):
    cases = info_on(torchs_data, pair[1]).optim_error_inputs_func("cpu", torch.float32)
    assert len(cases) >= 8
    for case in cases:
        given = case.optimizer_error_input
        error, text = case.error_type, case.error_regex
        with (pytest.warns if issubclass(error, Warning) else pytest.raises)(error, match=text):
            pair[0](adam.simple() if given.params is None else given.params, **given.kwargs)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_maximize_is_for_each_group_and_equals_a_negated_gradient(pair, clip):
    results = []
    for maximize in (True, False):
        up, down = adam.simple()
        up.grad *= 1 if maximize else -1
        groups = [{"params": [up], "maximize": maximize}, {"params": [down]}]
        results.append(after_steps(pair[0](groups, weight_decay=0.1, max_grad_norm=clip)))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"foreach": True, "maximize": True}, {"amsgrad": True}], ids=str
)
def test_a_checkpoint_moves_from_torch_and_back(pair, options):
    unbroken = pair[1](adam.simple(), lr=0.01, weight_decay=0.5, **options)
    source = unbroken
    after_steps(unbroken)
    for kind in pair:
        resumed = kind([parameter(p.detach().clone(), p.grad) for p in source.param_groups[0]["params"]])
        resumed.load_state_dict(saved(source))
        after_steps(resumed)
        after_steps(unbroken)
        assert_alike(resumed, unbroken)
        source = resumed


@pytest.mark.parametrize("other", [opbuild.CPUAdam, opbuild.FusedAdam])
def test_a_checkpoint_moves_between_our_own_classes(other):
    unbroken, source = (other(adam.simple(), weight_decay=0.1) for _ in range(2))
    params = source.param_groups[0]["params"]
    for kind, counter in ((opbuild.AdamW, torch.Tensor), (other, int)):
        after_steps(source)
        (target := kind(params)).load_state_dict(saved(source))
        assert type(target.state[params[0]]["step"]) is counter
        source = target
    assert_same_bits(after_steps(source), after_steps(unbroken, 9))


def test_a_step_key_of_the_users_own_in_a_group_is_kept_and_changes_no_count(pair):
    source = pair[0](params := adam.simple())
    source.step()
    params[0].grad, source.param_groups[0]["step"] = None, 4
    before = after_steps(source)
    (resumed := pair[0](params)).load_state_dict(saved(source))
    assert resumed.param_groups[0]["step"] == 4
    assert_same_bits(everything(resumed), before)


def test_adamw_stays_adamw_whatever_it_loads():
    optimizer = opbuild.AdamW(adam.simple())
    optimizer.load_state_dict(saved(torch.optim.Adam(adam.simple(), weight_decay=0.1)))
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


def test_the_step_tensor_counts_in_place_and_any_other_count_becomes_one(pair):
    optimizer = pair[0](params := adam.simple(sizes=(5, 5, 5, 0)))
    optimizer.step()
    kept = optimizer.state[params[0]]["step"]
    optimizer.state[params[1]]["step"] = 10
    optimizer.state[params[2]]["step"] = torch.tensor(20, dtype=torch.int64)
    after_steps(optimizer, 2)
    assert optimizer.state[params[0]]["step"] is kept
    counts = [optimizer.state[p]["step"] for p in params]
    torch.testing.assert_close(counts, list(torch.tensor([3.0, 12.0, 22.0, 3.0])))


@pytest.mark.parametrize("count", [-1.0, 0.5, torch.nan, torch.inf, [1.0, 1.0]])
def test_a_step_tensor_that_is_no_count_is_refused(pair, count):
    optimizer = pair[0](params := adam.simple())
    optimizer.step()
    optimizer.state[params[1]]["step"] = torch.tensor(count)
    before = everything(optimizer)
    with pytest.raises(ValueError, match="parameter 1 of group 0: step"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_pickled_or_resumed_run_keeps_its_options_and_its_bits(pair, dtype):
    options = {"max_grad_norm": 0.5, "stochastic_rounding": True}
    optimizer = pair[0](params := adam.simple(dtype=dtype), seed=9, **options)
    after_steps(optimizer)
    resumed, unpickled = pair[0](copy.deepcopy(params), **options), pickle.loads(pickle.dumps(optimizer))
    resumed.load_state_dict(saved(optimizer))
    expected = after_steps(optimizer)
    for twin in (resumed, unpickled):
        for new, old in zip(twin.param_groups[0]["params"], params, strict=True):
            new.grad = old.grad
        assert_same_bits(after_steps(twin), expected)


def test_fused_takes_over_from_the_grad_scaler_and_leaves_the_gradients_as_torch_does(pair):
    results = []
    for kind in pair:
        optimizer, scaler = kind(params := adam.simple(), fused=True), torch.amp.GradScaler("cpu", init_scale=8)
        assert optimizer._step_supports_amp_scaling
        for factor in (1, float("inf"), 2):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append([*adam.everything(optimizer), *(param.grad for param in params)])
    torch.testing.assert_close(*results)


def test_group_keys_that_torch_ignores_change_nothing_in_silence(pair):
    ours, theirs = (kind([{"params": adam.simple(), "seed": 7}]) for kind in pair)
    torch.testing.assert_close(after_steps(ours), after_steps(theirs))
    with pytest.warns(UserWarning, match="bias_correction=False takes effect"):
        pair[0]([{"params": adam.simple(), "bias_correction": False}])


def test_a_shared_step_of_another_dtype_is_refused_and_not_replaced(pair):
    optimizer = pair[0](params := adam.simple())
    optimizer.step()
    shared = optimizer.state[params[0]]["step"] = torch.tensor(1).share_memory_()
    with pytest.raises(RuntimeError, match="a step that processes share"):
        optimizer.step()
    assert optimizer.state[params[0]]["step"] is shared
