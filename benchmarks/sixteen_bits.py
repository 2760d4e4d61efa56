"""Fine-tunes distilgpt2 wholly in bf16 and in fp16, with opbuild's AdamW and with torch's, both at their defaults.

python benchmarks/sixteen_bits.py [--steps N] [--chart FILE]

training.py has the text and the schedule. The rate is 2e-5, and fp16 has a loss scale but for one run. It fails if
any other of ours ends more than 1% above fp32's loss.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import statistics
import sys

import common
import torch
import training
from torch.utils._python_dispatch import TorchDispatchMode

import opbuild

REFERENCE, WINDOW = "torch AdamW, fp32", 50
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
LOSS_SCALE = 1024  # without one, small gradients underflow in fp16 before any optimizer sees them
UNSCALED = "opbuild.AdamW, fp16, no loss scale"
RUNS = {
    REFERENCE: (torch.optim.AdamW, torch.float32, {"color": "#999", "linewidth": 5}),
    "opbuild.AdamW, bf16": (opbuild.AdamW, torch.bfloat16, {"color": "#2a78b8"}),
    "opbuild.AdamW, fp16": (opbuild.AdamW, torch.float16, {"color": "#123f66", "linestyle": "--"}),
    UNSCALED: (opbuild.AdamW, torch.float16, {"color": "#123f66", "linestyle": ":"}),
    "torch AdamW, bf16": (torch.optim.AdamW, torch.bfloat16, {"color": "#d1602b"}),
    "torch AdamW, fp16": (torch.optim.AdamW, torch.float16, {"color": "#d1602b", "linestyle": "--"}),
}


class QuickProducts(TorchDispatchMode):
    """Sums each product of 16-bit matrices in fp32 and rounds it to 16 bits, as a GPU does.

    On a CPU with no 16-bit arithmetic, torch's own products make a step take 20 seconds.
    """

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function in PRODUCTS:
            return function(*(matrix.float() for matrix in arguments), **named or {}).to(arguments[0].dtype)
        return function(*arguments, **named or {})


def ending(losses: training.Losses) -> str:
    return f"{losses.held_out:.3f}" if math.isfinite(losses.held_out) else f"NaN at step {len(losses.training)}"


def draw(results: dict[str, training.Losses], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(9.5, 4), layout="constrained")
    for name, losses in results.items():
        ends = range(WINDOW, len(losses.training) + 1, 5)
        means = [statistics.mean(losses.training[end - WINDOW : end]) for end in ends]
        axes.plot(ends, means, label=f"{name}: {ending(losses)}", **RUNS[name][2])
    axes.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps", title="distilgpt2 at a rate of 2e-5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="final loss on held-out text", frameon=False, alignment="left", loc="outside right center")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--chart", metavar="FILE", nargs="+", default=[])
    arguments = parser.parse_args()
    task, results = dataclasses.replace(training.TASKS["distilgpt2"], lr=2e-5, steps=arguments.steps), {}
    for name, (kind, dtype, _) in RUNS.items():
        loss_scale = LOSS_SCALE if dtype == torch.float16 and name != UNSCALED else 1
        with QuickProducts():
            results[name] = training.train(task, kind, seed=0, dtype=dtype, loss_scale=loss_scale)
        print(name, ending(results[name]), file=sys.stderr)
    gaps = {name: losses.held_out / results[REFERENCE].held_out - 1 for name, losses in results.items()}
    rows = [[name, ending(results[name]), f"{gap:+.2%}" if math.isfinite(gap) else "-"] for name, gap in gaps.items()]
    common.print_table(["Optimizer and weights", "Final loss", "Against fp32"], rows)
    for path in arguments.chart:
        draw(results, path)
    sys.exit(not all(gap <= 0.01 for name, gap in gaps.items() if name.startswith("opbuild") and name != UNSCALED))


if __name__ == "__main__":
    main()
