"""Seeded optimizer problems, and Adam from its paper in float64."""

import io
import random
from dataclasses import dataclass

import torch

import opbuild
from opbuild.optim import coded_state

F32, BF16, F16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SIZES = (0, 1, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 257, 1000, 4097, 20011)


def parameter(values, grad=None):
    param = torch.nn.Parameter(values)
    if grad is not None:
        if grad.dtype != values.dtype:
            param.grad = torch.zeros_like(values)
            param.grad.data = grad  # the way round torch's check that DeepSpeed takes
        else:
            param.grad = grad
    return param


def noise(seed, *shape, dtype=F32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def simple(seed=0, sizes=(5, 70), dtype=F32):
    return [
        parameter(noise(seed + i, n, dtype=dtype), noise(seed + i + 99, n, dtype=dtype)) for i, n in enumerate(sizes)
    ]


def relaid(chance, values):
    """The same values in another place or order in memory."""
    how = chance.choice(("plain", "plain", "offset", "strided", "transposed"))
    if how == "offset":
        return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if how == "strided":
        return values.new_zeros(*values.shape, 2)[..., 0].copy_(values)
    return values.t().contiguous().t() if how == "transposed" and values.dim() == 2 else values


@dataclass
class Problem:
    params: list
    options: dict
    scale: float


def problem(seed, device="cpu", extras=False):
    chance = random.Random(seed)
    params = []
    for i in range(chance.randint(1, 6)):
        shape = chance.choice([(chance.choice(SIZES),)] * 3 + [(), (chance.randint(0, 40), chance.randint(1, 40))])
        dtype = chance.choice(DTYPES)
        values = noise(seed * 100 + i, *shape, dtype=dtype).to(device)
        grad = noise(seed * 100 + i + 50, *shape, dtype=chance.choice((dtype, *DTYPES))).to(device)
        params.append(parameter(relaid(chance, values), relaid(chance, grad)))
    options = {
        "lr": chance.choice((0.0, 1e-3, 0.1)),
        "betas": (chance.choice((0.0, 0.5, 0.9)), chance.choice((0.0, 0.9, 0.99))),
        "eps": chance.choice((1e-8, 1e-3)),
        "weight_decay": chance.choice((0.0, 0.1)),
        "bias_correction": chance.random() < 0.8,
        "fp32_optimizer_states": chance.random() < 0.5,
    }
    if extras:
        options |= {"master_weights": chance.random() < 0.4, "stochastic_rounding": chance.random() < 0.5}
    return Problem(params, options, chance.choice((1.0, 0.37)))


def reference(p, g, m, v, step, adamw, lr, betas, eps, weight_decay, bias_correction=True, **_):
    p, g, m, v = (tensor.detach().cpu().double() for tensor in (p, g, m, v))
    if not adamw:
        g = g + weight_decay * p
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    first, second = (1 - beta**step if bias_correction else 1 for beta in betas)
    decayed = p * (1 - lr * weight_decay) if adamw else p
    return decayed - lr * (m / first) / ((v / second).sqrt() + eps), m, v


def everything(optimizer):
    """A copy of all that a step may change."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    found = [param.detach().cpu().clone() for param in params]
    for param in params:
        state = optimizer.state.get(param, {})
        found += [torch.as_tensor(state[name]).cpu().clone() for name in sorted(state)]
    return found


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_bits(first, second):
    """NaN payloads aside."""
    for a, b in zip(first, second, strict=True):
        a, b = a.detach(), b.detach()
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())


def after_steps(optimizer, count=3, **arguments):
    for _ in range(count):
        optimizer.step(**arguments)
    return everything(optimizer)


def in_flat_buffers(seed, device="cpu"):
    """One parameter of each kind that has a kernel, with every array at its own offset into a flat buffer.

    Returns the optimizer's options, and for each parameter its state. The slack around each view holds NaNs.
    """
    chance = random.Random(seed)
    options = chance.choice(({}, {"stochastic_rounding": False}, {"master_weights": True}))
    common_offset = chance.randrange(70)
    states = {}
    for dtype in DTYPES:
        for moments in sorted({dtype, F32}, key=str):
            size = chance.choice((255, 300, 400, 1000, 4096, 4400, 8300)) + chance.randrange(9)
            kinds = {"param": dtype, "grad": chance.choice((dtype,) * 5 + DTYPES)}
            kinds |= {"exp_avg": moments, "exp_avg_sq": moments}
            if "master_weights" in options and dtype != F32:
                kinds["master_param"] = F32
            views = {}
            for role, kind in kinds.items():
                offset = chance.choice((0, common_offset, chance.randrange(9)))
                flat = torch.full((offset + size + chance.choice((0, 9)),), torch.nan, dtype=kind, device=device)
                views[role] = flat[offset : offset + size].copy_(noise(chance.randrange(999), size).abs())
            states[parameter(views.pop("param"), views.pop("grad"))] = {"step": 0, **views}
    return options, states


def buffers_after_steps(make, seed, move=list, device="cpu"):
    """The whole flat buffers of `in_flat_buffers` after two steps, so that a write beside a view shows too."""
    options, states = in_flat_buffers(seed, device)
    params = move(states)
    optimizer = make(params, lr=0.1, weight_decay=0.1, adam_w_mode=bool(seed % 2), **options)
    optimizer.state.update(zip(params, states.values(), strict=True))
    after_steps(optimizer, 2)
    return _whole_buffers(states)


def _whole_buffers(states):
    views = [*states, *(value for state in states.values() for value in state.values() if torch.is_tensor(value))]
    return [
        view.detach().as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0).cpu() for view in views
    ]


def wild(chance, size):
    """Gradients of many sizes, with stretches of zeros, and now and then one that is huge or not finite."""
    values = noise(chance.randrange(999), size) * 10 ** (noise(chance.randrange(999), size) * chance.choice((0, 1, 4)))
    values[chance.randrange(size) :][: chance.choice((0, 200))] = 0
    for _ in range(chance.choice((0, 0, 5))):
        values[chance.randrange(size)] = chance.choice((torch.nan, torch.inf, -torch.inf, 1e30, -3e19, 1e12))
    return values * chance.choice((1, 1, 1e-20))


def coded_buffers_after_steps(seed, move=list, device="cpu"):
    """Like `buffers_after_steps`, with 8-bit moments. One more parameter is too small to get them."""
    chance = random.Random(seed)

    def in_a_buffer(values):
        offset = chance.choice((0, 0, chance.randrange(9)))
        flat = torch.full((offset + len(values) + chance.choice((0, 9)),), 77, dtype=values.dtype, device=device)
        return flat[offset : offset + len(values)].copy_(values)

    states = {}
    for dtype in (*DTYPES, chance.choice(DTYPES)):
        size = chance.choice((4096, 4352, 8300)) + chance.choice((0, chance.randrange(300))) if len(states) < 3 else 300
        grad = wild(chance, size).to(chance.choice((dtype,) * 5 + DTYPES))
        param = parameter(in_a_buffer(noise(seed, size, dtype=dtype)), in_a_buffer(grad))
        states[param] = {"step": seed, **coded_state.new(param)} if len(states) < 3 else {}
        if states[param]:
            words = in_a_buffer(torch.zeros(size, dtype=torch.int16))
            states[param]["moment_codes"] = words.view(torch.uint8).view(size, 2)
    options = chance.choice(({}, {"stochastic_rounding": False}, {"master_weights": True}))
    params = move(states)
    optimizer = opbuild.FusedAdam(params, lr=0.1, weight_decay=0.1, adam_w_mode=bool(seed % 2), optim_bits=8, **options)
    optimizer.state.update(zip(params, states.values(), strict=True))
    for _ in range(3):
        optimizer.step()
        for param in params:
            param.grad.copy_(wild(chance, len(param)))
    return [*_whole_buffers(states), *everything(optimizer)]


def whole_range(dtype, device="cpu", move=list):
    """Every 16-bit value after steps of several sizes, so that the noise shows in each part of the range."""
    every = torch.arange(-32768, 32768, dtype=torch.int32).to(torch.int16).view(dtype)
    found = []
    for lr in (0.0, 2.0**-27, 1e-5, 11.0):
        params = [parameter(every.clone().to(device), noise(0, len(every), dtype=dtype).to(device))]
        found += after_steps(opbuild.FusedAdam(move(params), lr=lr), 1)
    return found
