"""Part of two_ranks.py: 8-bit moments on shards, and checkpoints that meet another sharding."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import opbuild
from opbuild.optim.step import PendingStep
from tests import adam
from tests.distributed_checkpoint import save_and_load

# With Shard(0) on two ranks, the blocks of the first are those of the whole tensor, and those of the others are cut.
WHOLE, CUT = [(65, 128), (1, 4096), (8192,), (128, 48), (7,)], [(65, 70), (4100,), (1, 4100)]


def run_of(shapes, mesh=None, how=None, **options):
    """A network and its optimizer. `how` is a placement, or "offload" for FSDP2."""
    network = nn.Sequential(nn.ParameterList(adam.noise(n, *shape) for n, shape in enumerate(shapes)))
    if how == "offload":
        fully_shard(network, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    elif how:
        network = nn.Sequential(nn.ParameterList(distribute_tensor(p.detach(), mesh, [how]) for p in network[0]))
    return network, opbuild.AdamW(network.parameters(), lr=0.01, **{"optim_bits": 8} | options)


def train(run, steps):
    network, optimizer = run
    for step in steps:
        for param in network.parameters():
            grad = adam.noise(100 + step, *param.shape)
            is_sharded = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in network.parameters()]


def check(folder, mesh):
    # Where no block is cut, the sharding changes no bit, and a checkpoint resumes under any other such.
    expected = train(run_of(WHOLE), range(6))
    for number, (old, new) in enumerate([("offload", None), (None, Shard(0)), (Shard(0), Replicate())]):
        first, second = run_of(WHOLE, mesh, old), run_of(WHOLE, mesh, new)
        train(first, range(3))
        save_and_load(f"{folder}/whole{number}", first, second)
        adam.assert_same_bits(train(second, range(3, 6)), expected)
    with pytest.MonkeyPatch.context() as patch:  # the native gatherer takes such shards
        train(run := run_of(WHOLE[:1], mesh, "offload"), range(1))
        patch.setattr(PendingStep, "_add", None)
        adam.assert_same_bits(train(run, range(1, 6)), expected[:1])

    full = StateDictOptions(full_state_dict=True)
    for number, (shapes, how) in enumerate([(CUT, "offload"), ([(64, 128), (65, 70)], Shard(1))]):
        unbroken, resumed, from_full = (run_of(shapes, mesh, how) for _ in range(3))
        train(unbroken, range(3))
        save_and_load(f"{folder}/cut{number}", unbroken, resumed)
        weights, state = get_state_dict(*unbroken, options=full)
        set_state_dict(*from_full, model_state_dict=weights, optim_state_dict=state, options=full)
        expected = train(unbroken, range(3, 6))
        adam.assert_same_bits([*train(resumed, range(3, 6)), *train(from_full, range(3, 6))], expected * 2)
        torch.testing.assert_close(expected, train(run_of(shapes, optim_bits=32), range(6)), rtol=0, atol=5e-3)
        with pytest.raises(ValueError, match="another sharding"):
            set_state_dict(*run_of(shapes), model_state_dict=weights, optim_state_dict=state)
        with pytest.raises(CheckpointException, match="Size mismatch"):
            save_and_load(f"{folder}/refused{number}", unbroken, run_of(shapes))

        # The manual's way to another sharding goes through fp32.
        wide, plain_wide, plain = (
            run_of(shapes, mesh, how, optim_bits=32),
            run_of(shapes, optim_bits=32),
            run_of(shapes),
        )
        with warnings.catch_warnings(record=True):
            wide[0].load_state_dict(unbroken[0].state_dict())
            wide[1].load_state_dict(unbroken[1].state_dict())
            save_and_load(f"{folder}/wide{number}", wide, plain_wide)
            plain[0].load_state_dict(plain_wide[0].state_dict())
            plain[1].load_state_dict(plain_wide[1].state_dict())
            resumed[1].load_state_dict(wide[1].state_dict())
        expected = train(unbroken, [6])
        for run in (plain, resumed):
            torch.testing.assert_close(train(run, [6]), expected, rtol=0, atol=1e-3)

    # Here both shardings cut the blocks, and give scales of one shape.
    first, second = (run_of([(66, 66)], mesh, Shard(dim)) for dim in (0, 1))
    train(first, range(3))
    with pytest.raises(ValueError, match="another sharding"):
        save_and_load(f"{folder}/turned", first, second)
