"""With the real Accelerate and DeepSpeed, in a child process, since the hook cannot be taken off."""

import pytest

from tests import support

pytestmark = [pytest.mark.deepspeed, pytest.mark.slow]

PREPARE = """
    import os, warnings, accelerate, pytest, torch, opbuild, opbuild.deepspeed
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed as swap

    def warnings_of(call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = call()
        return result, " ".join(str(each.message) for each in caught if "opbuild" in str(each.message))

    model = torch.nn.Linear(4, 4)
    swapped, said = warnings_of(lambda: swap(opbuild.AdamW(model.parameters())))
    assert swapped.adam_w_mode and swapped.param_groups[0]["weight_decay"] == 0.01 and not said
    for kind in (opbuild.CPUAdam, opbuild.FusedAdam):
        with pytest.raises(NotImplementedError, match="kind of decay, use opbuild.AdamW"):
            swap(kind(model.parameters(), weight_decay=0.1))
    with pytest.raises(NotImplementedError, match="kind of decay"):
        swap(opbuild.Adam(model.parameters(), weight_decay=0.1, decoupled_weight_decay=True))
    assert not swap(opbuild.CPUAdam(model.parameters(), weight_decay=0.1, adamw_mode=False)).adam_w_mode
    said = warnings_of(lambda: swap(opbuild.AdamW([{"params": model.parameters(), "optim_bits": 8}])))[1]
    assert "optim_bits is dropped" in said
    for kind in (opbuild.deepspeed.FusedAdam, opbuild.deepspeed.DeepSpeedCPUAdam):
        assert swap(kind(model.parameters(), weight_decay=0.1)).adam_w_mode
    assert not swap(opbuild.deepspeed.FusedAdam(model.parameters(), adam_w_mode=False)).adam_w_mode
    options = dict(master_weights=True, stochastic_rounding=True, amp_scaling=True, optim_bits=8)
    said = warnings_of(lambda: swap(opbuild.Adam(model.parameters(), **options)))[1]
    assert all(f"{name} is dropped" in said for name in options) and "max_grad_norm" not in said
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
    print("finished", flush=True)
    os._exit(0)  # gloo's threads can abort a normal exit
"""


@pytest.mark.long
def test_what_accelerate_drops_for_zero_offload_is_said(unoptimised):
    support.need_module("deepspeed")
    support.need_module("accelerate")
    alone = {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": support.free_port(),
    }
    assert "finished" in support.python(PREPARE, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", **alone).stdout
