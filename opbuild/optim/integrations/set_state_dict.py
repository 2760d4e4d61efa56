"""Mends what torch.distributed.checkpoint's set_state_dict hands to `load_state_dict`.

torch takes the optimizer's own state as a template. It loads, shards and broadcasts only the entries that the template
has, and leaves the template's own values where the checkpoint has none. So if the checkpoint and the optimizer differ
in `optim_bits`, in `amsgrad` or in having a seed, a rank would resume from zero moments, or with settings that differ
from the other ranks' settings.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import coded_state, sharding
from opbuild.optim.integrations import wrappers
from opbuild.optim.state_options import State

_MODULE = "torch.distributed.checkpoint.state_dict"
_LOADERS = ("set_state_dict", "set_optimizer_state_dict")
_UNFILLED = object()

_SAMPLED = 4  # how many elements a fingerprint copies along each dimension


class Fingerprint(NamedTuple):
    """A summary of a state's first moment and step count, which later shows whether a load has overwritten them."""

    identity: int
    version: int
    sample: Tensor  # shows writes that leave the version unchanged, such as a distributed receive
    steps: float


Fingerprints = dict[int, Fingerprint]  # by the parameter's id


def is_making_a_template() -> bool:
    """Return whether torch is running a dummy step to create the state, as it does on ranks without a state."""
    return any(wrappers.callers_in(_MODULE))


def _loading_call() -> Mapping[str, Any] | None:
    """Return the arguments of the set_state_dict or set_optimizer_state_dict call on this stack, or None."""
    return next((frame.f_locals for frame in wrappers.callers_in(_MODULE) if frame.f_code.co_name in _LOADERS), None)


def _states_in(checkpoint: Mapping[str, Any]) -> Mapping[Any, State]:
    """Return the states by their parameters' names, also from a checkpoint that torch has flattened."""
    if "state" in checkpoint:
        nested: Mapping[Any, State] = checkpoint["state"]
        return nested
    states: dict[str, State] = collections.defaultdict(dict)
    for key, value in checkpoint.items():
        if key.startswith("state."):
            param, _, name = key.removeprefix("state.").rpartition(".")
            states[param][name] = value
    return states


def _placeholders(entries: Iterable[Mapping[str, Any]]) -> dict[str, object]:
    """Return a placeholder for each key that has an int or a float in any of these states or groups."""
    return {name: _UNFILLED for each in entries for name, value in each.items() if isinstance(value, (int, float))}


def as_template(own: dict[str, Any]) -> dict[str, Any]:
    """Return `own`, an optimizer's `state_dict`. During a load by torch, add placeholders for the saved numbers.

    torch raises a bare KeyError for a saved number that its template lacks, such as `code_version`.
    """
    if not (call := _loading_call()):
        return own
    in_states = _placeholders(_states_in(call["optim_state_dict"]).values())
    in_groups = _placeholders(call["optim_state_dict"].get("param_groups", ()))
    states = {key: in_states | state for key, state in own["state"].items()}
    return {"state": states, "param_groups": [in_groups | group for group in own["param_groups"]]}


def _from_rank_0(value: Any) -> Any:
    on_the_cpu = torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, value)
    torch.distributed.broadcast_object_list(box := [on_the_cpu], src=0)
    return box[0]


def _sharded_like(param: Any, name: str, value: Any) -> Any:
    """Shard a state's tensor to match the parameter. Every rank has a full copy, so no communication is needed."""
    if not sharding.is_sharded(param) or type(value) is not Tensor or not value.dim():
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = sharding.placements_on_dim_0(param) if name == "moment_scales" else sharding.placements_of(param)
    return distribute_tensor(value.detach(), param.device_mesh, placements, src_data_rank=None).clone()


def completed(
    saved: dict[str, Any], params: Sequence[Tensor], template: Mapping[Any, State], fingerprints: Fingerprints
) -> dict[str, Any]:
    """Return `saved` with exactly the checkpoint's entries. Outside torch's set_state_dict, return it unchanged.

    With `broadcast_from_rank0` every rank is in this call, so rank 0 can send the entries that torch left out.
    """
    if not (call := _loading_call()):
        return saved
    shared = _from_rank_0 if getattr(call["options"], "broadcast_from_rank0", False) else lambda value: value
    given = _states_in(call["optim_state_dict"])
    if wrappers.has_fsdp1(params):  # FSDP1 sends every entry itself
        if shared(any(map(coded_state.is_coded, given.values()))):
            raise ValueError("FSDP1 cannot shard a checkpoint with optim_bits=8; expand it in one process first")
        return saved
    groups = [{name: value for name, value in each.items() if value is not _UNFILLED} for each in saved["param_groups"]]
    groups, names_by_key = shared((groups, {key: list(given.get(key, ())) for key in saved["state"]}))
    states = {}
    for key, param in zip((key for group in groups for key in group["params"]), params, strict=False):
        names = names_by_key.get(key, ())
        arrived = template.get(param, {}) if isinstance(key, str) else {}  # torch's template matches only named keys
        state = {name: value for name, value in saved["state"].get(key, {}).items() if name in names}
        if missing := [name for name in names if name not in arrived]:
            found = shared({name: given.get(key, {}).get(name) for name in missing})
            state |= {name: _sharded_like(param, name, value) for name, value in found.items()}
        if state:
            _refuse_if_left_unloaded(key, state, fingerprints.get(id(param)))
            states[key] = state
    return {**saved, "state": states, "param_groups": groups}


def _fingerprint(state: State) -> Fingerprint | None:
    moment = state.get("moment_codes", state.get("exp_avg"))
    if not isinstance(moment, Tensor) or moment.is_inference() or "step" not in state:
        return None
    with torch.no_grad():
        shard = sharding.shard_of(moment)
        if not shard.numel() or type(shard) is not Tensor or shard.is_meta:
            return None
        sample = shard[(slice(_SAMPLED),) * shard.dim()].clone()
        return Fingerprint(id(moment), shard._version, sample, float(state["step"]))


def fingerprints_of(states: Mapping[Any, State]) -> Fingerprints:
    """Fingerprint the states if torch's get_state_dict is reading them, as they may become a load's template."""
    if not any(wrappers.callers_in(_MODULE)):
        return {}
    return {id(param): fingerprint for param, state in states.items() if (fingerprint := _fingerprint(state))}


def _refuse_if_left_unloaded(key: Any, state: State, before: Fingerprint | None) -> None:
    """Raise if a load with `allow_partial_load` has overwritten the template's step count but not its moments."""
    if not before or not (now := _fingerprint(state)) or now.steps == before.steps:
        return
    if (now.identity, now.version) == (before.identity, before.version) and torch.equal(now.sample, before.sample):
        raise ValueError(
            f"{key}: the checkpoint gave its step count but no moments, as happens when it was saved with another "
            "optim_bits. Load it into an optimizer with the saved optim_bits, and give its state_dict to this one."
        )
