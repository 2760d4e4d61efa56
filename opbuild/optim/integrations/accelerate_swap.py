"""Guards the swap in which Accelerate replaces one of our optimizers by DeepSpeed's, as it does for ZeRO offload.

Accelerate builds the replacement from the old optimizer's `defaults` and `param_groups`, and calls none of its
methods. The read of `defaults` is therefore the only moment at which opbuild can detect the swap.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch

_SWAPPING_FUNCTION = "map_pytorch_optim_to_deepspeed"
_IN_DEEPSPEED = {
    "max_grad_norm": 'set "gradient_clipping" in the DeepSpeed config',
    "master_weights": 'DeepSpeed keeps fp32 weights itself once "bf16" or "fp16" is enabled in its config',
    "stochastic_rounding": 'enable "bf16" in the DeepSpeed config, which keeps fp32 weights and needs no noise',
    "amp_scaling": 'enable "fp16" in the DeepSpeed config, which scales the loss itself',
}
_SWAP = "For ZeRO offload, Accelerate replaces opbuild's {} by DeepSpeed's DeepSpeedCPUAdam"


def _check_swap(optimizer: Any) -> None:
    """Raise if the replacement would train differently, and warn of each opbuild option that it drops."""
    swap, groups = _SWAP.format(type(optimizer).__name__), optimizer.param_groups
    if any(group.get("maximize") for group in groups):
        raise NotImplementedError(f"{swap}, which would ignore maximize=True. Negate the loss instead.")
    if any(group.get("amsgrad") for group in groups):
        raise NotImplementedError(f"{swap}, which has no amsgrad. Leave that option out.")
    becomes_adamw = isinstance(optimizer, torch.optim.AdamW)
    if any(group["weight_decay"] and group["decoupled_weight_decay"] != becomes_adamw for group in groups):
        kind, kept_by = ("AdamW", "opbuild.Adam") if becomes_adamw else ("Adam", "opbuild.AdamW")
        raise NotImplementedError(
            f"{swap}, which would decay the weights as {kind} does. To keep your kind of decay, use {kept_by} with the "
            'same weight_decay, or an "optimizer" section in the DeepSpeed config.'
        )

    def values_of(name: str) -> list[Any]:
        return [group.get(name, getattr(optimizer, name)) for group in groups]

    lost = [f"{name} is dropped: {fix}" for name, fix in _IN_DEEPSPEED.items() if any(values_of(name))]
    if 8 in values_of("optim_bits"):
        lost.append("optim_bits is dropped: to keep it, give the optimizer to deepspeed.initialize yourself")
    if lost:
        warnings.warn(f"{swap}. So {'; and '.join(lost)}.", stacklevel=3)


class WatchedDefaults:
    """A descriptor for an optimizer's `defaults` that checks the swap whenever Accelerate is the reader."""

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        if "defaults" not in vars(optimizer):
            raise AttributeError("defaults")  # Lightning's wrapper then forwards to the optimizer inside it
        if sys._getframe(1).f_code.co_name == _SWAPPING_FUNCTION:
            _check_swap(optimizer)
        return vars(optimizer)["defaults"]

    def __set__(self, optimizer: Any, defaults: dict[str, Any]) -> None:
        vars(optimizer)["defaults"] = defaults


def decay_mode_to_keep() -> dict[str, bool]:
    """Return the replaced optimizer's `adamw_mode` as a keyword argument, or {} if no swap is in progress.

    Call this directly from DeepSpeedCPUAdam's constructor. Accelerate sees decoupled decay only in torch's AdamW.
    """
    caller = sys._getframe(2)
    if caller.f_code.co_name != _SWAPPING_FUNCTION:
        return {}
    replaced = caller.f_locals["optimizer"]
    is_decoupled = getattr(replaced, "adam_w_mode", replaced.param_groups[0].get("decoupled_weight_decay"))
    return {} if is_decoupled is None else {"adamw_mode": bool(is_decoupled)}
