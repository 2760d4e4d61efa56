import importlib
import warnings

import pytest
import torch

import opbuild
from tests import adam, support
from tests.adam import BF16, after_steps, assert_same_bits, everything, parameter, saved

pytestmark = pytest.mark.parametrize("make", [opbuild.CPUAdam, opbuild.FusedAdam])


def twins(optimizer):
    return [parameter(p.detach().clone(), p.grad) for p in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(
    "options",
    [
        {"fp32_optimizer_states": True},
        {"master_weights": True},
        {"stochastic_rounding": True, "fp32_optimizer_states": False},
    ],
    ids=str,
)
def test_a_resumed_bf16_run_has_the_bits_of_an_unbroken_one(make, options):
    seeded = {"seed": 77} if "stochastic_rounding" in options else {}
    unbroken = make(adam.simple(dtype=BF16), lr=0.01, weight_decay=0.1, **options, **seeded)
    unbroken.adam_w_mode = False
    after_steps(unbroken)
    resumed = make(twins(unbroken), **options)
    resumed.load_state_dict(saved(unbroken))
    assert_same_bits(after_steps(resumed), after_steps(unbroken))


def test_the_first_released_format_loads(make):
    group = {"lr": 0.5, "betas": (0.0, 0.0), "eps": 0.0, "weight_decay": 0.0, "bias_correction": True, "amsgrad": False}
    group |= {"decoupled_weight_decay": True, "rounding_seed": 3, "params": [0]}
    state = {"step": 7, "exp_avg": torch.ones(1), "exp_avg_sq": torch.ones(1), "master_param": torch.tensor([1.001])}
    optimizer = make([p := parameter(torch.ones(1, dtype=BF16), torch.ones(1, dtype=BF16))], master_weights=True)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    optimizer.step()
    assert (optimizer.state[p]["step"], optimizer.state[p]["master_param"].item()) == (8, pytest.approx(0.501))


@pytest.mark.parametrize("peer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("fused", [False, True])
def test_checkpoints_pass_from_torch_and_back_with_their_mode(make, peer, fused):
    theirs = peer(adam.simple(), lr=0.01, weight_decay=0.5, fused=fused)
    after_steps(theirs)
    ours = make(twins(theirs))
    ours.load_state_dict(saved(theirs))
    after_steps(ours)
    back = torch.optim.Adam(twins(ours))
    back.load_state_dict(saved(ours))
    torch.testing.assert_close(after_steps(back), after_steps(theirs, 6))


@pytest.mark.parametrize(
    ("counts", "dtypes", "group_step", "repaired", "guess"),
    [
        ((0, 0, 3), "fff", 0, [3, 3, 3], False),
        ((0, 6), "fb", 0, [3, 3], True),
        ((2, 0, 3), "fff", 0, [5, 5, 5], True),
        ((4, 4), "ff", 0, [4, 4], False),
        ((None, None), "ff", 9, [9, 9], False),
    ],
)
def test_deepspeeds_fused_adam_counts_are_repaired(make, counts, dtypes, group_step, repaired, guess):
    params = [adam.simple(dtype={"f": adam.F32, "b": BF16}[letter])[0] for letter in dtypes]
    moments = {"exp_avg": torch.ones(5), "exp_avg_sq": torch.ones(5)}
    state = {i: moments if count is None else {"step": count, **moments} for i, count in enumerate(counts)}
    optimizer = make(params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.load_state_dict({"state": state, "param_groups": [{"step": group_step, "params": list(state)}]})
    assert [optimizer.state[p]["step"] for p in params] == repaired
    assert any("guess" in str(warning.message) for warning in caught) == guess


@pytest.mark.parametrize(
    "source",
    [
        lambda: torch.optim.Adam(adam.simple(), amsgrad=True),
        lambda: torch.optim.Adam(adam.simple(), maximize=True),
        lambda: torch.optim.Adam(adam.simple(sizes=(5, 71))),
        lambda: torch.optim.Adam(adam.simple(sizes=(5,))),
        lambda: torch.optim.SGD(adam.simple(), momentum=0.9),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_whole(make, source):
    (other := source()).step()
    optimizer = make(adam.simple(), lr=0.25)
    before = after_steps(optimizer)
    with pytest.raises((ValueError, NotImplementedError)):
        optimizer.load_state_dict(saved(other))
    assert_same_bits(everything(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_dropping_master_weights_is_said(make):
    (source := make(adam.simple(dtype=BF16), master_weights=True)).step()
    with pytest.warns(UserWarning, match="master_weights=True"):
        make(adam.simple(dtype=BF16), fp32_optimizer_states=True).load_state_dict(saved(source))


def test_load_hooks_see_plain_states(make):
    (optimizer := make(adam.simple())).step()
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"][0]["step"]))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(next(iter(own.state.values()))["step"]))
    optimizer.load_state_dict(saved(optimizer))
    assert seen == [1, 1]


def test_narrowing_the_moments_is_said(make):
    (source := make(adam.simple(dtype=BF16), fp32_optimizer_states=True)).step()
    with pytest.warns(UserWarning, match="fp32_optimizer_states=True"):
        make(adam.simple(dtype=BF16), fp32_optimizer_states=False).load_state_dict(saved(source))


def test_counts_that_deepspeed_resumed_from_are_kept_apart(make):
    (optimizer := make(params := adam.simple(sizes=(1,) * 4))).step()
    state = saved(optimizer)
    state["param_groups"][0]["step"] = 0
    for key, count in enumerate((10, 1000, 1000, 1005)):
        state["state"][key]["step"] = count
    optimizer.load_state_dict(state)
    assert [optimizer.state[p]["step"] for p in params] == [15, 1005, 1005, 1005]


@pytest.mark.slow
@pytest.mark.peers
@pytest.mark.long
def test_torchaos_8_bit_checkpoint_is_refused_by_its_name(make):
    support.need_module("torchao")
    (source := importlib.import_module("torchao.optim").AdamW8bit(adam.simple(sizes=(5, 4096)))).step()
    for bits in (8, 32):
        before = after_steps(optimizer := make(adam.simple(sizes=(5, 4096)), optim_bits=bits))
        with pytest.raises(ValueError, match="in the format of torchao"):
            optimizer.load_state_dict(source.state_dict())
        assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("chosen", [None, True])
def test_a_groups_choice_of_rounding_survives_a_resume_unless_the_optimizer_makes_its_own(make, chosen):
    (first := make([{"params": adam.simple(dtype=adam.BF16), "stochastic_rounding": False}])).step()
    params = first.param_groups[0]["params"]
    resumed, expected = (
        make([adam.parameter(p.detach().clone(), p.grad) for p in params], stochastic_rounding=each)
        for each in (chosen, bool(chosen))
    )
    resumed.load_state_dict(adam.saved(first)), expected.load_state_dict(adam.saved(first))
    assert_same_bits(after_steps(resumed), after_steps(expected))
