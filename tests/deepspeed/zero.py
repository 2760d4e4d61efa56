"""Run on two ranks under `opbuild run`: an ordinary DeepSpeed script that checks itself.

Only its last part imports opbuild, to give DeepSpeed opbuild's own optimizer.
"""

import functools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

HYPER = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
WIDE = 501  # each rank's partition is then large enough for 8-bit moments
deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()


def model(width=33):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 4))


def loss_of(network, step, rank, dtype):
    batch = torch.randn(4, 16, generator=torch.Generator().manual_seed(2 * step + rank)).to(dtype)
    return network(batch).float().sub(1).square().mean()


def reference(width=33):
    network, losses = model(width), []
    optimizer = torch.optim.AdamW(network.parameters(), **HYPER)
    for step in range(8):
        both = [loss_of(network, step, r, torch.float32) for r in range(2)]
        (sum(both) / 2).backward()
        assert nn.utils.clip_grad_norm_(network.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        losses.append(both[rank].item())
    return losses


def engine(stage, dtype, offload, client=None):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW", "params": HYPER},
        "gradient_clipping": 0.5,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096},
    }
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    if client:
        del config["optimizer"]
        config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        network = model(WIDE)
        return deepspeed.initialize(model=network, optimizer=client(network.parameters(), **HYPER), config=config)[0]
    network = model()
    return deepspeed.initialize(model=network, model_parameters=network.parameters(), config=config)[0]


def train(own, steps, dtype):
    losses = []
    for step in steps:
        loss = loss_of(own, step, rank, dtype)
        own.backward(loss)
        own.step()
        losses.append(loss.item())
    return losses


def gather_as_late_as_allowed(output, own, group=None, async_op=False, **options):
    """An asynchronous gather that delivers only when it is waited for. A missing wait then always shows."""
    arriving = torch.empty_like(output)
    gather(arriving, own, group=group, **options)
    output.data.fill_(0)
    deliver = functools.cache(lambda: output.data.copy_(arriving))
    return SimpleNamespace(wait=deliver) if async_op else deliver()


gather, deepspeed.comm.all_gather_into_tensor = deepspeed.comm.all_gather_into_tensor, gather_as_late_as_allowed
expected = reference()
stage = int(sys.argv[2])
for dtype, offload in [(torch.float32, True), (torch.bfloat16, True), (torch.float32, False)]:
    first, folder = engine(stage, dtype, offload), f"{sys.argv[1]}/{stage}{dtype}{offload}"
    inner = first.basic_optimizer
    assert type(inner).__module__.startswith("deepspeed.")
    assert (inner.ds_opt_adam if offload else inner.multi_tensor_adam.__self__).info.target
    losses = train(first, range(4), dtype)
    first.save_checkpoint(folder)
    losses += train(first, range(4, 8), dtype)
    torch.testing.assert_close(losses, expected, rtol=1e-5 if dtype == torch.float32 else 0.02, atol=0)
    second = engine(stage, dtype, offload)
    second.load_checkpoint(folder)
    assert train(second, range(4, 8), dtype) == losses[4:], (stage, dtype)
    assert torch.equal(*(safe_get_full_fp32_param(next(own.parameters())) for own in (first, second)))

# Ours is the only Adam library in the process, so it did the work.
loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "_adam" in line}
assert loaded == {str(inner.multi_tensor_adam.__self__.info.path)}, loaded

import opbuild  # noqa: E402

expected, client = reference(WIDE), functools.partial(opbuild.AdamW, optim_bits=8)
for stage, offload in [(1, False), (2, True)] if sys.argv[2] == "2" else [(3, False), (3, True)]:
    first, second = (engine(stage, torch.float32, offload, client) for _ in range(2))
    losses = train(first, range(4), torch.float32)
    first.save_checkpoint(folder := f"{sys.argv[1]}/8bit{stage}{offload}")
    losses += train(first, range(4, 8), torch.float32)
    assert ["moment_codes" in state for state in first.basic_optimizer.state.values()] == [True]
    torch.testing.assert_close(losses, expected, rtol=0.03, atol=0)
    second.load_checkpoint(folder)
    assert train(second, range(4, 8), torch.float32) == losses[4:], (stage, offload)
torch.distributed.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
