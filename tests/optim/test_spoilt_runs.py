"""Settings and schedules that could end a run, or spoil it in silence."""

import math
import warnings

import pytest
import torch

import opbuild
from tests import adam, schedules
from tests.adam import BF16, F16, F32, after_steps, assert_same_bits, everything, parameter

pytestmark = pytest.mark.parametrize("make", [opbuild.CPUAdam, opbuild.FusedAdam, opbuild.AdamW])


def test_no_scheduler_of_torchs_stops_a_step(make):
    schedules.check_all(make)


@pytest.mark.parametrize("lr", [-1e-3, -1e-12, math.nan, torch.tensor(-1e-6)], ids=str)
def test_a_really_negative_rate_stops_the_step_under_a_scheduler_too(make, lr):
    optimizer = make(adam.simple())
    torch.optim.lr_scheduler.LinearLR(optimizer)
    before = after_steps(optimizer)
    optimizer.param_groups[0]["lr"] = lr
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def _after_gradients(optimizer, gradients):
    [p] = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        p.grad = torch.full_like(p, gradient)
        optimizer.step()
    return p.detach()


def test_fp16_parameters_get_fp32_moments_unless_asked_otherwise(make):
    optimizer = make([p := parameter(torch.ones(70, dtype=F16))], lr=1e-3, weight_decay=0, stochastic_rounding=False)
    assert _after_gradients(optimizer, (1e-3, 1e-3, 0, 0)).tolist() == pytest.approx([0.9966] * 70, abs=5e-4)
    assert optimizer.state[p]["exp_avg_sq"].dtype == F32
    narrow = make([p], fp32_optimizer_states=False)
    narrow.step()
    assert narrow.state[p]["exp_avg_sq"].dtype == F16


def test_fp16_moments_load_whole(make):
    params = adam.simple(dtype=F16)
    (source := opbuild.FusedAdam(params, betas=(0.9, 0.5), fp32_optimizer_states=False)).step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (optimizer := make(params)).load_state_dict(source.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        assert_same_bits([optimizer.state[params[1]][name]], [source.state[params[1]][name].float()])


def test_fp16_moments_that_have_already_underflowed_load_with_a_warning(make):
    source = opbuild.FusedAdam([p := parameter(torch.ones(70, dtype=F16))], fp32_optimizer_states=False)
    _after_gradients(source, [1e-3])
    with pytest.warns(UserWarning, match="underflowed"):
        make([p]).load_state_dict(source.state_dict())


def test_the_smallest_eps_still_guards_a_gradient_of_zero(make):
    assert not _after_gradients(make([parameter(torch.zeros(70))], eps=1e-44), [0]).any()


@pytest.mark.parametrize("eps", [1e-30, 1e-20, 1e-16, 1e-13, 1e-8, 0.0])
@pytest.mark.parametrize("gradient", [1e-15, 1e-18, 1e-19])
def test_tiny_gradients_step_as_in_torch_at_any_eps(make, eps, gradient):
    optimizers = (kind([parameter(torch.zeros(70))], eps=eps, weight_decay=0) for kind in (make, torch.optim.AdamW))
    torch.testing.assert_close(*(_after_gradients(each, [gradient] * 5) for each in optimizers), rtol=1e-3, atol=0)


def test_with_an_eps_of_zero_a_gradient_may_stop(make):
    hyper = {"eps": 0.0, "betas": (0.5, 0.9), "weight_decay": 0}
    optimizers = (kind([parameter(torch.zeros(70))], **hyper) for kind in (make, torch.optim.AdamW))
    torch.testing.assert_close(*(_after_gradients(each, [1e-3] + [0] * 900) for each in optimizers))


def test_rounding_errors_are_uncorrelated_at_every_distance(make):
    count = 1 << 20
    p = parameter(torch.full((count,), 1.5, dtype=BF16), torch.ones(count, dtype=BF16))
    # Each of the three results lies about halfway between two bf16 numbers.
    beta = 1 - (1 + 2**-8) / 2
    options = {"fp32_optimizer_states": False, "stochastic_rounding": True}
    (optimizer := make([p], lr=2**-8, betas=(beta, beta), weight_decay=0, **options)).step()
    for values in (p.detach(), optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]):
        errors = values.double() - values.double().mean()
        sums = torch.fft.irfft(torch.fft.rfft(errors / errors.std(), 2 * count).abs().square())
        distances = torch.arange(1, count - 20_000)
        assert (sums[distances] / (count - distances)).abs().max() < 0.1
