"""Run by test_interruptions.py: steps under a hail of signals, and looks at the optimizer each time."""

import random
import signal

import torch

import opbuild
from tests import adam

SHAPE = (16, 32, 8, 8)


class OwnFunction(torch.nn.Parameter):
    """Each of torch's functions runs Python code for it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def counts_in(param, state):
    """How many steps each tensor has had. Every step moves a weight by lr, and a moment as the betas say."""
    with torch._C.DisableTorchFunction():
        ends = [tensor.detach()[(i,) * 4].item() for tensor in (param, state["exp_avg"]) for i in (0, -1)]
    steps = [-weight * 1024 for weight in ends[:2]] + [torch.tensor(1 - m).log().item() / -1e-4 for m in ends[2:]]
    return {round(count) for count in steps} | {int(state["step"])}


def check(make, step, *, kind=torch.nn.Parameter, key=lambda param: param, params=3):
    params = [kind(torch.zeros(SHAPE)) for _ in range(params)]
    for param in params:
        param.grad = torch.ones(SHAPE)
    optimizer = make(params, lr=2**-10, betas=(torch.e**-1e-4, 0.9), weight_decay=0)
    step(optimizer)
    state = optimizer.state[key(params[0])]
    for name in ("exp_avg", "exp_avg_sq"):  # as after model.to(memory_format=...): these go through a copy
        state[name] = state[name].contiguous(memory_format=torch.channels_last)
    seen = []

    def look():
        counts = [counts_in(param, optimizer.state[key(param)]) for param in params]
        seen.append(len(set.union(*counts)) == 1)

    def interrupt(*_):
        look()
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    chance = random.Random(0)
    for _ in range(100):
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1.5e-3))
            while True:
                step(optimizer)
        except KeyboardInterrupt:
            look()
    assert seen == [True] * 200, f"{seen.count(False)} of {len(seen)} looks found a step half done"
    assert state["step"] > 5
    assert torch.is_grad_enabled()


pieces = (5000, lambda param, start, count: torch.empty(count, dtype=adam.BF16), lambda *_: None)
check(opbuild.AdamW, lambda optimizer: optimizer.step())
check(opbuild.FusedAdam, lambda optimizer: optimizer.step(), kind=OwnFunction, params=1)
check(opbuild.CPUAdam, lambda optimizer: optimizer.step(bf16_copy=pieces))
check(opbuild.CPUAdam, lambda optimizer: optimizer.step_subgroup(0), key=lambda _: 0, params=1)
print("all agree")
