"""Run on two ranks: a DeepSpeed offload job that also builds two ops of its own through torch's functions."""

import os
from pathlib import Path

import deepspeed
import torch
from torch.utils.cpp_extension import load, load_inline

native = load("native", [str(Path(__file__).with_name("native.cpp"))], extra_cflags=["-march=native"])
inline = load_inline("inline_op", Path(__file__).with_name("inline.txt").read_text(), no_implicit_headers=True)
assert (native.number, inline.number) == (1, 2)

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(8, 8)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
before = model.weight.detach().clone()
engine.backward(engine(torch.ones(4, 8)).sum())
engine.step()
torch.testing.assert_close(model.weight, before - 0.01, atol=1e-3, rtol=0)
torch.distributed.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
