"""Brings a saved state, ours, torch's or DeepSpeed's, into the form that the optimizers keep."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import logger
from opbuild.kernels.hyperparameters import whole_number
from opbuild.optim.sharding import is_sharded

# These choose among torch's implementations, and mean nothing here. opbuild.Adam's groups have them as torch's do.
# In the other classes they would mislead torch on the way back.
_IMPLEMENTATIONS = ("foreach", "fused")
_NEVER_LOADED = ("capturable", "differentiable")


@dataclass(frozen=True)
class Uncast:
    """Carries a state past torch's load_state_dict, which would round fp32 moments to the parameter's dtype."""

    state: dict[str, Any]


def _counts_in_group(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether the group's `step` is that of DeepSpeed's or apex's FusedAdam, and not a key of the user's own."""
    is_torchs = "maximize" in saved and "bias_correction" not in saved
    return "step" in saved and "step" not in current and not is_torchs


def converted_group(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint does not say stays as constructed: DeepSpeed, for one, saves no AdamW mode."""
    left_out = [*_NEVER_LOADED, *(name for name in _IMPLEMENTATIONS if name not in current)]
    if _counts_in_group(saved, current):
        left_out.append("step")
    return {**current, **{name: value for name, value in saved.items() if name not in left_out}}


def step_counts(saved: Mapping[str, Any], current: Mapping[str, Any], states: Mapping[int, Any]) -> dict[int, int]:
    """The true count of each state in a group, by position.

    DeepSpeed's FusedAdam, known by the `step` in its groups, advances only the count of the last parameter with a
    gradient, once for each dtype present. Older releases and apex count in the group alone.
    """
    counts = {i: whole_number("step", state.get("step", saved.get("step")), 0) for i, state in states.items()}
    if not _counts_in_group(saved, current) or len(set(counts.values())) <= 1:
        return counts
    # If it had itself resumed from true counts, the untouched ones show where it began.
    resumed = "decoupled_weight_decay" in saved or "amsgrad" in saved
    if resumed:
        start = statistics.median_low(counts.values())
    else:
        start = min(whole_number("step", saved["step"], 0), *counts.values())
    advanced = {i: count - start for i, count in counts.items() if count > start}
    kinds = len({current["params"][i].dtype for i in counts})
    if not advanced:
        return counts
    gained = max(1, round(sum(advanced.values()) / kinds))
    repaired = {i: min(count, start) + gained for i, count in counts.items()}
    before, after = (sorted(set(each.values())) for each in (counts, repaired))
    text = f"DeepSpeed's FusedAdam saved step counts of {before}; they are now {after}"
    if list(advanced) == [max(counts)] and kinds == 1:
        logger.info(text)  # the very count that DeepSpeed used for every parameter
    else:
        why = "the group mixes dtypes" if kinds > 1 else "gradients came and went"
        warnings.warn(f"{text}. That is a guess, because {why}; it affects the bias correction only.", stacklevel=2)
    return repaired


def _has_underflowed(state: Mapping[str, Any]) -> bool:
    """In this rank's shard, so that no rank waits for another."""
    first, second = (t.to_local() if is_sharded(t) else t for t in (state["exp_avg"], state["exp_avg_sq"]))
    return not first.is_meta and bool(((second == 0) & (first != 0)).any())


def converted_state(
    where: str, saved: Mapping[str, Any], step: int | Tensor, param: Tensor, moments: torch.dtype, master: bool
) -> dict[str, Any]:
    state = {**saved, "step": step}
    wanted = {"exp_avg": moments, "exp_avg_sq": moments}
    if "master_param" in state and master:
        wanted["master_param"] = torch.float32
    elif state.pop("master_param", None) is not None:
        warnings.warn("The checkpoint's fp32 master weights are dropped: they need master_weights=True.", stacklevel=2)
    for name, dtype in wanted.items():
        tensor = state.get(name)
        if not isinstance(tensor, Tensor) or tensor.shape != param.shape:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else tensor
            raise ValueError(f"{where}: the checkpoint's {name} should have shape {tuple(param.shape)}; got {found}")
        if tensor.dtype != dtype and dtype != torch.float32:
            text = f"The checkpoint's moments are rounded to {dtype}; fp32_optimizer_states=True keeps them whole."
            warnings.warn(text, stacklevel=2)
        tensor = tensor.to(param.device, dtype)
        if type(tensor) is Tensor and tensor.stride() != param.stride():  # or every step would copy it
            tensor = torch.empty_like(param, dtype=dtype).copy_(tensor)
        state[name] = tensor
    if saved["exp_avg_sq"].dtype == torch.float16 and _has_underflowed(state):
        warnings.warn(
            "The checkpoint's fp16 exp_avg_sq has underflowed to zero where exp_avg has not, so the next steps may be "
            "far too large. Warm the learning rate up again, or resume without the optimizer's state.",
            stacklevel=2,
        )
    return state
