"""Reads the states and groups in a checkpoint of bitsandbytes' Adam and AdamW, with 8 or 32 bits, paged or not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_WRAPPED = "__bnb_optimizer_quant_state__"  # newer releases keep a state's tensors under this key
_BLOCKS = (256, 2048)  # elements that share a scale: today, and before release 0.44
_KEYS = ("state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2")
_UNUSED_IN_GROUPS = ("alpha", "t_alpha", "t_beta3")


def is_theirs(state: Mapping[str, Any]) -> bool:
    return "state1" in state or _WRAPPED in state


def converted_group(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved group with torch's keys. bitsandbytes decouples the weight decay, even in its Adam."""
    group = {name: value for name, value in saved.items() if name not in _UNUSED_IN_GROUPS}
    return group | {"decoupled_weight_decay": True} if saved.get("weight_decay") else group


def _moment(state: Mapping[str, Any], number: int, param: Tensor) -> Tensor | None:
    """Return exp_avg (1) or exp_avg_sq (2) in fp32, or None if the state is not in a form that Adam has."""
    stored, values, scales = (state.get(f"{name}{number}") for name in ("state", "qmap", "absmax"))
    if not isinstance(stored, Tensor) or stored.shape != param.shape or not stored.is_contiguous():
        return None
    if stored.dtype == torch.float32:
        return stored.clone()  # a paged tensor does not own its memory
    if stored.dtype != torch.uint8 or not isinstance(values, Tensor) or not isinstance(scales, Tensor):
        return None
    block = next((size for size in _BLOCKS if scales.shape == (-(-stored.numel() // size),)), None)
    if block is None or values.shape != (256,):
        return None
    codes = torch.nn.functional.pad(stored.to(param.device).view(-1), (0, -stored.numel() % block))
    decoded = values.to(param.device, torch.float32).index_select(0, codes.int()).view(-1, block)
    return decoded.mul_(scales.to(param.device)[:, None]).view(-1)[: stored.numel()].view(param.shape)


def decoded(where: str, saved: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """Return the state with fp32 moments under torch's keys, or raise ValueError."""
    state = {**saved, **saved.get(_WRAPPED, {})}
    exp_avg, exp_avg_sq = (_moment(state, number, param) for number in (1, 2))
    if exp_avg is None or exp_avg_sq is None or "unorm_vec" in state:
        raise ValueError(
            f"{where}: this state of bitsandbytes is not that of its blockwise or 32-bit Adam for a contiguous "
            f"parameter of shape {tuple(param.shape)}. Keep that library's optimizer for this run, or resume with the "
            "weights alone and warm the learning rate up again."
        )
    others = {name: value for name, value in state.items() if name not in (*_KEYS, _WRAPPED)}
    return others | {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
