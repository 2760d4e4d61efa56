import math

import pytest
import torch

import opbuild
from opbuild.optim.kernels import python_api
from tests import adam, support
from tests.adam import BF16, F16, F32, after_steps, assert_same_bits, noise, parameter


@pytest.mark.parametrize("adamw", [True, False])
def test_each_step_matches_float64_element_by_element(target, adamw):
    assert opbuild.load("cpu_adam").info.target == target
    for seed in range(60):
        case = adam.problem(seed)
        optimizer = opbuild.CPUAdam(case.params, adamw_mode=adamw, stochastic_rounding=bool(seed % 2), **case.options)
        for step in (1, 2, 3):
            expected = []
            for p in case.params:
                m, v = (optimizer.state[p].get(name, torch.zeros(p.shape)) for name in ("exp_avg", "exp_avg_sq"))
                expected.append(adam.reference(p, p.grad.double() * case.scale, m, v, step, adamw, **case.options))
            optimizer.step(grad_scale=case.scale)
            for p, wanted in zip(case.params, expected, strict=True):
                state = optimizer.state[p]
                for found, value in zip((p.detach(), state["exp_avg"], state["exp_avg_sq"]), wanted, strict=True):
                    # One rounding to the stored dtype, and fp32 arithmetic. L2 decay can cancel the gradient.
                    rtol = max(torch.finfo(found.dtype).eps * (1.01 if seed % 2 else 0.51), 2e-6 if adamw else 5e-4)
                    torch.testing.assert_close(
                        found.double(),
                        value,
                        rtol=rtol,
                        atol=1e-6 if adamw else 2e-5,
                        msg=lambda m, s=seed: f"seed {s}: {m}",
                    )


@pytest.mark.parametrize(("peer", "adamw"), [(torch.optim.AdamW, True), (torch.optim.Adam, False)])
def test_many_steps_follow_torch(target, peer, adamw):
    ours, theirs = adam.simple(sizes=(1, 1003)), adam.simple(sizes=(1, 1003))
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = opbuild.CPUAdam(ours, adamw_mode=adamw, **options), peer(theirs, **options)
    for step in range(100):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            for p in params:
                p.grad = noise(step, len(p))
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def _outcomes():
    found = []
    for seed in range(40):
        case = adam.problem(seed, extras=True)
        case.params += adam.simple(sizes=(700_001,) if seed < 2 else (30_011,), dtype=adam.DTYPES[seed % 3])
        optimizer = opbuild.CPUAdam(case.params, max_grad_norm=3.0, **case.options)
        found += [*after_steps(optimizer, grad_scale=case.scale), optimizer.grad_norm]
    return [*found, *adam.whole_range(BF16), *adam.whole_range(F16)]


@pytest.fixture(scope="module")
def baseline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPBUILD_CPU_TARGET", "generic")
        patch.setenv("OPBUILD_NUM_THREADS", "1")
        return _outcomes()


@pytest.mark.parametrize("threads", [2, 5])
def test_bits_are_the_same_on_every_target_and_thread_count(baseline, target, threads, monkeypatch):
    monkeypatch.setenv("OPBUILD_NUM_THREADS", str(threads))
    assert_same_bits(_outcomes(), baseline)


def test_bits_are_the_same_without_the_dlpack_exchange_table(baseline, monkeypatch, unbound):
    monkeypatch.setattr(python_api, "_describe_function", lambda: 0)
    assert_same_bits(_outcomes(), baseline)


def test_flush_denormal_in_the_caller_changes_nothing_and_is_kept():
    tiny = torch.full((40,), 77, dtype=torch.int32)
    p = parameter(tiny.clone().view(F32), torch.zeros(40))
    optimizer = opbuild.CPUAdam([p])
    torch.set_flush_denormal(True)
    try:
        optimizer.step()
        assert (tiny.view(F32)[:1] * 1.5).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(p.detach().view(torch.int32), tiny)


def test_decaying_moments_reach_zero_without_passing_through_subnormals(target):
    p = parameter(torch.ones(37), torch.full((37,), 1e-3))
    optimizer = opbuild.CPUAdam([p], betas=(0.5, 0.5))
    optimizer.step()
    p.grad.zero_()
    for _ in range(130):
        optimizer.step()
        for moment in (optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]):
            assert ((moment == 0) | (moment.abs() >= torch.finfo(F32).tiny)).all()
    assert not moment.any()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_16_bit_values_convert_exactly_as_in_torch(target, dtype):
    every = torch.arange(-32768, 32768, dtype=torch.int32).to(torch.int16).view(dtype)
    p = parameter(every.clone(), torch.zeros_like(every))
    opbuild.CPUAdam([p]).step()
    assert_same_bits([p], [every])

    # Each value, the ties beside it, and their neighbours; then NaNs whose payload a careless rounding carries out.
    half = 0x8000 if dtype == BF16 else 0x1000
    words = torch.cat([every.float().view(torch.int32) + shift for shift in (0, half - 1, half, half + 1)])
    subnormal_ties = (torch.arange(2048) + 0.5) * 2.0**-24
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001, -1] * 11, dtype=torch.int32)
    wide = torch.cat([words.view(F32), subnormal_ties, nans.view(F32)])
    module, copy = opbuild.CPUAdamBuilder().load(), torch.empty(len(wide), dtype=dtype)
    module.create_adam(0)
    zeros = [torch.zeros_like(wide) for _ in range(3)]
    module.adam_update_scaled_copy(0, 1, 0.0, 0.9, 0.99, 1e-8, 0.0, True, wide.clone(), *zeros, 1.0, copy)
    assert_same_bits([copy], [wide.to(dtype)])


@pytest.mark.parametrize("share", [0.5, 0.5 - 2**-16, 0.5 + 2**-16, 1.0, 2**-16])
def test_an_all_bf16_step_rounds_every_tie_and_its_neighbours_as_torch_does(target, share):
    # exp_avg moves this share of the way from each bf16 number to the next, whichever of the two is odd.
    sizes = torch.arange(0x1000, 0x7F7F, dtype=torch.int16).repeat_interleave(2)
    start, goal = (torch.cat([(sizes + k).view(BF16), -(sizes + k).view(BF16)]) for k in (0, 1))
    optimizer = opbuild.CPUAdam(
        [p := parameter(torch.ones_like(start), goal)], betas=(1 - share, 0.9), stochastic_rounding=False
    )
    optimizer.state[p] = {"step": 0, "exp_avg": start.clone(), "exp_avg_sq": torch.ones_like(start)}
    optimizer.step()
    assert_same_bits([optimizer.state[p]["exp_avg"]], [(start.float() * (1 - share) + goal.float() * share).to(BF16)])


@pytest.mark.parametrize("dtype", adam.DTYPES)
@pytest.mark.parametrize("stochastic", [False, True])
def test_non_finite_gradients_poison_their_own_elements_only(target, dtype, stochastic):
    grad = torch.ones(67, dtype=dtype)
    grad[[0, 20, 66]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    grad.view(torch.int32 if dtype == F32 else torch.int16)[33] = -1  # a NaN with every bit set
    p = parameter(torch.ones(67, dtype=dtype), grad)
    after_steps(opbuild.CPUAdam([p], fp32_optimizer_states=False, stochastic_rounding=stochastic))
    assert torch.equal(p.isnan(), ~grad.isfinite())


def test_parameters_over_the_same_memory_are_stepped_in_turn(monkeypatch):
    monkeypatch.setenv("OPBUILD_NUM_THREADS", "2")
    memory = torch.ones(300_000)
    opbuild.CPUAdam([parameter(memory, torch.ones_like(memory)) for _ in range(4)], lr=0.125).step()
    torch.testing.assert_close(memory, torch.full_like(memory, 0.5))


@pytest.mark.slow
def test_other_threads_run_during_a_step():
    support.python("""
        import sys, threading, torch, opbuild
        sys.setswitchinterval(1000)  # so the GIL changes hands only when it is released
        p = torch.nn.Parameter(torch.zeros(30_000_000)); p.grad = torch.ones_like(p)
        optimizer = opbuild.CPUAdam([p], lr=1.0); optimizer.step()
        values, seen, done = p.detach().numpy(), [], threading.Event()
        def watch():
            while not done.wait(0.0002):
                seen.append(values[0] != values[-1])
        threading.Thread(target=watch, daemon=True).start()
        for _ in range(20):
            optimizer.step()
        assert any(seen), "no step was ever seen half done"
    """)


@pytest.mark.slow
def test_a_step_takes_no_memory_and_no_threads_beyond_torchs():
    support.python(
        """
        import os, re, torch, opbuild
        peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        p = torch.nn.Parameter(torch.ones(20_000_000)); p.grad = torch.ones_like(p)
        optimizer = opbuild.CPUAdam([p])
        optimizer.state[p] = dict(step=0, exp_avg=torch.ones_like(p), exp_avg_sq=torch.ones_like(p))
        before, threads = peak(), set(os.listdir("/proc/self/task"))
        optimizer.step()
        assert peak() - before < 8000, peak() - before
        assert set(os.listdir("/proc/self/task")) == threads
        """,
        OMP_NUM_THREADS=2,
    )


@pytest.mark.slow
def test_a_forked_child_steps_on_several_threads_without_hanging():
    support.python(
        """
        import os, torch, opbuild
        p = torch.nn.Parameter(torch.zeros(500_000)); p.grad = torch.ones_like(p)
        optimizer = opbuild.CPUAdam([p], lr=1.0); optimizer.step()
        if not os.fork():
            optimizer.step()
            os._exit(int(abs(p.detach().numpy() + 2).max() > 1e-4))
        assert os.wait()[1] == 0
        """,
        OPBUILD_NUM_THREADS=3,
        timeout=120,
    )


@pytest.mark.slow
def test_the_last_of_more_than_2_to_the_31_elements_updates():
    # Pages that are only read stay unbacked, so this needs 13 GB and not 17.
    with open("/proc/meminfo") as file:
        if int(next(line for line in file if "MemAvailable" in line).split()[1]) < 15 << 20:
            support.lacking("needs 15 GB of free memory")
    support.python("""
        import mmap, torch, opbuild
        count = 2**31 + 37
        pages = [mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE) for _ in range(4)]
        for memory in pages:
            memory.madvise(mmap.MADV_HUGEPAGE)  # or page faults take most of the time
        p, g, m, v = (torch.frombuffer(memory, dtype=torch.bfloat16) for memory in pages)
        marked = [0, 2**31 - 1, 2**31, count - 1]
        g[marked] = 1
        p = torch.nn.Parameter(p); p.grad = g
        optimizer = opbuild.CPUAdam([p], lr=0.5, fp32_optimizer_states=False, max_grad_norm=9)
        optimizer.state[p] = dict(step=0, exp_avg=m, exp_avg_sq=v)
        optimizer.step()
        assert p[marked].tolist() == [-0.5] * 4 and p[count - 2] == 0 and optimizer.grad_norm == 2
    """)


@pytest.mark.slow
def test_a_child_forked_before_opbuild_was_imported_does_not_hang():
    support.load(support.LOAD_ADAM)
    support.python(
        """
        import os, signal, torch
        torch.ones(1_000_000).sum()  # starts OpenMP's pool
        if not os.fork():
            signal.alarm(100)
            import opbuild
            p = torch.nn.Parameter(torch.zeros(20_000)); p.grad = torch.ones_like(p)
            opbuild.CPUAdam([p]).step()
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        OMP_NUM_THREADS=2,
    )
