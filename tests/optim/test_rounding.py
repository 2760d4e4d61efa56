"""Rounding at random, which is the default for 16-bit weights."""

import math
import random
import warnings

import pytest
import torch

import opbuild
from tests import adam
from tests.adam import BF16, F16, after_steps, assert_same_bits, parameter

KINDS = (opbuild.Adam, opbuild.AdamW, opbuild.CPUAdam, opbuild.FusedAdam)


def _ones(dtype, count=4099):
    return parameter(torch.ones(count, dtype=dtype), torch.ones(count, dtype=dtype))


def _drift(make, dtype=BF16, steps=1000, **options):
    after_steps(make([p := _ones(dtype)], lr=1e-4, weight_decay=0, **options), steps)
    return p.detach().double()


@pytest.mark.parametrize("options", [{}, {"fp32_optimizer_states": True}, {"optim_bits": 8}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("make", KINDS)
def test_the_default_keeps_the_small_steps_that_nearest_loses(make, dtype, options):
    assert (_drift(make, dtype, steps=20, stochastic_rounding=False, **options) == 1).all()
    weights = _drift(make, dtype, **options)
    assert weights.mean().item() == pytest.approx(0.9, abs=0.002)
    # Independent roundings give this spread. Noise that repeated from step to step would give far more.
    gap = torch.finfo(dtype).eps / 2
    assert weights.std().item() == pytest.approx(math.sqrt(0.1 * (gap - 1e-4)), rel=0.15)
    for distance in (1, 2, 16):
        assert abs(torch.corrcoef(torch.stack([weights[distance:], weights[:-distance]]))[0, 1]) < 0.06


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
@pytest.mark.parametrize("make", KINDS)
def test_a_bf16_exp_avg_sq_decays_with_no_warning(make, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        after_steps(optimizer := make([p := _ones(BF16)], fp32_optimizer_states=False, **options), 1000)
        p.grad.zero_()
        after_steps(optimizer, 2000)
    squares = optimizer.state[p]["exp_avg_sq"]
    assert (squares.dtype, squares.double().mean().item()) == (BF16, pytest.approx(0.0855, rel=0.01))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_rounding_is_unbiased_over_the_whole_range(target, dtype):
    """Each exponent is tried, the subnormal ones and zero too, at the edges of its binade and inside it."""
    chance, count = random.Random(0), 4096
    places = round(-math.log2(torch.finfo(dtype).eps))
    largest = torch.tensor(torch.finfo(dtype).max, dtype=dtype).view(torch.int16).item()
    edges = [start + k for start in range(0, largest, 1 << places)[:: 1 if dtype == F16 else 5] for k in (-1, 0)]
    words = [0, 1, 2, largest - 1, *(word for word in edges if word > 0), *chance.sample(range(largest), 30)]
    groups, cases = [], []
    for word in words:
        low, high = (torch.tensor([word, word + 1], dtype=torch.int16).view(dtype) * chance.choice((1, -1))).double()
        start, goal = (low, high) if chance.random() < 0.5 else (high, low)
        share = chance.choice((0.03, 0.25, 0.5, 0.9))
        # With no moments and no eps, a step is the rate times the gradient's sign.
        param = parameter(start.to(dtype).repeat(count), (start - goal).sign().to(dtype).repeat(count))
        groups.append({"params": [param], "lr": share * abs(goal - start).item()})
        cases.append((param, start, goal, share))
    optimizer, errors = opbuild.CPUAdam(groups, betas=(0.0, 0.0), eps=0.0), []
    for step, (param, *_) in enumerate(cases):  # so that each case has its own noise
        optimizer.state[param] = {"step": step, "exp_avg": torch.zeros(count), "exp_avg_sq": torch.zeros(count)}
    optimizer.step()
    for param, start, goal, share in cases:
        assert set(param.tolist()) == {start.item(), goal.item()}
        errors.append(((param == goal).double().mean().item() - share) / math.sqrt(share * (1 - share) / count))
    assert max(map(abs, errors)) < 4.5
    assert abs(sum(errors)) < 4 * math.sqrt(len(errors))


def test_noise_never_carries_an_fp16_weight_to_infinity(target):
    p = parameter(torch.full((999,), 65504.0, dtype=F16), torch.full((999,), -1.0, dtype=F16))
    after_steps(opbuild.AdamW([p], lr=15.0, weight_decay=0))
    assert (p == 65504).all()


@pytest.mark.parametrize("seed", range(16))
def test_copies_of_a_weight_keep_equal_bits_wherever_each_stands(seed):
    chance = random.Random(seed)
    dtype, size = chance.choice((BF16, F16)), chance.choice((70, 4100, 20011))
    options = {"lr": 1e-4, "weight_decay": 0.1, "optim_bits": chance.choice((8, 32)), "fp32_optimizer_states": seed < 8}
    copies = []
    for make in KINDS[1:]:
        [copy] = adam.simple(seed, (size,), dtype)
        copy.data = adam.relaid(chance, copy.data)
        params = [*adam.simple(99, chance.choices(adam.SIZES, k=chance.randrange(1, 6)), dtype), copy]
        chance.shuffle(params)
        after_steps(make([{"params": params[:1]}, {"params": params[1:]}], **options), 5)
        copies.append(copy)
    assert_same_bits(copies[1:], copies[:1] * 2)
    assert not torch.equal(copies[0], adam.simple(seed, (size,), dtype)[0])


@pytest.mark.parametrize("make", KINDS)
def test_the_noise_follows_the_seed_and_not_torchs_generator(make):
    first = _drift(make, steps=30, seed=1)
    torch.manual_seed(12345)  # ranks usually differ in this
    assert torch.equal(_drift(make, steps=30, seed=1), first)
    assert not torch.equal(_drift(make, steps=30, seed=2), first)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("make", KINDS)
def test_a_default_run_resumes_to_the_bits_of_an_unbroken_one(make, dtype):
    after_steps(unbroken := make(params := adam.simple(dtype=dtype)))
    resumed = make([parameter(p.detach().clone(), p.grad) for p in params])
    resumed.load_state_dict(adam.saved(unbroken))
    assert_same_bits(after_steps(resumed), after_steps(unbroken))


def test_a_default_bf16_checkpoint_is_in_torchs_own_form():
    ours, theirs = (kind(adam.simple(dtype=BF16)) for kind in (opbuild.AdamW, torch.optim.AdamW))
    after_steps(ours), after_steps(theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0.03, atol=0)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_subgroup_rounds_at_random_and_rolls_back_to_its_old_bits(dtype):
    optimizer = opbuild.CPUAdam([p := _ones(dtype)], lr=2.0**-13)
    p.data *= 1.5
    optimizer.step_subgroup(0)
    assert p.double().mean().item() == pytest.approx(1.5 - 2.0**-13, abs=6e-5)
    optimizer.rollback_subgroup(0)
    assert (p == 1.5).all()


@pytest.mark.parametrize("dtype", [adam.BF16, adam.F16])
@pytest.mark.parametrize(
    "options", [{}, {"fp32_optimizer_states": True}, {"optim_bits": 8}, {"betas": (0.0, 0.999)}], ids=str
)
def test_a_new_optimizer_for_each_round_spreads_the_weights_as_one_optimizer_does(dtype, options):
    rate, spreads = 1e-4 if dtype == adam.BF16 else 1.25e-5, []
    for steps_in_a_round in (20, 600):
        weight = adam.parameter(torch.ones(8192, dtype=dtype))
        for step in range(600):
            if step % steps_in_a_round == 0:
                optimizer = opbuild.Adam([weight], lr=rate, **options)
            weight.grad = (1 + 0.1 * adam.noise(step, 8192)).to(dtype)
            optimizer.step()
        moved = (1 - weight.detach().float()) / (600 * rate)
        assert moved.mean().item() == pytest.approx(1, abs=0.03)
        spreads.append(moved.std().item())
    assert spreads[0] < 1.15 * spreads[1]


@pytest.mark.parametrize("dtype", adam.DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"master_weights": True}, {"optim_bits": 8}, {"stochastic_rounding": False}], ids=str
)
def test_infinite_weights_stay_infinite_under_decay_and_a_nan_stays_nan(dtype, options):
    values = torch.tensor([-torch.inf, torch.inf, torch.nan, 1, -3], dtype=dtype).repeat(1001)
    opbuild.AdamW([weight := adam.parameter(values.clone(), torch.zeros_like(values))], **options).step()
    torch.testing.assert_close(weight.detach(), values, rtol=0.01, atol=0, equal_nan=True)


def test_a_copy_with_other_strides_gets_one_line_and_a_model_in_one_layout_gets_none(caplog):
    def weight(dtype, *, is_transposed):
        values = adam.noise(0, 37, 41, dtype=dtype)
        return adam.parameter(values.t().contiguous().t() if is_transposed else values)

    alive = [opbuild.AdamW([weight(adam.BF16, is_transposed=True) for _ in range(2)])]
    alive.append(opbuild.AdamW([weight(adam.F32, is_transposed=False)]))
    alive.append(opbuild.AdamW([weight(adam.BF16, is_transposed=False)], master_weights=True))
    assert not caplog.records
    opbuild.AdamW([weight(adam.BF16, is_transposed=False) for _ in range(2)])
    [line] = caplog.messages
    assert "(37, 41) have different strides" in line


def test_16_bit_parameters_may_be_lazy_and_may_be_swapped():
    optimizer = opbuild.AdamW((model := torch.nn.LazyLinear(4, dtype=adam.BF16)).parameters())
    model(torch.ones(3, dtype=adam.BF16)).sum().backward()
    assert len(after_steps(optimizer)) == 8
    other = opbuild.AdamW([weight := adam.parameter(torch.ones(3, 3, dtype=adam.BF16))])
    torch.utils.swap_tensors(weight, adam.parameter(torch.zeros(3, 3, dtype=adam.BF16)))
    assert not other.param_groups[0]["params"][0].any()
