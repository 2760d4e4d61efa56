"""Run by test_guards.py on two ranks: torch's ways to resume, into an optimizer with other options."""

import copy
import itertools
import os
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import opbuild
from tests import adam
from tests.distributed_checkpoint import save_and_load

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
WRAPPERS = {
    "none": lambda network: network,
    "DDP": DistributedDataParallel,
    "FSDP2": lambda n: fully_shard(n, mesh=mesh),
}
WHOLE, EXACTLY = StateDictOptions(full_state_dict=True), {"rtol": 0, "atol": 0}
# The kinds of checkpoint. Each but the first has an entry that a plain opbuild.AdamW lacks.
SOURCES = {
    "torch": torch.optim.AdamW,
    "8 bits": lambda params: opbuild.AdamW(params, optim_bits=8),
    "a seed": lambda params: opbuild.AdamW(params, seed=7),
    "amsgrad": lambda params: torch.optim.AdamW(params, amsgrad=True),
}


def run_of(wrapper, make):
    network = nn.Sequential(nn.ParameterList(adam.noise(0, *shape, dtype=adam.BF16) for shape in ((66, 128), (7,))))
    network = WRAPPERS[wrapper](network)
    return network, make(network.parameters())


def with_bits(bits):
    return lambda params: opbuild.AdamW(params, optim_bits=bits)


def train(run, steps):
    network, optimizer = run
    for step in steps:
        for param in network.parameters():
            grad = adam.noise(100 + step, *param.shape, dtype=param.dtype)
            param.grad = distribute_tensor(grad, mesh, param.placements) if isinstance(param, DTensor) else grad
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in network.parameters()]


def converted_alone(first, bits):
    """A run in one process that has taken over from `first` by a plain `load_state_dict`."""
    run = run_of("none", with_bits(bits))
    run[0].load_state_dict(first[0].state_dict())
    run[1].load_state_dict(adam.saved(first[1]))
    return run


def everything(run):
    weights, state = get_state_dict(*run, options=WHOLE)
    return weights, state["state"], {k: v for k, v in state["param_groups"][0].items() if k != "params"}


def a_full_checkpoint_gives_every_rank_what_load_state_dict_gives_one_process():
    for wrapper, source, bits, is_broadcast in itertools.product(("DDP", "FSDP2"), SOURCES, (8, 32), (False, True)):
        train(first := run_of("none", SOURCES[source]), range(3))
        weights, state = ({}, {}) if is_broadcast and rank else copy.deepcopy(get_state_dict(*first, options=WHOLE))
        how = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_broadcast)
        resumed = run_of(wrapper, with_bits(bits))
        with pytest.raises(ValueError, match="optim_bits=8") if (source, bits) == ("amsgrad", 8) else nullcontext():
            set_model_state_dict(resumed[0], weights, options=how)
            set_optimizer_state_dict(*resumed, state, options=how)
            torch.testing.assert_close(
                everything(resumed), everything(alone := converted_alone(first, bits)), **EXACTLY
            )
            # On a shard, the noise of the rounding goes by other places.
            slack = EXACTLY if wrapper == "DDP" else {"rtol": 2**-6, "atol": 1e-5}
            torch.testing.assert_close(train(resumed, range(3, 5)), train(alone, range(3, 5)), **slack)


def a_sharded_checkpoint_of_other_bits_is_refused_on_every_rank():
    for wrapper, (old, new) in itertools.product(("DDP", "FSDP2"), ((8, 32), (32, 8))):
        train(first := run_of(wrapper, with_bits(old)), range(3))
        folder = f"{sys.argv[1]}/{wrapper}{old}"
        with pytest.raises(CheckpointException, match="Missing key .*(exp_avg|moment_codes)"):
            save_and_load(f"{folder}-strict", first, run_of(wrapper, with_bits(new)))
        partly = {"planner": DefaultLoadPlanner(allow_partial_load=True)}
        for steps in (0, 1):
            train(other := run_of(wrapper, with_bits(new)), range(steps))
            with pytest.raises(ValueError, match="another optim_bits"):
                save_and_load(f"{folder}-partial{steps}", first, other, **partly)
        save_and_load(f"{folder}-alike", first, alike := run_of(wrapper, with_bits(old)), **partly)
        adam.assert_same_bits(train(alike, range(3, 5)), train(first, range(3, 5)))


def fsdp1_refuses_an_8_bit_checkpoint_on_every_rank():
    train(first := run_of("none", with_bits(8)), range(3))
    weights, state = get_state_dict(*first, options=WHOLE)
    network = run_of("none", with_bits(32))[0]
    network = FullyShardedDataParallel(network, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="optim_bits=8"):
        set_state_dict(
            network,
            opbuild.AdamW(network.parameters()),
            model_state_dict=weights,
            optim_state_dict=state,
            options=WHOLE,
        )


a_full_checkpoint_gives_every_rank_what_load_state_dict_gives_one_process()
a_sharded_checkpoint_of_other_bits_is_refused_on_every_rank()
fsdp1_refuses_an_8_bit_checkpoint_on_every_rank()
dist.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
