"""Mends what torch.distributed.checkpoint's set_state_dict hands to `load_state_dict`.

torch takes the optimizer's own state as a template. It loads, shards and broadcasts only the entries that the template
has, and leaves the template's own values where the checkpoint has none. With another `optim_bits`, a seed or `amsgrad`
on one side alone, a rank would resume from zero moments or from other settings than its replicas.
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

_SAMPLED = 4  # elements along each dimension


class Mark(NamedTuple):
    """What a state's first moment and count were, by which it can be told whether a load has written them."""

    identity: int
    version: int
    sample: Tensor  # for writes that torch does not count, such as a receive
    steps: float


Marks = dict[int, Mark]  # by the parameter's id


def is_making_a_template() -> bool:
    """Return whether torch is taking a step of zeros only to get a state, as it does on the ranks that have none."""
    return any(wrappers.callers_in(_MODULE))


def _loading_call() -> Mapping[str, Any] | None:
    """Return the arguments of the call to one of torch's two loading functions that this thread is in, if any."""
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


def _room_for_numbers(entries: Iterable[Mapping[str, Any]]) -> dict[str, object]:
    return {name: _UNFILLED for each in entries for name, value in each.items() if isinstance(value, (int, float))}


def as_template(own: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's `state_dict`, with room for the checkpoint's plain numbers if torch is about to load one.

    torch raises a bare KeyError for a number that its template lacks, such as `code_version`.
    """
    if not (call := _loading_call()):
        return own
    in_states = _room_for_numbers(_states_in(call["optim_state_dict"]).values())
    in_groups = _room_for_numbers(call["optim_state_dict"].get("param_groups", ()))
    states = {key: in_states | state for key, state in own["state"].items()}
    return {"state": states, "param_groups": [in_groups | group for group in own["param_groups"]]}


def _from_rank_0(value: Any) -> Any:
    on_the_cpu = torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, value)
    torch.distributed.broadcast_object_list(box := [on_the_cpu], src=0)
    return box[0]


def _sharded_like(param: Any, name: str, value: Any) -> Any:
    if not sharding.is_sharded(param) or type(value) is not Tensor or not value.dim():
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = sharding.by_rows(param) if name == "moment_scales" else sharding.placements_of(param)
    return distribute_tensor(value.detach(), param.device_mesh, placements, src_data_rank=None).clone()


def completed(
    saved: dict[str, Any], params: Sequence[Tensor], template: Mapping[Any, State], marks: Marks
) -> dict[str, Any]:
    """Return `saved` with the checkpoint's own entries and no others, if the caller is one of torch's two functions.

    With `broadcast_from_rank0` every rank is in this call, so rank 0 can send what torch has not.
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
        arrived = template.get(param, {}) if isinstance(key, str) else {}  # torch matches by name, not by number
        state = {name: value for name, value in saved["state"].get(key, {}).items() if name in names}
        if missing := [name for name in names if name not in arrived]:
            found = shared({name: given.get(key, {}).get(name) for name in missing})
            state |= {name: _sharded_like(param, name, value) for name, value in found.items()}
        if state:
            _refuse_if_left_unloaded(key, state, marks.get(id(param)))
            states[key] = state
    return {**saved, "state": states, "param_groups": groups}


def _mark(state: State) -> Mark | None:
    moment = state.get("moment_codes", state.get("exp_avg"))
    if not isinstance(moment, Tensor) or moment.is_inference() or "step" not in state:
        return None
    with torch.no_grad():
        shard = sharding.shard_of(moment)
        if not shard.numel() or type(shard) is not Tensor or shard.is_meta:
            return None
        sample = shard[(slice(_SAMPLED),) * shard.dim()].clone()
        return Mark(id(moment), shard._version, sample, float(state["step"]))


def marks_of(states: Mapping[Any, State]) -> Marks:
    """Describe the states that torch's get_state_dict is taking, as they may become the template of a load."""
    if not any(wrappers.callers_in(_MODULE)):
        return {}
    return {id(param): mark for param, state in states.items() if (mark := _mark(state))}


def _refuse_if_left_unloaded(key: Any, state: State, before: Mark | None) -> None:
    """Raise if `allow_partial_load` has written the template's count and not its moments."""
    if not before or not (now := _mark(state)) or now.steps == before.steps:
        return
    if (now.identity, now.version) == (before.identity, before.version) and torch.equal(now.sample, before.sample):
        raise ValueError(
            f"{key}: the checkpoint gave its step count but no moments, as happens when it was saved with another "
            "optim_bits. Load it into an optimizer with the saved optim_bits, and give its state_dict to this one."
        )
