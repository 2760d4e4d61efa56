"""Run by test_guards.py on two ranks: max_grad_norm and checkpoints under FSDP1 and ZeroRedundancyOptimizer."""

import copy
import functools
import gc
import itertools
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

import opbuild
from tests import adam
from tests.adam import BF16, F16, F32

warnings.simplefilter("ignore")
dist.init_process_group("gloo", timeout=timedelta(minutes=2))  # a guard that has gone blind can leave a rank waiting
rank, CPU = dist.get_rank(), torch.device("cpu")
HYPER = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}
KINDS = (opbuild.AdamW, opbuild.CPUAdam, opbuild.FusedAdam)


def model(dtype=F32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 70), nn.Tanh(), nn.Linear(70, 70), nn.Linear(70, 1)).to(dtype)


def loss_of(network, step, ranks=(rank,)):
    batch = torch.cat([adam.noise(10 * step + r, 4, 6) for r in ranks]).to(next(network.parameters()).dtype)
    return network(batch).float().sub(1).square().mean()


def train(network, optimizer, steps):
    for step in steps:
        loss_of(network, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach().clone() for p in network.parameters()]


def reference(frozen=()):
    """The weights and the last norm of one process that has both ranks' batches."""
    network = model()
    for number in frozen:
        network[number].requires_grad_(False)
    optimizer = torch.optim.AdamW(network.parameters(), **HYPER)
    for step in range(4):
        loss_of(network, step, (0, 1)).backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach() for p in network.parameters()], norm


def fsdp1(network, **options):
    return FullyShardedDataParallel(network, device_id=CPU, **options)


def whole(network):
    with FullyShardedDataParallel.summon_full_params(network):
        return [p.detach().clone() for p in network.parameters()]


def fsdp1_sums_each_shard_once():
    strategies = (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD)
    for (strategy, as_views), make in zip(itertools.product(strategies, (False, True)), itertools.cycle(KINDS)):
        network = model()
        network[2] = fsdp1(network[2], sharding_strategy=strategy, use_orig_params=as_views)
        network = fsdp1(network, use_orig_params=as_views)
        train(network, optimizer := make(network.parameters(), max_grad_norm=0.1, **HYPER), range(4))
        torch.testing.assert_close((whole(network), optimizer.grad_norm), reference())


def fsdp1_sums_with_a_rank_that_has_no_gradient():
    network = model()
    network[:3].requires_grad_(False)
    optimizer = opbuild.AdamW(network.parameters(), max_grad_norm=0.1, **HYPER)  # made before the wrapper
    train(network := fsdp1(network, use_orig_params=True), optimizer, range(4))
    assert bool(optimizer.state) == (rank == 1)
    torch.testing.assert_close((whole(network), optimizer.grad_norm), reference(frozen=(0, 2)))
    _, state = get_state_dict(
        network, optimizer, options=StateDictOptions(full_state_dict=True)
    )  # it steps rank 0 alone
    assert state["state"]["3.weight"]["step"] == 4


def fsdp1s_scaler_skips_an_overflow_on_every_rank():
    network, scaler = fsdp1(model()), ShardedGradScaler("cpu")
    optimizer = opbuild.AdamW(network.parameters(), max_grad_norm=0.1, amp_scaling=True)
    scaler.scale(loss_of(network, 0)).backward()
    next(network.parameters()).grad[0] *= torch.inf if rank else 1
    scaler.step(optimizer)
    assert not optimizer.state


def fsdp1_resumes_every_state_that_it_is_given_to_train():
    choices = ({}, {"master_weights": True}, {"master_weights": True, "fp32_optimizer_states": False})
    for number, (dtype, options, as_views) in enumerate(itertools.product((BF16, F16), choices, (False, True))):
        runs = [fsdp1(model(dtype), use_orig_params=as_views) for _ in range(2)]
        make = functools.partial(KINDS[number % 3], **HYPER, **options)
        if as_views and "fp32_optimizer_states" in options:
            with pytest.raises(NotImplementedError, match="FSDP1 cannot save states of mixed dtypes"):
                make(runs[0].parameters())
            continue
        runs = [(network, make(network.parameters())) for network in runs]
        train(*runs[0], range(2))
        how = StateDictOptions(full_state_dict=True)
        weights, state = copy.deepcopy(get_state_dict(*runs[0], options=how))
        set_state_dict(*runs[1], model_state_dict=weights, optim_state_dict=state, options=how)
        adam.assert_same_bits(*(train(*run, range(2, 4)) for run in runs))


def fsdp1_refuses_what_it_cannot_save_before_the_first_step():
    first, *rest = fsdp1(model(BF16), use_orig_params=True).parameters()
    with pytest.raises(NotImplementedError, match="FSDP1 cannot save states of mixed dtypes"):
        opbuild.AdamW([{"params": [first], "master_weights": True}, {"params": rest}])
    for as_views in (False, True):
        with pytest.raises(NotImplementedError, match="FSDP1 cannot save .*optim_bits=8"):
            opbuild.AdamW(fsdp1(model(), use_orig_params=as_views).parameters(), optim_bits=8)
    optimizer = opbuild.AdamW([{"params": (network := model()).parameters(), "optim_bits": 8}])
    with pytest.raises(NotImplementedError, match="FSDP1 cannot save"):
        train(fsdp1(network, use_orig_params=True), optimizer, range(1))


def a_part_that_cannot_be_summed_is_refused():
    network = fsdp1(model())
    gc.freeze()
    with pytest.raises(NotImplementedError, match="max_grad_norm .*process group cannot be found"):
        train(network, opbuild.AdamW(network.parameters(), max_grad_norm=1.0), range(1))
    gc.unfreeze()
    stage = PipelineStage(network := model(), rank, 2, CPU)
    with pytest.raises(NotImplementedError, match="max_grad_norm .*pipeline stage"):
        train(stage.submod, optimizer := opbuild.AdamW(network.parameters(), max_grad_norm=1.0), range(1))
    assert not optimizer.state


def zero(make, dtype=F32, **options):
    network = DistributedDataParallel(model(dtype))
    return network, ZeroRedundancyOptimizer(network.parameters(), make, **HYPER, **options)


def zero_redundancy_sums_all_ranks_parameters():
    for make in KINDS:
        network, optimizer = zero(make, max_grad_norm=0.1, amp_scaling=True, seed=3, master_weights=True)
        torch.testing.assert_close((train(network, optimizer, range(4)), optimizer.optim.grad_norm), reference())
    network = DistributedDataParallel(nn.Linear(6, 1, bias=False))  # one rank gets no parameter
    optimizer = ZeroRedundancyOptimizer(network.parameters(), opbuild.AdamW, max_grad_norm=0.1)
    loss_of(network, 0).backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.optim.grad_norm, network.module.weight.grad.norm())


def zero_redundancy_resumes_between_any_two_optim_bits():
    for old, new in itertools.product((8, 32), repeat=2):
        first, second = (zero(opbuild.AdamW, BF16, optim_bits=bits, max_grad_norm=bits) for bits in (old, new))
        plain = [DistributedDataParallel(model(BF16)) for _ in range(2)]
        plain = [
            (network, opbuild.AdamW(network.parameters(), optim_bits=bits, max_grad_norm=bits, **HYPER))
            for network, bits in zip(plain, (old, new), strict=True)
        ]
        for run in (first, plain[0]):
            train(*run, range(2))
        for receiver in range(2):
            first[1].consolidate_state_dict(receiver)
            if receiver == rank:
                saved = copy.deepcopy(first[1].state_dict())
        for source, target, state in ((first, second, saved), (*plain, adam.saved(plain[0][1]))):
            target[0].load_state_dict(source[0].state_dict())
            target[1].load_state_dict(state)
        adam.assert_same_bits(train(*second, range(2, 4)), train(*plain[1], range(2, 4)))
        large = [state for param, state in second[1].optim.state.items() if param.numel() >= 4096]
        assert all(("moment_codes" in state) == (new == 8) for state in large)


def zero_redundancy_refuses_on_every_rank_what_one_cannot_load():
    network, optimizer = zero(opbuild.AdamW, optim_bits=8)
    train(network, alone := opbuild.AdamW(network.parameters(), optim_bits=8), range(1))
    saved = adam.saved(alone)
    saved["state"][2]["code_version"] = 2
    with pytest.raises(ValueError, match="code_version 2"):
        optimizer.load_state_dict(saved)


fsdp1_sums_each_shard_once()
fsdp1_sums_with_a_rank_that_has_no_gradient()
fsdp1s_scaler_skips_an_overflow_on_every_rank()
fsdp1_resumes_every_state_that_it_is_given_to_train()
fsdp1_refuses_what_it_cannot_save_before_the_first_step()
a_part_that_cannot_be_summed_is_refused()
zero_redundancy_sums_all_ranks_parameters()
zero_redundancy_resumes_between_any_two_optim_bits()
zero_redundancy_refuses_on_every_rank_what_one_cannot_load()
dist.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
