import math

import pytest
import torch

import opbuild
from tests import adam
from tests.adam import BF16, F16, after_steps, assert_same_bits, everything, parameter

pytestmark = pytest.mark.parametrize("make", [opbuild.CPUAdam, opbuild.FusedAdam, opbuild.Adam])


@pytest.mark.parametrize("limit", [0.5, 1e6, math.inf])
def test_max_grad_norm_equals_clipping_first_and_leaves_gradients_alone(make, limit):
    ours, theirs = (adam.simple(sizes=(3, 0, 100_003)) for _ in range(2))
    optimizer = make([{"params": ours[:1]}, {"params": ours[1:]}], eps=1e-3, max_grad_norm=limit)
    optimizer.step()
    assert_same_bits([p.grad for p in ours], [p.grad for p in theirs])
    exact = torch.cat([p.grad.double() for p in theirs]).norm()
    torch.testing.assert_close(optimizer.grad_norm, exact.float(), rtol=3e-7, atol=0)
    torch.nn.utils.clip_grad_norm_(theirs, limit)
    torch.optim.Adam(theirs, eps=1e-3).step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-7)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("unscale_first", [True, False])
def test_grad_scaler_unscales_and_skips_overflows_with_their_counts(make, fused, unscale_first):
    [p], [twin] = adam.simple(sizes=(50,)), adam.simple(sizes=(50,))
    optimizer, plain = (
        make([p], eps=0.1, max_grad_norm=2.0, amp_scaling=fused),
        make([twin], eps=0.1, max_grad_norm=2.0),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in (math.inf, 1.0, math.nan, 0.01):
        optimizer.zero_grad()
        scaler.scale((p**2).sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if math.isfinite(factor):
            twin.grad = 2 * twin.detach() * factor
            plain.step()
            torch.testing.assert_close(optimizer.grad_norm, plain.grad_norm)
        torch.testing.assert_close(everything(optimizer), everything(plain))
    assert (optimizer.state[p]["step"], scaler.get_scale()) == (2, 256)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_master_weights_follow_an_fp32_run_bit_for_bit(make, dtype):
    narrow = adam.simple(dtype=dtype)
    wide = [parameter(p.detach().float(), p.grad.float()) for p in narrow]
    optimizer = make([*narrow, plain := adam.simple()[0]], weight_decay=0.1, master_weights=True)
    after_steps(optimizer, 20)
    after_steps(make(wide, weight_decay=0.1), 20)
    assert_same_bits([optimizer.state[p]["master_param"] for p in narrow], wide)
    assert_same_bits(narrow, [p.to(dtype) for p in wide])
    assert "master_param" not in optimizer.state[plain]


def test_a_weight_that_is_set_between_steps_wins_over_its_master(make):
    optimizer = make([p := parameter(torch.ones(37, dtype=BF16), torch.ones(37, dtype=BF16))], master_weights=True)
    optimizer.step()
    p.data[::2] = 5
    optimizer.step()
    expected = torch.tensor([4.999, 0.998] * 19)[:37]
    torch.testing.assert_close(optimizer.state[p]["master_param"], expected)


def _drift(make, steps=1000, **options):
    p = parameter(torch.ones(4099, dtype=BF16), torch.ones(4099, dtype=BF16))
    optimizer = make([p], lr=1e-4, fp32_optimizer_states=False, **options)
    after_steps(optimizer, steps)
    return p.detach().double(), optimizer.state[p]["exp_avg_sq"].double()


def test_stochastic_rounding_keeps_the_small_steps_that_nearest_loses(make):
    assert (_drift(make)[0] == 1).all()
    weights, squares = _drift(make, stochastic_rounding=True)
    assert weights.mean().item() == pytest.approx(0.9, abs=0.002)
    assert squares.mean().item() == pytest.approx(1 - 0.999**1000, rel=0.01)
    # Independent roundings of 2^-8 give this spread. Noise that repeated from step to step would give far more.
    assert weights.std().item() == pytest.approx(math.sqrt(0.1 * 2**-8), rel=0.15)
    for distance in (1, 2, 16):
        assert abs(torch.corrcoef(torch.stack([weights[distance:], weights[:-distance]]))[0, 1]) < 0.06


def test_rounding_noise_follows_the_seed_and_nothing_else(make):
    first = _drift(make, 30, stochastic_rounding=True, seed=1)
    torch.manual_seed(12345)  # ranks usually differ in this
    assert_same_bits(_drift(make, 30, stochastic_rounding=True, seed=1), first)
    assert not torch.equal(_drift(make, 30, stochastic_rounding=True, seed=2)[0], first[0])


def test_equal_parameters_get_different_noise(make):
    params = adam.simple(sizes=(999,), dtype=BF16) + adam.simple(sizes=(999,), dtype=BF16)
    make(params, stochastic_rounding=True).step()
    assert not torch.equal(*params)


def test_the_norm_survives_a_loss_scale_whose_square_overflows(make):
    optimizer = make([p := parameter(torch.zeros(100))], lr=1.0, max_grad_norm=1.0, amp_scaling=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**70)
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close((optimizer.grad_norm, p.detach()), (torch.tensor(10.0), -torch.ones(100)))
