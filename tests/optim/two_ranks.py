"""Run by test_sharding.py on two ranks: FSDP2, DDP, tensor parallelism and distributed checkpoints."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import opbuild
from opbuild.optim.threads import policy
from tests import adam
from tests.distributed_checkpoint import save_and_load
from tests.optim import coded_shards

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
HYPER = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}


def model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)  # the last layer leaves rank 1 nothing


def train(network, optimizer, steps, ranks=(rank,), clip=None):
    for step in steps:
        batch = torch.cat([adam.noise(10 * step + r, 4, 6) for r in ranks]).to(next(network.parameters()).dtype)
        network(batch).float().sub(1).square().mean().backward()
        norm = clip and nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return norm


def whole(network):
    return [p.full_tensor().detach() if isinstance(p, DTensor) else p.detach() for p in network.parameters()]


reference = model()
norm = train(reference, torch.optim.AdamW(reference.parameters(), **HYPER), range(6), (0, 1), clip=0.1)


for make in (opbuild.CPUAdam, opbuild.FusedAdam, opbuild.AdamW):
    for network in (fully_shard(model(), mesh=mesh), nn.parallel.DistributedDataParallel(model())):
        train(network, optimizer := make(network.parameters(), max_grad_norm=0.1, **HYPER), range(6))
        torch.testing.assert_close((whole(network), optimizer.grad_norm), (whole(reference), norm))

    for dtype, options in (
        (torch.float32, {}),
        (adam.BF16, {"master_weights": True}),
        (adam.BF16, {"stochastic_rounding": True}),
    ):
        first, second = (fully_shard(model(dtype), mesh=mesh) for _ in range(2))
        assert (first[2].weight.to_local().numel() == 0) == (rank == 1)
        unbroken, resumed = (make(network.parameters(), **HYPER, **options) for network in (first, second))
        train(first, unbroken, range(3))
        save_and_load(f"{sys.argv[1]}/{make.__name__}{list(options)}", (first, unbroken), (second, resumed))
        train(first, unbroken, range(3, 6))
        train(second, resumed, range(3, 6))
        adam.assert_same_bits(whole(first), whole(second))

# A run moves from torch's class to ours and back, and ends where one that stayed with torch does.
for theirs, ours in ((torch.optim.AdamW, opbuild.AdamW), (torch.optim.Adam, opbuild.Adam)):
    networks = [fully_shard(model(), mesh=mesh) for _ in range(4)]
    train(networks[3], theirs(networks[3].parameters(), **HYPER), range(6))
    runs = [(networks[0], theirs(networks[0].parameters(), fused=True, **HYPER))]
    runs += [(network, make(network.parameters())) for network, make in ((networks[1], ours), (networks[2], theirs))]
    for leg, run in enumerate(runs):
        if leg:
            save_and_load(f"{sys.argv[1]}/{ours.__name__}{leg}", runs[leg - 1], run)
        train(*run, range(2 * leg, 2 * leg + 2))
    torch.testing.assert_close(whole(networks[2]), whole(networks[3]))

coded_shards.check(sys.argv[1], mesh)

# Replicas stay identical under stochastic rounding.
network = nn.parallel.DistributedDataParallel(model(adam.BF16))
torch.manual_seed(rank)
train(network, opbuild.FusedAdam(network.parameters(), stochastic_rounding=True), range(6))
dist.all_gather_object(replicas := [None, None], whole(network))
adam.assert_same_bits(*replicas)

# Sharded, replicated and plain parameters each count once in the norm, and a partial gradient is summed first.
sharded, replicated = (nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [how])) for how in (Shard(0), Replicate()))
sharded.grad = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
replicated.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
optimizer = opbuild.CPUAdam([sharded, replicated, adam.parameter(torch.zeros(5), torch.ones(5))], max_grad_norm=99)
optimizer.step()
assert optimizer.grad_norm == 5

# Ranks reduce their buckets in one order, even if only one of them leaves a parameter to Python.
# In another order each would wait in a different process group.
apart = DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=30)), "cpu", mesh_dim_names=("apart",))
params = [nn.Parameter(distribute_tensor(torch.zeros(4), on, [Shard(0)])) for on in (mesh, apart)]
for param, value in zip(params, (1.5, 2.0), strict=True):
    param.grad = torch.full_like(param, value)
optimizer = opbuild.AdamW(params, max_grad_norm=99)
optimizer.step()
if rank == 1:
    del optimizer.state[params[0]]
optimizer.step()
assert optimizer.grad_norm == 5

assert optimizer._kernels[-1]._count_threads() == policy.current().most <= max(1, len(os.sched_getaffinity(0)) // 2)
dist.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
