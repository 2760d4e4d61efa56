"""What must hold of fused_adam whichever launcher it has. on_stub_runtime.py and on_strict_driver.py both run it."""

import random

import pytest
import torch

import opbuild
from tests import adam
from tests.adam import after_steps, assert_same_bits
from tests.optim.kernels.pretend_gpus import on_gpu


def same_bits_as_cpu_adam(ordinals):
    for seed in range(40):
        on_cpu, moved = (adam.problem(seed, extras=True) for _ in range(2))
        options = on_cpu.options | {"adam_w_mode": bool(seed % 2)}
        results = (opbuild.FusedAdam(params, **options) for params in (on_cpu.params, on_gpu(moved.params, *ordinals)))
        assert_same_bits(*map(after_steps, results))
    for seed in range(60):
        on_gpus = adam.buffers_after_steps(opbuild.FusedAdam, seed, lambda params: on_gpu(params, *ordinals))
        assert_same_bits(on_gpus, adam.buffers_after_steps(opbuild.FusedAdam, seed))
    for dtype in (adam.BF16, adam.F16):
        assert_same_bits(
            adam.whole_range(dtype, move=lambda params: on_gpu(params, *ordinals)), adam.whole_range(dtype)
        )


def same_bits_with_8_bit_moments(ordinals):
    for seed in range(24):
        on_gpus = adam.coded_buffers_after_steps(seed, lambda params: on_gpu(params, *ordinals))
        assert_same_bits(on_gpus, adam.coded_buffers_after_steps(seed))


def few_launches(count_launches, slots):
    def launches(*groups):
        """`groups` are functions that make parameters."""
        optimizers = [
            opbuild.FusedAdam([{"params": move(make()), "lr": 0.1 + i} for i, make in enumerate(groups)])
            for move in (list, lambda params: on_gpu(params, 0))
        ]
        before = count_launches()
        assert_same_bits(*(after_steps(optimizer, 1) for optimizer in optimizers))
        return count_launches() - before

    # Tile edges; then empty tensors around the edge of a batch; then thousands of tensors.
    for dtype in adam.DTYPES:
        assert launches(lambda dtype=dtype: adam.simple(sizes=(4095, 4096, 4097, 8200), dtype=dtype)) == 1
    assert launches(lambda: adam.simple(sizes=(0, *[3] * (slots - 1), 0, 0, 9, 0))) == 1
    assert launches(lambda: adam.simple(sizes=(*[3] * slots, 0, 9))) == 2
    assert launches(lambda: adam.simple(sizes=(0, 0))) == 0
    sizes = random.Random(0).choices(range(1, 40), k=2000)
    assert launches(lambda: adam.simple(sizes=sizes)) == -(-2000 // slots)
    assert launches(lambda: [p for i in range(20) for p in adam.simple(i, (9,), adam.DTYPES[i % 2])]) == 2
    assert launches(lambda: adam.simple(1), lambda: adam.simple(2)) == 2


def clipping(ordinals, largest):
    """The norm, and the clip that the kernel reads from memory."""
    plain = [*adam.simple(sizes=(largest,), dtype=adam.BF16), *adam.problem(3).params, *adam.in_flat_buffers(0)[1]]
    params = on_gpu(plain, *ordinals)
    optimizer = opbuild.FusedAdam(params, max_grad_norm=1.0, fp32_optimizer_states=True)
    optimizer.step()
    norm = sum(p.grad.double().square().sum() for p in params).sqrt()
    torch.testing.assert_close(optimizer.grad_norm, norm.float())
    expected = (params[0].grad.double() / norm / 10).float()
    torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], expected, rtol=1e-5, atol=0)


def counters_match_tensors_after_a_failed_launch(fail_after, slots):
    """`fail_after(n)` makes the launch after the next n fail with error 222."""

    def make():
        return [*adam.simple(sizes=[3] * (slots + 2)), *adam.simple(sizes=(9, 9), dtype=adam.BF16)]

    for good_launches, stepped in ((0, 0), (1, slots), (2, slots + 2)):
        optimizer, plain = opbuild.FusedAdam(params := on_gpu(make(), 0)), opbuild.FusedAdam(twins := make())
        optimizer.step()
        plain.step()
        fail_after(good_launches)
        with pytest.raises(opbuild.OpBuildError, match="(?s)failed on cuda:0.*error 222.*update the NVIDIA driver"):
            optimizer.step()
        fail_after(10**9)
        for twin in twins[stepped:]:
            twin.grad = None
        assert_same_bits(adam.everything(optimizer), after_steps(plain, 1))
        assert [optimizer.state[p]["step"] for p in params] == [2] * stepped + [1] * (len(params) - stepped)
