import os
import sys
from pathlib import Path

import pytest

from tests import support

REPLACING = """
import sys, threading, torch, opbuild
sys.setswitchinterval(1e-5)
params = [torch.nn.Parameter(torch.zeros(40_000)) for _ in range(20)]
for param in params:
    param.grad = torch.ones_like(param)
optimizer, done = opbuild.AdamW(params), threading.Event()
optimizer.step()

def replace():
    while not done.is_set():
        for param in params:
            state = optimizer.state[param]
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.ones_like(param)
            optimizer.state[param] = dict(state)
            optimizer.state["other"] = {}  # makes the dict of states move now and then
            del optimizer.state["other"]

threading.Thread(target=replace).start()
try:
    for _ in range(300):
        optimizer.step()
finally:
    done.set()
print(all(param.isfinite().all() and param.max() < 0 for param in params), getattr(sys, "_is_gil_enabled", bool)())
"""


@pytest.mark.slow
def test_weights_moments_and_counters_agree_in_a_signal_handler_and_after_ctrl_c():
    assert support.run(sys.executable, Path(__file__).with_name("interrupted.py")).stdout == "all agree\n"


@pytest.mark.slow
def test_another_thread_may_replace_moments_during_a_step():
    assert support.python(REPLACING, MALLOC_PERTURB_=255).stdout.startswith("True")


@pytest.mark.no_gil
def test_so_it_may_in_free_threaded_python():
    python = os.environ.get("FREE_THREADED_PYTHON") or support.lacking("FREE_THREADED_PYTHON is not set")
    assert support.run(python, "-X", "gil=0", "-c", REPLACING, MALLOC_PERTURB_=255).stdout == "True False\n"
