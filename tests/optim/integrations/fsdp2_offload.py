"""Run by test_recipes.py on two ranks: the FSDP2 recipe, against one process with torch's AdamW."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import opbuild
from tests import adam
from tests.distributed_checkpoint import save_and_load
from tests.optim.integrations import recipes

dist.init_process_group("gloo")


def model(dtype=adam.F32):
    torch.manual_seed(0)
    return torch.nn.Linear(6, 5, dtype=dtype)


def train(network, optimizer, steps, *, clip=False):
    for step in steps:
        network(adam.noise(step, 4, 6, dtype=network.bias.dtype)).sub(3).square().sum().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


reference = model()
train(reference, torch.optim.AdamW(reference.parameters(), lr=1e-2), range(6), clip=True)
made = [recipes.run("FSDP2 with CPU offload", model=model()) for _ in range(2)]
first, second = ((each["model"], each["optimizer"]) for each in made)
train(*first, range(3))
save_and_load(f"{sys.argv[1]}/recipe", first, second)
train(*second, range(3, 6))
torch.testing.assert_close([p.full_tensor() for p in second[0].parameters()], list(reference.parameters()))

# Master weights and a seed are added while switching from torch, as the page says.
old, new = (fully_shard(model(adam.BF16)) for _ in range(2))
theirs = torch.optim.AdamW(old.parameters(), lr=0.1)
ours = opbuild.AdamW(new.parameters(), master_weights=True, stochastic_rounding=True, seed=3)
train(old, theirs, range(3))
save_and_load(
    f"{sys.argv[1]}/more", (old, theirs), (new, ours), planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
)
for run in ((old, theirs), (new, ours)):
    train(*run, range(3, 4))
torch.testing.assert_close(new.weight.full_tensor(), old.weight.full_tensor(), rtol=0, atol=0.01)
dist.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
