"""Loads the op, and tells torch its gradient and the shape of its result."""

from typing import Any

import torch

from shipped_op import Builder

cube = Builder().load().cube


@torch.library.register_fake("shipped_op::cube")
def _result_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def _keep_input(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, of_result: torch.Tensor) -> torch.Tensor:
    [x] = ctx.saved_tensors
    return 3 * x * x * of_result


torch.library.register_autograd("shipped_op::cube", _gradient, setup_context=_keep_input)
