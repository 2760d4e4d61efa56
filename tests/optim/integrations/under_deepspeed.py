"""Run by test_guards.py on one rank, with the name of a check: the guards that look for DeepSpeed and Accelerate."""

import os
import sys
import warnings

import deepspeed
import pytest
import torch

import opbuild
import opbuild.deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # one rank does not need this op, which is slow to build
model = torch.nn.Linear(4, 4)


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, " ".join(str(each.message) for each in caught if "opbuild" in str(each.message))


def swap(optimizer):
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed

    return map_pytorch_optim_to_deepspeed(optimizer)


def swap_of_our_optimizer():
    import accelerate

    swapped, said = warnings_of(lambda: swap(opbuild.AdamW(model.parameters())))
    assert (swapped.adam_w_mode, swapped.param_groups[0]["weight_decay"], said) == (True, 0.01, "")
    for kind in (opbuild.CPUAdam, opbuild.FusedAdam):
        with pytest.raises(NotImplementedError, match="kind of decay, use opbuild.AdamW"):
            swap(kind(model.parameters(), weight_decay=0.1))
    with pytest.raises(NotImplementedError, match="kind of decay"):
        swap(opbuild.Adam(model.parameters(), weight_decay=0.1, decoupled_weight_decay=True))
    assert not swap(opbuild.CPUAdam(model.parameters(), weight_decay=0.1, adamw_mode=False)).adam_w_mode
    said = warnings_of(lambda: swap(opbuild.AdamW([{"params": model.parameters(), "optim_bits": 8}])))[1]
    assert "optim_bits is dropped" in said
    options = dict(master_weights=True, stochastic_rounding=True, amp_scaling=True, optim_bits=8)
    said = warnings_of(lambda: swap(opbuild.Adam(model.parameters(), **options)))[1]
    assert all(f"{name} is dropped" in said for name in options)
    assert "max_grad_norm" not in said
    for name in ("maximize", "amsgrad"):
        with pytest.raises(NotImplementedError, match=name):
            swap(opbuild.AdamW(model.parameters(), **{name: True}))

    zero = {"stage": 2, "reduce_bucket_size": 4096, "offload_optimizer": {"device": "cpu", "pin_memory": False}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    optimizer = opbuild.CPUAdam(model.parameters(), max_grad_norm=1.0)
    (engine, _), said = warnings_of(lambda: accelerator.prepare(model, optimizer))
    assert type(engine.basic_optimizer) is opbuild.deepspeed.DeepSpeedCPUAdam
    assert 'max_grad_norm is dropped: set "gradient_clipping"' in said


def swap_of_deepspeeds_optimizer():
    for kind in (opbuild.deepspeed.FusedAdam, opbuild.deepspeed.DeepSpeedCPUAdam):
        assert swap(kind(model.parameters(), weight_decay=0.1)).adam_w_mode
    assert not swap(opbuild.deepspeed.FusedAdam(model.parameters(), adam_w_mode=False)).adam_w_mode


def clipping_engine(network, **config):
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    optimizer = opbuild.AdamW(network.parameters(), max_grad_norm=1.0)
    return deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]


def partitions():
    deepspeed.init_distributed("gloo")
    refused = pytest.raises(NotImplementedError, match='max_grad_norm .*"gradient_clipping"')
    bf16_optimizer = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    for stage, more in ((1, {}), (1, bf16_optimizer), (3, {})):
        zero = {"stage": stage, "reduce_bucket_size": 4096}
        engine = clipping_engine(torch.nn.Linear(4, 4), zero_optimization=zero, **more)
        assert (type(engine.optimizer).__name__ == "BF16_Optimizer") == (more is bf16_optimizer)
        engine.backward(engine(torch.ones(1, 4, dtype=torch.bfloat16 if more else torch.float32)).sum())
        with refused:
            engine.step()
    engine = clipping_engine(deepspeed.PipelineModule([model], num_stages=1, loss_fn=torch.nn.MSELoss()))
    with refused:
        engine.train_batch(iter([(torch.ones(1, 4), torch.ones(1, 4))]))


globals()[sys.argv[1]]()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
