import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opbuild.optim import observers
from tests import adam

REGISTER = {
    "own pre": lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
    "own post": lambda optimizer, hook: optimizer.register_step_post_hook(hook),
    "global pre": lambda _, hook: register_optimizer_step_pre_hook(hook),
    "global post": lambda _, hook: register_optimizer_step_post_hook(hook),
}


@pytest.mark.parametrize("kind", REGISTER)
def test_a_lone_hook_runs_for_as_long_as_it_is_registered(make, kind):
    optimizer, seen = make(adam.simple()), []
    optimizer.step()
    with REGISTER[kind](optimizer, lambda own, *_: seen.append(own)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]


@pytest.mark.parametrize("profiler", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_a_profiler_sees_the_step(make, profiler):
    optimizer = make(adam.simple())
    with profiler() as profile:
        optimizer.step()
    assert f"Optimizer.step#{make.__name__}.step" in {event.key for event in profile.key_averages()}


def test_this_torch_lets_an_unobserved_step_skip_the_wrapper(make):
    assert not observers._is_observed(make(adam.simple()))
