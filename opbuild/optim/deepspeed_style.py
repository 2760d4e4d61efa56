"""Holds what CPUAdam and FusedAdam share: DeepSpeed's group keys, and the checks of torch's and apex's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opbuild.optim.base import AdamBase
from opbuild.optim.kernels.hyperparameters import boolean

_GROUP_KEYS = ("lr", "betas", "eps", "weight_decay", "bias_correction", "amsgrad")
# `step` takes these through **, as torch's GradScaler changes its protocol if the signature names `grad_scaler`.
_APEX_STEP_ARGUMENTS = ("grads", "output_params", "scale", "grad_norms", "grad_scaler")


class DeepSpeedStyleAdam(AdamBase):
    """An optimizer whose groups have `bias_correction`, and whose step counts are ints, unless a GPU keeps them."""

    _REFUSED: tuple[str, ...] = ("maximize", "amsgrad", "differentiable")

    def __init__(self, params: Any, arguments: Mapping[str, Any], *, adamw: bool) -> None:
        """Set the optimizer up, given all the arguments of the subclass's constructor by name."""
        self._take_options(arguments)
        defaults = {name: arguments[name] for name in _GROUP_KEYS}
        # Store the mode under torch's key, so that the mode survives a checkpoint to or from torch's classes.
        defaults["decoupled_weight_decay"] = boolean("the AdamW mode", adamw)
        # Add this key only on request: torch.distributed.checkpoint refuses a checkpoint that lacks any group key.
        if self.stochastic_rounding or self._seed is not None:
            defaults["rounding_seed"] = self._seed or 0
        if boolean("capturable", arguments.get("capturable", False)):
            defaults["capturable"] = True
        for name, value in arguments["foreign"].items():
            self._check_foreign(name, value, adamw=adamw)
        self._checked(defaults)
        super().__init__(params, defaults)
        self._load_kernels()

    def _check_foreign(self, name: str, value: Any, *, adamw: bool) -> None:
        """Accept a constructor argument of torch's or apex's Adam if ignoring it changes no result, and else raise."""
        kind = type(self).__name__
        if name in ("foreach", "fused"):  # these two only choose among torch's implementations
            boolean(name, value or False)
        elif name in ("maximize", "capturable", "differentiable"):
            if boolean(name, value):
                raise self._refuse(name)
        elif name in ("decoupled_weight_decay", "adam_w_mode"):
            if boolean(name, value) != adamw:
                fix = "set adamw_mode for CPUAdam, and adam_w_mode for FusedAdam"
                raise ValueError(f"{name}={value} differs from the AdamW mode of this {kind}; {fix}")
        elif name == "set_grad_none":
            if not boolean(name, value):
                raise ValueError(f"{kind} does not support set_grad_none=False; call zero_grad(set_to_none=False)")
        else:
            raise TypeError(f"{kind}() has no argument {name!r}")

    def _check_step_arguments(self, named: Mapping[str, Any], by_position: Sequence[Any] = ()) -> None:
        """Accept the extra arguments of apex's `step` if they are None, and else raise."""
        if not named and not by_position:
            return
        if len(by_position) > len(_APEX_STEP_ARGUMENTS):
            raise TypeError("step() got too many arguments")
        for name, value in (*zip(_APEX_STEP_ARGUMENTS, by_position, strict=False), *named.items()):
            if name not in _APEX_STEP_ARGUMENTS:
                raise TypeError(f"step() has no argument {name!r}")
            if value is not None:
                fix = "step() reads each `.grad`; with a GradScaler, call scaler.step(optimizer)"
                raise NotImplementedError(f"{type(self).__name__} takes only None for {name}: {fix}")
