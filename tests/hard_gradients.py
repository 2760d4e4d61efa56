"""Gradients that 8-bit moments find hard, for a test and for benchmarks/eight_bits.py."""

import torch

SIZE, STEPS = 4096, 3000
_IS_SMALL = torch.arange(SIZE) % 2 == 1
_UNEQUAL = torch.logspace(-2, 0, 61)[torch.arange(SIZE) * 17 % 61]


def _noisy(generator):
    return torch.randn(SIZE, generator=generator) + 0.2


def _rare(step, generator):
    return _noisy(generator) * _UNEQUAL * (torch.rand(SIZE, generator=generator) < 0.01)


def _apart(step, generator):
    return _noisy(generator) * torch.where(_IS_SMALL, 1e-3, 1.0)


def _shrinking(step, generator):
    return _noisy(generator) * (1 if step < STEPS // 6 else 0.01)


def _all_three(step, generator):
    return _rare(step, generator) * torch.where(_IS_SMALL, 1e-3, 1.0) * (1 if step < STEPS // 6 else 0.1)


PATTERNS = {"rare": _rare, "neighbours 1,000 times apart": _apart, "shrinking": _shrinking, "all three": _all_three}


def travel(make_optimizer, pattern, seed=0):
    """The distances that the even and the odd weights go, counting every step, and the largest step."""
    weight, generator = torch.nn.Parameter(torch.zeros(SIZE)), torch.Generator().manual_seed(seed)
    optimizer = make_optimizer([weight], lr=1e-3, eps=1e-12, weight_decay=0.0)
    distance, largest = torch.zeros(SIZE), torch.zeros(SIZE)
    for step in range(STEPS):
        weight.grad = pattern(step, generator)
        weight.data.zero_()
        optimizer.step()
        distance += weight.data.abs()
        largest = largest.maximum(weight.data.abs())
    return torch.stack([distance[~_IS_SMALL].sum(), distance[_IS_SMALL].sum(), largest.max()])
