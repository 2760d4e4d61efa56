"""Trains two models with fp32 moments, with ours in 8 bits and with bitsandbytes', and compares the final losses.

python benchmarks/training.py [--only scratch|distilgpt2] [--seeds 3] [--steps N]

The text is Python's language reference. The loss is that on a tenth of it, which is held out.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import common
import peers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

MODEL, CONTEXT = "distilbert/distilgpt2", 64
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
CONTESTANTS = (peers.WIDE, peers.OURS, peers.BITSANDBYTES)


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its training."""

    model: Callable[[], Any]
    tokens: Callable[[], list[int]]
    lr: float
    steps: int
    batch: int


TASKS = {
    "scratch": Task(
        lambda: AutoModelForCausalLM.from_config(
            GPT2Config(vocab_size=256, n_positions=CONTEXT, n_embd=64, n_layer=2, n_head=4)
        ),
        lambda: list(TEXT.encode()),
        lr=1e-3,
        steps=1000,
        batch=16,
    ),
    "distilgpt2": Task(
        lambda: AutoModelForCausalLM.from_pretrained(MODEL),
        lambda: AutoTokenizer.from_pretrained(MODEL)(TEXT, verbose=False).input_ids,
        lr=5e-5,
        steps=300,
        batch=1,
    ),
}


class Losses(NamedTuple):
    """The loss of each step, and at the end that on the held-out text."""

    training: list[float]
    held_out: float


def train(
    task: Task, make_optimizer: Callable[..., Any], seed: int, dtype: torch.dtype = torch.float32, loss_scale: float = 1
) -> Losses:
    """The rate rises for a tenth of the steps, and then falls in a straight line to zero.

    Adam's step does not change when the gradients and eps are scaled alike, so the gradients need no unscaling.
    """
    passages = torch.tensor(task.tokens()).unfold(0, CONTEXT, CONTEXT)
    is_held_out = torch.arange(len(passages)) % 10 == 0
    training, held_out = passages[~is_held_out], passages[is_held_out]
    torch.manual_seed(seed)
    model, steps, losses = task.model().to(dtype).eval(), task.steps, []  # no dropout, so that runs compare
    optimizer = make_optimizer(model.parameters(), lr=task.lr, weight_decay=0.01, eps=1e-8 * loss_scale)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1) / steps, 1 - n / steps))
    for chosen in torch.randint(len(training), (steps, task.batch)):
        loss = model(training[chosen], labels=training[chosen]).loss
        losses.append(loss.item())
        if not loss.isfinite():
            return Losses(losses, loss.item())
        (loss * loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        total = sum(model(part, labels=part).loss.item() * len(part) for part in held_out.split(8))
    return Losses(losses, total / len(held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    arguments, rows = parser.parse_args(), []
    for name in [arguments.only] if arguments.only else TASKS:
        task, gaps = dataclasses.replace(TASKS[name], steps=arguments.steps or TASKS[name].steps), []
        for seed in range(arguments.seeds):
            wide, *others = (train(task, functools.partial(peers.adamw, who), seed).held_out for who in CONTESTANTS)
            gaps.append([other / wide - 1 for other in others])
            rows.append([f"{name}, seed {seed}", f"{wide:.4f}", *(f"{gap:+.3%}" for gap in gaps[-1])])
            print(rows[-1], file=sys.stderr)
        means = (statistics.mean(map(abs, column)) for column in zip(*gaps, strict=True))
        rows.append([f"{name}, mean distance", "", *(f"{mean:.3%}" for mean in means)])
    common.print_table(["Final loss", *CONTESTANTS], rows)


if __name__ == "__main__":
    main()
