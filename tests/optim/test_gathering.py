"""Each parameter meets its own state and group, however the optimizer's containers are ordered."""

import random

import pytest
import torch

from tests import adam
from tests.adam import after_steps, assert_same_bits, parameter


@pytest.mark.parametrize("seed", range(12))
def test_many_parameters_step_as_each_would_alone(make, seed):
    chance = random.Random(seed)
    sizes = [chance.choice((5, 5, 5, 0, 70)) for _ in range(chance.randint(17, 60))]  # alike, so a mix-up would fit
    together, apart = adam.simple(seed, sizes), adam.simple(seed, sizes)
    grads = [param.grad for param in together]
    cuts = [0, *sorted(chance.sample(range(1, len(sizes)), 2)), len(sizes)]
    groups = [(slice(*cuts[i : i + 2]), lr) for i, lr in enumerate((0.1, 0.01, 0.5))]
    optimizer = make([{"params": together[part], "lr": lr} for part, lr in groups])
    singles = [make([param], lr=lr) for part, lr in groups for param in apart[part]]
    for _ in range(6):
        share = chance.choice((0.3, 0.9, 1))
        for a, b, grad in zip(together, apart, grads, strict=True):
            a.grad = b.grad = grad if chance.random() < share else None
        for param in chance.sample(list(optimizer.state), min(len(optimizer.state), chance.choice((0, 1, 99)))):
            optimizer.state[param] = optimizer.state.pop(param)  # moves it to the end
        for each in (optimizer, *singles):
            each.step()
    for a, b, single in zip(together, apart, singles, strict=True):
        torch.testing.assert_close((a, optimizer.state[a]), (b, single.state[b]), rtol=0, atol=0)


def test_two_parameters_over_one_strided_view_both_count(make):
    results = []
    for memory in (torch.zeros(40), torch.zeros(80)[::2]):
        optimizer = make([parameter(memory, adam.noise(seed, 40)) for seed in (0, 1)], lr=0.1)
        results.append(after_steps(optimizer))
    assert_same_bits(*results)
