"""Takes over from a torch.amp.GradScaler, which sets `found_inf` and `grad_scale` on the optimizer before its step."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import sharding


class LossScaling(NamedTuple):
    """What the scaler has left for one step. It leaves no loss scale if it has unscaled the gradients itself."""

    overflow: Any = None
    loss_scale: Tensor | None = None

    @classmethod
    def set_on(cls, optimizer: torch.optim.Optimizer) -> LossScaling:
        return cls(getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None))

    @property
    def is_on_gpu(self) -> bool:
        return isinstance(self.overflow, Tensor) and self.overflow.is_cuda

    def read(self, scale: float) -> tuple[bool, float]:
        """Return whether to skip the step, and `scale` divided by the loss scale. This waits for a GPU."""
        return bool(self.overflow), scale if self.loss_scale is None else scale / float(self.loss_scale)

    def unscale_gradients(self, params: Iterable[Tensor]) -> None:
        """Leave each `.grad` unscaled, as torch's step does with fused=True. This is the GradScaler's own pass."""
        if self.loss_scale is None:
            return
        alike = collections.defaultdict(list)
        for param in dict.fromkeys(params):
            if param.grad is not None:
                alike[param.grad.device, param.grad.dtype].append(sharding.shard_of(param.grad.detach()))
        inverse = self.loss_scale.double().reciprocal().float()
        for (device, _), grads in alike.items():
            unused = torch.zeros((), dtype=torch.float32, device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(grads, unused, inverse.to(device))


NO_SCALER = LossScaling()
