"""opbuild.Adam and AdamW give torch's result for all that it accepts. What the kernels lack takes its own step."""

import copy
import pickle
import random

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import opbuild
from opbuild.optim import torch_step
from tests import adam
from tests.adam import BF16, F16, F32, after_steps, assert_same_bits, everything, noise, parameter

PAIRS = ((opbuild.Adam, torch.optim.Adam), (opbuild.AdamW, torch.optim.AdamW))
pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains")


def _view_of(chance, buffer):
    """Views overlap in every way: in part, wholly, interleaved, transposed and as another dtype."""
    start = 2 * chance.choice((0, 0, 1, 512, chance.randrange(5000)))
    stretch = buffer[start : start + 2 * chance.choice((1, 35, 15_000))]
    how = chance.choice(("plain", "plain", "strided", "transposed", "complex"))
    if how == "complex":
        return torch.view_as_complex(stretch.view(-1, 2))
    return {"plain": stretch, "strided": stretch[::2], "transposed": stretch.view(2, -1).t()}[how]


def _problem(seed):
    chance, buffer, groups = random.Random(seed), noise(seed, 40_000), []
    for _ in range(chance.randint(1, 3)):
        params = []
        for _ in range(chance.randint(1, 5)):
            dtype = chance.choice((F32, F32, torch.float64, torch.complex64, torch.complex128))
            own = noise(chance.randrange(999), chance.choice(adam.SIZES), dtype=dtype)
            params.append(parameter(_view_of(chance, buffer) if chance.random() < 0.6 else own))
        params += chance.sample(params, chance.random() < 0.2)
        options = {
            "amsgrad": chance.random() < 0.3,
            "maximize": chance.random() < 0.2,
            "lr": chance.choice((0.01, 0.3)),
        }
        groups.append({"params": params, "weight_decay": chance.choice((0.0, 0.5)), **options})
    return groups


def _run(make, seed, *, clip_first=None):
    optimizer, chance = make(groups := _problem(seed), eps=1e-3, betas=(0.9, 0.5)), random.Random(seed)
    params = list(dict.fromkeys(param for group in groups for param in group["params"]))
    for step in range(4):
        for param in params:
            grad = torch.randn(param.shape, dtype=param.dtype, generator=torch.Generator().manual_seed(step))
            param.grad = grad / (1 + step) if chance.random() < 0.9 else None
        if clip_first:
            torch.nn.utils.clip_grad_norm_(params, clip_first)
        optimizer.step()
        if step == 1:
            optimizer.load_state_dict(adam.saved(optimizer))
    return [(param.detach(), dict(optimizer.state.get(param, {}))) for param in params]


@pytest.mark.parametrize("seeds", [range(first, first + 20) for first in range(0, 80, 20)], ids=str)
def test_random_mixes_of_dtypes_modes_and_overlaps_step_to_torchs_result(seeds, monkeypatch):
    monkeypatch.setenv("OPBUILD_NUM_THREADS", "2")
    for seed in seeds:
        ours, theirs = PAIRS[seed % 2]
        limit = 1.0 if seed % 4 >= 2 else None
        found = _run(lambda *given, **named: ours(*given, max_grad_norm=limit, **named), seed)  # noqa: B023
        expected = _run(theirs, seed, clip_first=limit)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=lambda text, s=seed: f"seed {s}: {text}")


@pytest.mark.parametrize("make", [opbuild.CPUAdam, opbuild.FusedAdam, opbuild.AdamW])
@pytest.mark.parametrize("options", [{}, {"optim_bits": 8}, {"master_weights": True}], ids=str)
def test_parameters_that_overlap_in_part_step_as_if_one_after_the_other(make, options, monkeypatch):
    monkeypatch.setenv("OPBUILD_NUM_THREADS", "2")
    together, apart = (noise(0, 600_000, dtype=BF16) for _ in range(2))

    def views(buffer):
        parts = (buffer[:-1024], buffer[1024:], buffer[-2000:], buffer[:9])
        return [parameter(part, noise(1, len(part), dtype=BF16)) for part in parts]

    optimizers = [make(views(together), lr=0.1, **options), *(make([p], lr=0.1, **options) for p in views(apart))]
    for optimizer in optimizers * 3:
        optimizer.step()
    assert_same_bits([together], [apart])


def test_only_the_parameters_concerned_go_to_torch_and_one_line_says_so(monkeypatch, caplog):
    stepped, real = [], torch_step._FUNCTIONAL.adam
    monkeypatch.setattr(
        torch_step._FUNCTIONAL, "adam", lambda *lists, **named: (stepped.extend(lists[0]), real(*lists, **named))
    )
    [plain, wide, other, narrow] = (adam.simple(sizes=(9,), dtype=d)[0] for d in (F32, torch.float64, F32, BF16))
    after_steps(opbuild.AdamW([{"params": [plain, wide, other]}, {"params": [narrow], "amsgrad": True}]), 2)
    assert list(map(id, stepped)) == [id(wide), id(narrow)] * 2
    causes = "amsgrad=True or dtype torch.float64"
    assert caplog.messages == [
        f"opbuild: parameters with {causes} take torch's own step, which rounds 16-bit weights to nearest"
    ]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_amsgrad_on_16_bit_weights_has_torchs_bits_also_when_pickled(ours, theirs, dtype):
    after_steps(optimizer := ours(params := adam.simple(dtype=dtype), amsgrad=True))
    twin = pickle.loads(pickle.dumps(optimizer))
    for new, old in zip(twin.param_groups[0]["params"], params, strict=True):
        new.grad = old.grad
    assert_same_bits(after_steps(twin), after_steps(theirs(adam.simple(dtype=dtype), amsgrad=True), 6))


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_a_differentiable_step_has_torchs_gradients(ours, theirs):
    results = []
    for make in (ours, theirs):
        start, grad, lr = (x.requires_grad_() for x in (noise(0, 9), noise(1, 9), torch.tensor(0.1)))
        (param := start.clone()).retain_grad()
        optimizer = make([param], lr=lr, eps=0.1, weight_decay=0.1, differentiable=True)
        for _ in range(2):
            param.grad = grad.clone()
            optimizer.step()
            optimizer.state[param].update({name: value.clone() for name, value in optimizer.state[param].items()})
        results.append([param.detach(), *torch.autograd.grad(param.square().sum(), (start, grad))])
    assert_same_bits(*results)


def test_a_capturable_fused_step_on_the_cpu_has_torchs_bits():
    assert_same_bits(
        *(after_steps(make(adam.simple(), amsgrad=True, capturable=True, fused=True)) for make in PAIRS[1])
    )


def test_capturable_as_torch_compile_writes_it_leaves_the_step_to_the_kernel():
    optimizer = opbuild.AdamW(adam.simple(dtype=BF16))
    optimizer.param_groups[0]["capturable"] = True
    assert_same_bits(after_steps(optimizer), after_steps(opbuild.AdamW(adam.simple(dtype=BF16))))


def test_a_wrapper_subclass_and_another_device_step_as_in_torch():
    results = []
    for make in PAIRS[1]:
        wrapped = parameter(TwoTensor(noise(0, 9), noise(1, 9)), TwoTensor(noise(2, 9), noise(3, 9)))
        elsewhere = parameter(torch.ones(3, device="meta"), torch.ones(3, device="meta"))
        (optimizer := make([wrapped, elsewhere])).step()
        results.append([wrapped.a, wrapped.b, optimizer.state[elsewhere]["step"]])
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("dtype", "mode", "option"),
    [
        (F32, {"amsgrad": True}, {"optim_bits": 8}),
        (torch.float64, {}, {"optim_bits": 8}),
        (BF16, {"amsgrad": True}, {"master_weights": True}),
        (BF16, {"amsgrad": True}, {"stochastic_rounding": True}),
        (F16, {"amsgrad": True}, {"fp32_optimizer_states": True}),
        (F32, {"amsgrad": True, "capturable": True}, {"max_grad_norm": 1.0}),
        (F32, {"differentiable": True}, {"amp_scaling": True}),
    ],
    ids=str,
)
def test_an_option_that_cannot_apply_in_torchs_step_raises(dtype, mode, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* cannot apply"):
        opbuild.AdamW(adam.simple(sizes=(4096,), dtype=dtype), **mode, **option)


def test_an_option_that_stops_applying_later_refuses_the_step_and_the_checkpoint_whole():
    optimizer = opbuild.AdamW([{"params": adam.simple()}, {"params": adam.simple(dtype=BF16)}], master_weights=True)
    before, saved = after_steps(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][1]["amsgrad"] = True
    with pytest.raises(ValueError, match="master_weights=True cannot apply"):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[1]["amsgrad"] = True
    with pytest.raises(ValueError, match="master_weights=True cannot apply"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def test_options_that_do_not_concern_a_small_float64_parameter_leave_it_alone():
    params = [*adam.simple(sizes=(4096,), dtype=BF16), *adam.simple(sizes=(1,), dtype=torch.float64)]
    after_steps(opbuild.AdamW(params, optim_bits=8, master_weights=True, stochastic_rounding=True))
    assert_same_bits(params[1:], after_steps(torch.optim.AdamW(adam.simple(sizes=(1,), dtype=torch.float64)))[:1])


def test_a_grad_scalers_factor_reaches_torchs_step():
    ours, theirs = (make(adam.simple(), amsgrad=True, eps=1.0) for make in PAIRS[1])
    ours.amp_scaling, ours.grad_scale, ours.found_inf = True, torch.tensor(8.0), torch.zeros(())
    for param in ours.param_groups[0]["params"]:
        param.grad *= 8
    assert_same_bits(after_steps(ours), after_steps(theirs))


def test_a_sparse_gradient_for_torchs_step_is_refused_before_anything_changes():
    optimizer = opbuild.AdamW(params := [*adam.simple(), *adam.simple(dtype=torch.float64)])
    before = after_steps(optimizer)
    params[3].grad = params[3].grad.to_sparse()
    with pytest.raises(RuntimeError, match="parameter 3 of group 0: grad is not dense"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)
