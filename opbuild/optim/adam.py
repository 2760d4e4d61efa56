"""Offers Adam and AdamW, which have torch's interface and run the kernel of each parameter's device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opbuild.optim.base import AdamBase, closure_loss

_TORCH_ARGUMENTS = (
    *("params", "lr", "betas", "eps", "weight_decay", "amsgrad"),
    *("foreach", "maximize", "capturable", "differentiable", "fused", "decoupled_weight_decay"),
)


# Both classes also derive from torch's. torch's constructor then checks the arguments and makes the groups, and
# libraries that tell AdamW from Adam by isinstance, as Accelerate does, get the right answer.
class Adam(AdamBase, torch.optim.Adam):
    """An Adam optimizer on opbuild's kernels, with torch.optim.Adam's arguments, defaults, group keys and state.

        optimizer = opbuild.Adam(model.parameters(), lr=1e-4)

    Each parameter is stepped on its own device. Making the optimizer loads the kernels, and builds them on first use,
    which needs a C++ compiler but no CUDA toolkit. If the build fails it raises OpBuildError.

    The kernels take fp32, bf16 and fp16 parameters in any layout, DTensors too. Other parameters, and groups with
    `amsgrad` or `differentiable`, fall back to torch's own step, and a warning is logged once. As in torch,
    `capturable=True` lets a CUDA graph capture the step, and `fused=True` takes over from a GradScaler.

    opbuild's own options follow. An option raises ValueError if a parameter's fallback to torch would ignore it.

    fp32_optimizer_states: keep the moments in fp32. By default they are fp32 for fp16 parameters and with
        `master_weights`, and else have the parameter's dtype.
    stochastic_rounding: round 16-bit weights that have no master, and bf16 moments, at random, so that small steps
        are not lost. This is on unless you pass False. `seed` chooses the noise, which is the same on every replica.
    master_weights: keep an fp32 copy of each 16-bit parameter in its state, and update the copy.
    optim_bits: 8 keeps both moments in 2.125 bytes an element, for each parameter of 4,096 elements or more.
        `fp32_optimizer_states` then applies to the smaller parameters, which have fp32 moments by default.
    offload: keep the state of CUDA parameters in page-locked host memory. The GPU steps it there, to the same bits.

    A parameter group may set each of these five options for itself. The next two apply to the whole optimizer:

    max_grad_norm: clip the gradients to this global L2 norm as they are read, leaving `.grad` as it is. After a step,
        `grad_norm` holds the norm before clipping.
    amp_scaling: take the unscaling, and the skipping of overflows, over from torch.amp.GradScaler, and leave
        `.grad` scaled.
    """

    _LIKE_TORCH = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        fp32_optimizer_states: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        amp_scaling: bool = False,
        optim_bits: int = 32,
        offload: bool = False,
    ) -> None:
        self._init_from(locals())

    def _init_from(self, arguments: Mapping[str, Any]) -> None:
        """Do the work of Adam's or AdamW's constructor, given that constructor's arguments by name."""
        self._take_options(arguments)
        torch.optim.Adam.__init__(self, **{name: arguments[name] for name in _TORCH_ARGUMENTS})
        if self._seed is not None:  # torch's groups lack this key, so add it only when the user passes a seed
            for group in (self.defaults, *self.param_groups):
                group.setdefault("rounding_seed", self._seed)
        self._load_kernels()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, on torch's current stream of its device."""
        loss = closure_loss(closure)
        self._update()
        return loss


class AdamW(Adam, torch.optim.AdamW):
    """An AdamW optimizer on opbuild's kernels, with torch.optim.AdamW's arguments, defaults, group keys and state.

        optimizer = opbuild.AdamW(model.parameters(), lr=1e-4)

    Its weight decay is decoupled from the gradient, and 0.01 by default. All else is as in opbuild.Adam, whose help
    describes opbuild's own options.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        fp32_optimizer_states: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        amp_scaling: bool = False,
        optim_bits: int = 32,
        offload: bool = False,
    ) -> None:
        self._init_from({**locals(), "decoupled_weight_decay": True})
