"""The AdamWs that the benchmarks of 8-bit moments compare. Install `.[peers]` for the last two."""

from __future__ import annotations

from typing import Any

import common  # noqa: F401  # puts the checkout on the path

import opbuild

WIDE, OURS, BITSANDBYTES, TORCHAO = "fp32 moments", "optim_bits=8", "bitsandbytes", "torchao"


def adamw(name: str, params: Any, **hyper: Any) -> Any:
    if name == WIDE:
        return opbuild.AdamW(params, fp32_optimizer_states=True, **hyper)
    if name == OURS:
        return opbuild.AdamW(params, optim_bits=8, **hyper)
    if name == BITSANDBYTES:
        from bitsandbytes.optim import AdamW8bit
    else:
        from torchao.optim import AdamW8bit
    return AdamW8bit(params, **hyper)
