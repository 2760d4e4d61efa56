"""Run on two ranks: a Hugging Face Trainer with a ZeRO-Offload config and one added import."""

import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import opbuild.deepspeed

TOKENS = torch.arange(16) % 7
LABELS = torch.cat([torch.tensor([-100]), TOKENS[1:]])  # or the Trainer divides by one label too many


def model():
    torch.manual_seed(0)
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, n_positions=16, **dropout))


network, expected = model(), []
optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, eps=1e-4, weight_decay=0.0)
for _ in range(8):
    loss = network(TOKENS[None], labels=LABELS[None]).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    expected.append(loss.item())

config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "weight_decay": "auto"}},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 4096,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    },
}
arguments = TrainingArguments(
    sys.argv[1],
    deepspeed=config,
    max_steps=8,
    per_device_train_batch_size=1,
    learning_rate=0.01,
    adam_epsilon=1e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    dataloader_pin_memory=False,
)
trainer = Trainer(model(), arguments, train_dataset=[{"input_ids": TOKENS, "labels": LABELS}] * 16)
trainer.train()
inner = trainer.model_wrapped.basic_optimizer
assert trainer.model_wrapped.world_size == 2
assert type(inner) is opbuild.deepspeed.DeepSpeedCPUAdam
assert inner.ds_opt_adam.info == opbuild.load("cpu_adam").info
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
torch.distributed.barrier()
print("finished", flush=True)
os._exit(0)  # gloo's threads can abort a normal exit
