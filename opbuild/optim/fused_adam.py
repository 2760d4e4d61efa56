"""FusedAdam: DeepSpeed's FusedAdam's interface, on the kernel of each parameter's device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opbuild.kernels.hyperparameters import switch
from opbuild.optim.base import AdamBase, closure_loss


class FusedAdam(AdamBase):
    """Adam and AdamW for CUDA and CPU tensors. docs/optimizers.md describes the keyword-only options."""

    _PICKLED = (*AdamBase._PICKLED, "set_grad_none")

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
        stochastic_rounding: bool = False,
        seed: int | None = None,
        amp_scaling: bool = False,
    ) -> None:
        self.set_grad_none = switch("set_grad_none", set_grad_none)
        super().__init__(
            params,
            dict(
                lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction, amsgrad=amsgrad
            ),
            adamw=adam_w_mode,
            fp32_optimizer_states=master_weights if fp32_optimizer_states is None else fp32_optimizer_states,
            max_grad_norm=max_grad_norm,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            amp_scaling=amp_scaling,
        )
        # A build that cannot succeed should fail now, and not after the first backward pass.
        for device in {p.get_device() for group in self.param_groups for p in group["params"] if p.is_cpu or p.is_cuda}:
            self._kernel(device)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, on torch's current stream of its device."""
        loss = closure_loss(closure)
        self._update()
        return loss
