import math
import random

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


@pytest.mark.filterwarnings("ignore:The checkpoint's fp16")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_group_that_sets_an_option_steps_as_an_optimizer_with_that_option_does(make, dtype):
    choices = {"optim_bits": (8, 32), "master_weights": (True, False), "fp32_optimizer_states": (True, False)}
    choices["stochastic_rounding"] = (None, True, False)
    for seed in range(12):
        chance = random.Random(seed)
        outer, *inner = (
            {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.5} for _ in range(4)
        )
        together, apart = ([adam.simple(k, (5, 4100), dtype) for k in range(3)] for _ in range(2))
        optimizer = make([{"params": params, **own} for params, own in zip(together[:2], inner, strict=False)], **outer)
        optimizer.add_param_group({"params": together[2], **inner[2]})
        after_steps(optimizer, 2)
        optimizer.load_state_dict(adam.saved(optimizer))
        after_steps(optimizer, 2)
        for params, twins, own in zip(together, apart, inner, strict=True):
            after_steps(alone := make(twins, **outer | own), 4)
            found, expected = ([(p, dict(o.state[p])) for p in ps] for o, ps in ((optimizer, params), (alone, twins)))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"optim_bits": 4}, {"master_weights": "yes"}, {"stochastic_rounding": "false"}])
def test_a_bad_option_in_a_group_is_refused(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make([{"params": adam.simple(), **options}])


@pytest.mark.filterwarnings("ignore:The checkpoint's")
def test_a_checkpoint_does_not_bring_its_groups_options(make):
    (source := make([{"params": adam.simple(sizes=(4100,)), "optim_bits": 8}])).step()
    (optimizer := make(params := adam.simple(sizes=(4100,)))).load_state_dict(adam.saved(source))
    assert "optim_bits" not in optimizer.param_groups[0]
    assert "exp_avg" in optimizer.state[params[0]]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_max_grad_norm_refuses_a_step_inside_the_backward_pass(make):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(make, params := adam.simple(), {"max_grad_norm": 1.0})
    with pytest.raises(NotImplementedError, match="max_grad_norm needs the whole"):
        params[0].sum().backward()
    assert_same_bits(params, adam.simple())


def test_the_norm_survives_a_loss_scale_whose_square_overflows(make):
    optimizer = make([p := parameter(torch.zeros(100))], lr=1.0, max_grad_norm=1.0, amp_scaling=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**70)
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close((optimizer.grad_norm, p.detach()), (torch.tensor(10.0), -torch.ones(100)))
