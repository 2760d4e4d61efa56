"""Offers FusedAdam, which has the interface of DeepSpeed's FusedAdam and runs the kernel of each parameter's device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbuild.optim.base import closure_loss
from opbuild.optim.deepspeed_style import DeepSpeedStyleAdam
from opbuild.optim.kernels.hyperparameters import boolean

# Older schedulers replace a rate's tensor, or let it share memory with the initial rate, which changes the schedule.
_SCHEDULERS_TAKE_TENSORS = hasattr(torch.optim.lr_scheduler, "_update_param_group_val")


class FusedAdam(DeepSpeedStyleAdam):
    """An Adam or AdamW optimizer for CUDA and CPU tensors, with the arguments of DeepSpeed's FusedAdam.

        optimizer = opbuild.FusedAdam(model.parameters(), lr=1e-4, weight_decay=0.01)

    Each parameter is stepped on its own device. Making the optimizer loads the kernels, and builds them on first use,
    which needs a C++ compiler but no CUDA toolkit. If the build fails it raises OpBuildError.

    lr, betas, eps, weight_decay: as in torch.optim.AdamW, but the decay is 0 by default.
    adam_w_mode: True decays the weights as AdamW does, and False adds the decay to the gradient as Adam does.
    bias_correction: False leaves out Adam's correction of the first steps.
    amsgrad: must be False.
    set_grad_none: whether a bare `zero_grad()` sets the gradients to None.
    fp32_optimizer_states: keep the moments in fp32. By default they are fp32 for fp16 parameters and with
        `master_weights`, and else have the parameter's dtype.
    capturable: let a CUDA graph capture the step. As in apex, each group's `lr` becomes a tensor on its GPU, so that a
        scheduler still acts on the replays. That needs a torch whose schedulers write tensors in place.

    torch's and apex's other arguments are taken where they change no result, such as `fused=True`.

    opbuild's own options, from `max_grad_norm` to `offload`, are as in opbuild.Adam, whose help describes them.

    Parameters and gradients may be fp32, bf16 or fp16, in any layout, and may be DTensors. A step that is refused
    changes nothing. `load_state_dict` also takes the checkpoints of torch's and DeepSpeed's Adams.
    """

    _PICKLED = (*DeepSpeedStyleAdam._PICKLED, "set_grad_none")

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        fp32_optimizer_states: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        amp_scaling: bool = False,
        optim_bits: int = 32,
        offload: bool = False,
        capturable: bool = False,
        **foreign: Any,
    ) -> None:
        self.set_grad_none = boolean("set_grad_none", set_grad_none)
        super().__init__(params, locals(), adamw=adam_w_mode)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if self._is_capturable(group) and _SCHEDULERS_TAKE_TENSORS and not isinstance(group["lr"], Tensor):
            gpus = [param.device for param in group["params"] if param.is_cuda]
            if gpus:
                group["lr"] = torch.full((), group["lr"], dtype=torch.float64, device=gpus[0])  # keeps every bit

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint whose counts and rates are plain numbers, as DeepSpeed's FusedAdam needs them."""
        saved = super().state_dict()
        for key, state in saved["state"].items():
            if isinstance(state, dict) and isinstance(count := state.get("step"), Tensor) and count.is_cuda:
                saved["state"][key] = {**state, "step": int(count)}
        for group in filter(self._is_capturable, saved["param_groups"]):
            group.update({name: float(group[name]) for name in ("lr", "initial_lr") if name in group})
        return saved

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *unused: None, **foreign: Any) -> Any:
        """Update every parameter that has a gradient, on torch's current stream of its device."""
        self._check_step_arguments(foreign, unused)
        loss = closure_loss(closure)
        self._update()
        return loss
