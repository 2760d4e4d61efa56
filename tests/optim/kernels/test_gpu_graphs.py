"""pytest -m gpu: steps that never wait, and CUDA graphs. test_nvrtc.py runs these on the strict driver too."""

import contextlib
import math

import pytest
import torch

import opbuild
from opbuild.optim import fused_adam
from opbuild.optim.step import PendingStep
from tests import adam, gpu
from tests.adam import BF16, F16, F32, after_steps, assert_same_bits, everything
from tests.gpu import OPTIONS, compiler, model, new_gradients  # noqa: F401

pytestmark = pytest.mark.gpu
KINDS = (opbuild.Adam, opbuild.AdamW, opbuild.FusedAdam)


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def results(optimizer):
    """All that a step may change. The counts are floats, whichever way the optimizer keeps them."""
    return [each.float() if not each.dim() else each for each in everything(optimizer)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "options"), OPTIONS, ids=str)
def test_replays_give_the_bits_of_plain_steps_under_a_schedule(kind, dtype, options):
    rates = [0.01 / (1 + step) for step in range(5)]
    lr = torch.tensor(rates[0], dtype=torch.float64, device="cuda")
    replayed = kind(params := model(dtype), lr=lr, weight_decay=0.1, capturable=True, **options)
    plain = kind(twins := model(dtype), lr=rates[0], weight_decay=0.1, **options)
    replayed.step(), plain.step()
    graph = captured(replayed.step)
    for step, rate in enumerate(rates[1:]):
        new_gradients(step, params, twins)
        lr.fill_(rate)
        plain.param_groups[0]["lr"] = rate
        graph.replay(), plain.step()
    assert_same_bits(results(replayed), results(plain))
    if "max_grad_norm" in options:
        assert replayed.grad_norm.item() == plain.grad_norm.item() > options["max_grad_norm"]


@pytest.mark.skipif(not fused_adam._SCHEDULERS_TAKE_TENSORS, reason="this torch's schedulers replace a tensor")
def test_a_scheduler_acts_on_the_replays_of_fused_adam_as_in_apex():
    replayed, plain = (opbuild.FusedAdam(model(BF16), lr=0.1, capturable=each) for each in (True, False))
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, gamma=0.3) for each in (replayed, plain)]
    replayed.step(), plain.step()
    graph = captured(replayed.step)
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        graph.replay(), plain.step()
    assert_same_bits(results(replayed), results(plain))
    saved, expected = replayed.state_dict(), plain.state_dict()
    assert saved["param_groups"] == [{**expected["param_groups"][0], "capturable": True}]
    assert [repr(state["step"]) for state in saved["state"].values()] == ["4"] * len(saved["state"])


def test_small_steps_move_bf16_ones_under_capturable():
    ones = adam.parameter(torch.ones(2048, dtype=BF16, device="cuda"), torch.ones(2048, dtype=BF16, device="cuda"))
    (optimizer := opbuild.Adam([ones], lr=1e-4, capturable=True)).step()
    graph = captured(optimizer.step)
    for _ in range(499):
        graph.replay()
    assert ones.float().mean().item() == pytest.approx(0.95, abs=0.003)


def test_a_capture_that_would_replay_wrongly_is_refused_and_changes_nothing():
    plain, fresh = opbuild.AdamW(model(F32)), opbuild.AdamW(model(F32), capturable=True)
    mixed = opbuild.AdamW([*model(F32), *adam.simple()], capturable=True)
    on_the_cpu, scheduled = (opbuild.AdamW(model(F32), lr=lr, capturable=True) for lr in (torch.tensor(0.1), 0.1))
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    reasons = {plain: "capturable=True", mixed: "on the CPU", on_the_cpu: "learning rate", scheduled: "learning rate"}
    for optimizer in reasons:
        optimizer.step()
    for optimizer, why in {**reasons, fresh: "one step before"}.items():
        before = everything(optimizer)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=f"cannot be captured.*{why}"):
            optimizer.step()
        assert_same_bits(everything(optimizer), before)


def test_after_a_resume_from_the_cpu_the_replays_still_follow_the_rate():
    (optimizer := opbuild.AdamW(params := model(F32), lr=torch.tensor(0.5, device="cuda"), capturable=True)).step()
    saved = adam.saved(optimizer)
    saved["param_groups"][0]["lr"] = torch.tensor(0.25)
    optimizer.load_state_dict(saved)
    graph, before = captured(optimizer.step), params[1].detach().cpu()
    assert optimizer.param_groups[0]["lr"].item() == 0.25
    optimizer.param_groups[0]["lr"].fill_(0)
    graph.replay()
    assert torch.equal(params[1].detach().cpu(), before)


def test_grad_norm_follows_the_replays_after_a_plain_step_between_them():
    (optimizer := opbuild.AdamW(params := model(F32), max_grad_norm=1.0, capturable=True)).step()
    first, graph = optimizer.grad_norm.item(), captured(optimizer.step)
    for factor, step in ((2, graph.replay), (4, optimizer.step), (8, graph.replay)):
        for param in params:
            param.grad.mul_(2)
        step()
        assert optimizer.grad_norm.item() == factor * first


def test_fused_unscales_fp16_gradients_by_a_scale_that_fp16_cannot_hold():
    weight = adam.parameter(torch.ones(9, dtype=F16, device="cuda"), torch.full((9,), 8192, dtype=F16, device="cuda"))
    optimizer = opbuild.AdamW([weight], fused=True)
    optimizer.found_inf, optimizer.grad_scale = torch.zeros((), device="cuda"), torch.full((), 65536.0, device="cuda")
    optimizer.step()
    assert weight.grad.tolist() == [0.125] * 9


def scaled_steps(optimizer, params, step):
    """Take six steps under a GradScaler, of which the first and the fourth overflow."""
    scaler, norms = torch.amp.GradScaler("cuda", init_scale=96.0, growth_interval=2), []
    scaler.scale(torch.ones((), device="cuda"))
    for number in range(6):
        new_gradients(number, params)
        for param in params:
            param.grad.mul_(scaler.get_scale())
        if number in (0, 3):
            params[1].grad[2] = math.nan if number else math.inf
        step(scaler, optimizer)
        norms.append(getattr(optimizer, "grad_norm", None))
    return [norm.cpu() for norm in norms if norm is not None]


def without_waiting(scaler, optimizer):
    with no_waits():
        scaler.step(optimizer)
        scaler.update()


def with_the_hosts_reading(scaler, optimizer):
    scaler._check_inf_per_device(optimizer)
    [found] = scaler._found_inf_per_device(optimizer).values()
    optimizer.found_inf, optimizer.grad_scale = found.cpu(), scaler._get_scale_async().cpu()
    optimizer.step()
    scaler.update()


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    ("dtype", "options"), [(F32, {}), (F32, {"max_grad_norm": 0.5}), (F16, {"optim_bits": 8})], ids=str
)
def test_a_grad_scaler_never_waits_and_an_overflow_skips_the_step(kind, dtype, options):
    found = []
    for step in (without_waiting, with_the_hosts_reading):
        optimizer = kind(params := model(dtype), amp_scaling=True, **options)
        found.append([*scaled_steps(optimizer, params, step), *results(optimizer)])
        assert [float(optimizer.state[param]["step"]) for param in params] == [4] * len(params)
    assert_same_bits(*found)


def test_fused_gives_torchs_weights_and_gradients_under_a_grad_scaler_with_no_wait():
    ours, theirs = opbuild.AdamW(params := model(F32), fused=True), torch.optim.AdamW(twins := model(F32))
    scaled_steps(ours, params, without_waiting)

    def in_torch(scaler, optimizer):
        scaler.step(optimizer)
        scaler.update()

    scaled_steps(theirs, twins, in_torch)
    torch.testing.assert_close(results(ours), results(theirs))
    torch.testing.assert_close(*([each.grad.cpu() for each in some] for some in (params, twins)))


def test_a_graph_reads_the_loss_scale_and_the_overflow_flag_anew():
    replayed, plain = (opbuild.AdamW(model(F32), amp_scaling=True, capturable=each) for each in (True, False))
    replayed.step(), plain.step()
    replayed.found_inf, replayed.grad_scale = torch.zeros((), device="cuda"), torch.ones((), device="cuda")
    graph = captured(replayed.step)
    for overflow, scale in ((0.0, 3.0), (1.0, 5.0), (0.0, 7.0)):
        replayed.found_inf.fill_(overflow), replayed.grad_scale.fill_(scale)
        plain.found_inf, plain.grad_scale = torch.tensor(overflow), torch.tensor(scale)
        graph.replay(), plain.step()
    assert_same_bits(results(replayed), results(plain))


@pytest.mark.parametrize("dtype", [F32, torch.float64, BF16])
def test_a_rate_in_a_cuda_tensor_is_read_without_a_wait(dtype):
    lr = torch.tensor(0.03, dtype=dtype, device="cuda")
    ours, plain = opbuild.AdamW(model(BF16)), opbuild.AdamW(model(BF16), lr=lr.item())
    ours.param_groups[0]["lr"] = lr
    with no_waits():
        for _ in range(3):
            ours.step()
    plain.step(), plain.step(), plain.step()
    assert_same_bits(results(ours), results(plain))


def test_a_rate_in_a_cuda_tensor_reaches_the_groups_cpu_parameters_too():
    lr = torch.tensor(0.25, device="cuda")
    assert_same_bits(*(after_steps(opbuild.AdamW([*model(F32), *adam.simple()], lr=each)) for each in (lr, 0.25)))


def test_each_of_a_thousand_parameters_in_three_groups_keeps_its_own_count():
    found = []
    for capturable in (True, False):
        params = gpu.on_gpu(adam.simple(sizes=[index % 4 for index in range(1000)]))
        groups = [{"params": params[:490], "lr": 0.1}, {"params": params[490:999]}, {"params": params[999:], "eps": 1}]
        optimizer, grads = opbuild.AdamW(groups, capturable=capturable), [param.grad for param in params]
        for step in range(1, 4):
            for index, param in enumerate(params):
                param.grad = grads[index] if index % step == 0 else None
            optimizer.step()
        found.append(results(optimizer))
    assert_same_bits(*found)


@pytest.mark.parametrize("count", [2**24 - 1, 2**24, 10**11])
def test_a_large_count_goes_on_as_on_the_host(count):
    optimizers = [opbuild.AdamW(model(BF16), capturable=each) for each in (True, False)]
    for optimizer in optimizers:
        optimizer.step()
        for state in optimizer.state.values():
            state["step"].fill_(count)
    assert_same_bits(*map(after_steps, optimizers))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("capturable", [True, False])
def test_checkpoints_go_to_torch_and_back_wherever_the_counts_lie(kind, capturable):
    params, lr = model(F32), torch.tensor(0.25, device="cuda")
    (first := kind(params, lr=0.25 if capturable else lr, weight_decay=0.01, capturable=capturable)).step()
    assert all(state["step"].is_cuda for state in first.state.values())
    saved = adam.saved(first)
    saved["param_groups"][0].update(lr=0.25, capturable=False)
    (second := torch.optim.AdamW(params)).load_state_dict(saved)
    second.step()
    (third := kind(params, capturable=True)).load_state_dict(adam.saved(second))
    captured(third.step).replay()
    torch.testing.assert_close(
        results(third), [each.float() for each in after_steps(torch.optim.AdamW(model(F32), 0.25))]
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 1), ({"capturable": True}, 2), ({"max_grad_norm": 1}, 3), ({"max_grad_norm": 1, "capturable": True}, 4)],
    ids=str,
)
def test_a_step_takes_few_launches_and_no_wait(options, expected, monkeypatch):
    (optimizer := opbuild.AdamW(gpu.on_gpu(adam.simple(dtype=BF16)), **options)).step()
    monkeypatch.delattr(PendingStep, "_add")  # the path through Python

    def step():
        with no_waits():
            optimizer.step()

    assert gpu.launches_of(step) == expected
