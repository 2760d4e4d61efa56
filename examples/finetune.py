"""Fine-tunes distilgpt2 with opbuild, and checks that the loss follows torch's AdamW in fp32.

It uses FusedAdam on a GPU if torch finds one, and otherwise CPUAdam.

    pip install ".[examples]"
    python examples/finetune.py [--precision fp32 bf16 bf16-nearest bf16-master fp32-8bit bf16-8bit]

The text is Python's language reference, which comes with Python.
"""

from __future__ import annotations

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opbuild

MODEL = "distilbert/distilgpt2"
# The options, and how far the mean loss may be from the reference. Rounding to nearest is there to show its harm.
PRECISIONS: dict[str, tuple[dict[str, Any], float | None]] = {
    "fp32": ({}, 0.001),
    "bf16": ({"fp32_optimizer_states": False}, 0.05),
    "bf16-nearest": ({"fp32_optimizer_states": False, "stochastic_rounding": False}, None),
    "bf16-master": ({"master_weights": True}, 0.1),
    "fp32-8bit": ({"optim_bits": 8}, 0.01),
    "bf16-8bit": ({"optim_bits": 8}, 0.05),
}


def train(batches: torch.Tensor, dtype: torch.dtype, make_optimizer: Any, **options: Any) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(batches.device, dtype)
    model.eval()  # no dropout, so that runs compare
    optimizer = make_optimizer(model.parameters(), lr=3e-5, weight_decay=0.01, **options)
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["fp32"])
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not torch.version.hip
    op, optimizer = ("fused_adam", opbuild.FusedAdam) if on_gpu else ("cpu_adam", opbuild.CPUAdam)
    info = opbuild.load(op).info
    print(f"{op}: target {info.target}, origin {info.origin}", flush=True)

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    starts = torch.randint(len(tokens) - 64, (arguments.steps, 4, 1), generator=torch.Generator().manual_seed(0))
    batches = tokens[starts + torch.arange(64)].to("cuda" if on_gpu else "cpu")

    runs = {"torch AdamW": train(batches, torch.float32, torch.optim.AdamW)}
    for name in arguments.precision:
        dtype = torch.float32 if name.startswith("fp32") else torch.bfloat16
        runs[name] = train(batches, dtype, optimizer, **PRECISIONS[name][0])
    print("step", *(f"{name:>16}" for name in runs))
    for step in range(0, arguments.steps, max(1, arguments.steps // 10)):
        print(f"{step:4}", *(f"{losses[step]:16.4f}" for losses in runs.values()))

    failed = False
    for name in arguments.precision:
        gap = (torch.tensor(runs[name]) - torch.tensor(runs["torch AdamW"])).abs().mean().item()
        allowed = PRECISIONS[name][1]
        failed = failed or (allowed is not None and not gap <= allowed)
        print(f"{name}: mean distance from torch's loss {gap:.6f}" + (f" (at most {allowed})" if allowed else ""))
    sys.exit(failed)


if __name__ == "__main__":
    main()
