"""Restores an optimizer from a pickle, or from a checkpoint of opbuild's, torch's or DeepSpeed's Adam.

DeepSpeed saves no mode of weight decay, so for its checkpoints the constructor's mode stays. Its stock FusedAdam
advances only one parameter's count, once for each dtype. Repairing those counts is a guess if a group mixes dtypes, or
if gradients came and went. The state of a subgroup of CPUAdam is saved under the key `subgroup:<id>`.

bitsandbytes' paged and 32-bit checkpoints are converted too. Its weight decay is decoupled even in Adam8bit, so loading
turns on `decoupled_weight_decay` in each group that has a decay.
"""

from __future__ import annotations

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from opbuild.errors import logger
from opbuild.optim import bitsandbytes_state, coded_state, offload, sharding, torch_step
from opbuild.optim.groups import OF_THE_WHOLE_OPTIMIZER, CheckedGroups
from opbuild.optim.integrations import set_state_dict
from opbuild.optim.kernels import tensors
from opbuild.optim.kernels.hyperparameters import whole_number
from opbuild.optim.state_options import MOMENTS, State, StateOptions
from opbuild.optim.step import GroupRules, make_counter, reserve_host_memory

# These group keys choose among torch's implementations. Only opbuild.Adam and AdamW load them. If CPUAdam or FusedAdam
# kept these keys, torch would apply them to a later checkpoint whose states do not fit that implementation.
_IMPLEMENTATION_KEYS = ("foreach", "fused")
_NEVER_LOADED = ("capturable", "differentiable", *StateOptions._fields, *OF_THE_WHOLE_OPTIMIZER)


@dataclass(frozen=True)
class Uncast:
    """A wrapper that hides a state from torch's load_state_dict, which casts moments to the parameter's dtype."""

    state: dict[str, Any]


def _is_from_fused_adam(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Return whether the saved group's `step` is the count of DeepSpeed's or apex's FusedAdam, not a user's key."""
    is_torchs = "maximize" in saved and "bias_correction" not in saved
    return "step" in saved and "step" not in current and not is_torchs


def _converted_group(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a saved group into the current group. Keys that were not saved, like DeepSpeed's AdamW mode, stay."""
    left_out = [*_NEVER_LOADED, *(name for name in _IMPLEMENTATION_KEYS if name not in current)]
    if _is_from_fused_adam(saved, current):
        left_out.append("step")
    return {**current, **{name: value for name, value in saved.items() if name not in left_out}}


def step_counts(saved: Mapping[str, Any], current: Mapping[str, Any], states: Mapping[int, Any]) -> dict[int, int]:
    """Return the true step count of each state in a saved group, by the parameter's position.

    DeepSpeed's FusedAdam, recognised by the `step` in its groups, saves wrong counts: it advances only the count of
    the last parameter with a gradient, once for each dtype present. Older releases and apex count only in the group.
    """
    counts = {i: whole_number("step", state.get("step", saved.get("step")), 0) for i, state in states.items()}
    if not _is_from_fused_adam(saved, current) or len(set(counts.values())) <= 1:
        return counts
    # If DeepSpeed had itself resumed from true counts, the counts that it never advanced show where it started.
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
        logger.info(text)  # no guess: DeepSpeed used exactly this count for every parameter
    else:
        why = "the group mixes dtypes" if kinds > 1 else "gradients came and went"
        warnings.warn(f"{text}. That is a guess, because {why}; it affects the bias correction only.", stacklevel=2)
    return repaired


def _warn_if_underflowed(moments: Mapping[str, Tensor]) -> None:
    """Warn if an fp16 exp_avg_sq has underflowed. Only this rank's shard is read, so no rank waits for another."""
    first, second = (sharding.shard_of(moments[name]) for name in MOMENTS)
    if second.dtype == torch.float16 and not first.is_meta and ((second == 0) & (first != 0)).any():
        warnings.warn(
            "The checkpoint's fp16 exp_avg_sq has underflowed to zero where exp_avg has not, so the next steps may be "
            "far too large. Warm the learning rate up again, or resume without the optimizer's state.",
            stacklevel=2,
        )


def _saved_tensor(where: str, saved: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    tensor = saved.get(name)
    if not isinstance(tensor, Tensor) or tensor.shape != param.shape:
        found = tuple(tensor.shape) if isinstance(tensor, Tensor) else tensor
        raise ValueError(f"{where}: the checkpoint's {name} should have shape {tuple(param.shape)}; got {found}")
    return tensor


def _laid_out_like(param: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(param.device, dtype)
    if type(tensor) is Tensor and tensor.stride() != param.stride():  # other strides would cost a copy at every step
        return torch.empty_like(param, dtype=dtype).copy_(tensor)
    return tensor


def _warn_if_rounded(found: torch.dtype, wanted: torch.dtype) -> None:
    if wanted not in (torch.promote_types(found, wanted), torch.float32):
        text = f"The checkpoint's moments are rounded to {wanted}; fp32_optimizer_states=True keeps them whole."
        warnings.warn(text, stacklevel=2)


def _refuse_other_libraries_codes(where: str, saved: Mapping[str, Any], param: Tensor) -> None:
    """Raise if the moments are in another library's quantised tensor class, such as torchao's."""
    moment = sharding.shard_of(saved.get("exp_avg"))
    if isinstance(moment, Tensor) and tensors.is_wrapper(moment) and not tensors.is_wrapper(sharding.shard_of(param)):
        library = type(moment).__module__.partition(".")[0]
        raise ValueError(
            f"{where}: the checkpoint's moments are in the format of {library}, which opbuild does not read. Keep that "
            "library's optimizer for this run, or resume with the weights alone and warm the learning rate up again."
        )


def _from_floats(where: str, saved: Mapping[str, Any], param: Tensor, dtype: torch.dtype | None) -> dict[str, Any]:
    """Convert saved floating-point moments to `dtype`, or to 8-bit codes if `dtype` is None."""
    found = {name: _saved_tensor(where, saved, name, param) for name in MOMENTS}
    _warn_if_underflowed(found)
    if dtype is not None:
        for tensor in found.values():
            _warn_if_rounded(tensor.dtype, dtype)
        return {name: _laid_out_like(param, tensor, dtype) for name, tensor in found.items()}
    exp_avg, exp_avg_sq = (sharding.local(where, name, tensor, param) for name, tensor in found.items())
    warnings.warn("The checkpoint's moments are quantised to 8 bits; optim_bits=32 keeps them whole.", stacklevel=2)
    coded = coded_state.new(param)
    coded_state.quantise(exp_avg, exp_avg_sq, into=coded_state.local(where, coded, param))
    return coded


def _from_codes(where: str, saved: Mapping[str, Any], param: Tensor, dtype: torch.dtype | None) -> dict[str, Any]:
    """Expand saved 8-bit moments to `dtype`, or keep the codes if `dtype` is None."""
    coded = coded_state.adopted(where, saved, param)
    if dtype is not None:
        warnings.warn(f"The checkpoint's 8-bit moments are expanded to {dtype}; optim_bits=8 keeps them.", stacklevel=2)
        moments = {name: torch.empty_like(param, dtype=dtype) for name in MOMENTS}
        coded_state.expand(coded_state.local(where, coded, param), *map(sharding.shard_of, moments.values()))
        _warn_if_underflowed(moments)
        return moments
    if saved["block_order"] != coded_state.order_of(param):
        warnings.warn(
            "The checkpoint's 8-bit moments are for parameters with another layout in memory, so each step will copy "
            "those. To lay them out anew, load the checkpoint into an optimizer with optim_bits=32, and save that.",
            stacklevel=2,
        )
    return coded


def _converted_tensors(
    where: str, saved: Mapping[str, Any], param: Tensor, moments: torch.dtype | None, *, master: bool
) -> dict[str, Any]:
    """Return a saved state with its moments in the dtype `moments`, or as 8-bit codes if `moments` is None."""
    _refuse_other_libraries_codes(where, saved, param)
    if bitsandbytes_state.is_theirs(saved):
        saved = bitsandbytes_state.decoded(where, saved, param)
    replaced = (*MOMENTS, *coded_state.KEYS, "master_param")
    state = {name: value for name, value in saved.items() if name not in replaced}
    # A state with both codes and floats is a checkpoint merged into this optimizer's state. The checkpoint's moments
    # are then in the form that this optimizer does not use.
    are_codes_our_own = moments is None and "exp_avg" in saved
    convert = _from_codes if coded_state.is_coded(saved) and not are_codes_our_own else _from_floats
    with torch.no_grad():
        state |= convert(where, saved, param, moments)
    if "master_param" in saved and master:
        state["master_param"] = _laid_out_like(param, _saved_tensor(where, saved, "master_param", param), torch.float32)
    elif saved.get("master_param") is not None:
        warnings.warn("The checkpoint's fp32 master weights are dropped: they need master_weights=True.", stacklevel=2)
    return state


def _sizes(param_groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in param_groups]


@contextlib.contextmanager
def _refusing_together(wrapper: Any) -> Iterator[None]:
    """Raise an error from any rank of a ZeroRedundancyOptimizer on all ranks. Each rank checks only its states."""
    refusals: list[Exception | None] = [None] * wrapper.world_size
    own = None
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        own = error
    torch.distributed.all_gather_object(refusals, own, group=wrapper.process_group)
    if refusal := own or next(filter(None, refusals), None):
        raise refusal


class Resumable(CheckedGroups):
    """An optimizer that converts each loaded state to the dtypes and the bits that its own options ask for."""

    _PICKLED: tuple[str, ...] = (
        *("fp32_optimizer_states", "max_grad_norm", "master_weights", "stochastic_rounding", "amp_scaling"),
        *("_optim_bits", "_offload", "_was_asked_to_capture", "_may_repeat"),
    )
    _INITIAL: ClassVar[dict[str, Any]] = {**CheckedGroups._INITIAL, "_fingerprints": {}}
    _host: offload.HostMemory  # for the states of groups with offload=True
    _fingerprints: set_state_dict.Fingerprints  # from the last `state_dict`; the next step clears them

    def _set_missing_attributes(self) -> None:
        super()._set_missing_attributes()
        if not hasattr(self, "_host"):
            self._host = offload.HostMemory()

    def _reserve_host_memory(self, states: Mapping[Any, State]) -> None:
        """Lock the memory that offloaded parameters need, given the states that they have."""
        groups = [(group["params"], self._options_of(group)) for group in self.param_groups]
        reserve_host_memory(self._host, groups, states)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, Uncast):
                state["state"][key] = value.state
        super().__setstate__(state)
        self._set_missing_attributes()

    def state_dict(self) -> dict[str, Any]:
        for device in self._host.devices:  # the replay of a CUDA graph may still be writing to the host
            torch.cuda.synchronize(device)
        self._fingerprints = set_state_dict.fingerprints_of(self.state)
        return set_state_dict.as_template(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of opbuild's optimizers, of torch's Adam or AdamW, or of DeepSpeed's two Adams."""
        state_dict = set_state_dict.completed(state_dict, self._params(), self.state, self._fingerprints)
        rates = [group["lr"] for group in self.param_groups]
        # Convert in the last pre-hook, so that the user's hooks still see the checkpoint as it was saved.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._converted(saved)):
            super().load_state_dict(state_dict)
        for group, rate in zip(self.param_groups, rates, strict=True):
            if self._is_capturable(group) and isinstance(rate, Tensor) and rate.is_cuda:  # a graph must find it there
                group["lr"] = torch.full_like(rate, float(group["lr"]))

    def _load_under_zero_redundancy(self, wrapper: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Convert the states that a ZeroRedundancyOptimizer's load has copied, unconverted, into this optimizer.

        The wrapper will also copy the saved groups over this optimizer's, so the saved groups are converted in place.
        """
        if _sizes(saved["param_groups"]) == _sizes(wrapper.param_groups):
            own = self.state_dict()
            pairs = zip(saved["param_groups"], own["param_groups"], strict=True)
            with _refusing_together(wrapper):
                self.load_state_dict({**own, "param_groups": [{**old, "params": new["params"]} for old, new in pairs]})
            for old, converted in zip(saved["param_groups"], self.param_groups, strict=True):
                replacement = {**converted, "params": old["params"]}
                old.clear()
                old.update(replacement)
        return {**saved, "state": {}}  # the wrapper would otherwise keep an unused copy of the states

    def _converted(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return a whole checkpoint with its groups and states converted to this optimizer's options."""
        if _sizes(saved["param_groups"]) != _sizes(self.param_groups):
            return saved  # torch's load_state_dict raises for this mismatch
        converted, states = [], dict(saved["state"])
        if any(states.values()):
            keys = (key for group in saved["param_groups"] for key in group["params"])
            pairs = ((param, states.get(key, {})) for key, param in zip(keys, self._params(), strict=True))
            self._reserve_host_memory({param: state for param, state in pairs if self._host.has_whole(state)})
        for number, (old, current) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            found = {i: states[key] for i, key in enumerate(old["params"]) if states.get(key)}
            is_bitsandbytes = any(map(bitsandbytes_state.is_theirs, found.values()))
            group = _converted_group(bitsandbytes_state.converted_group(old) if is_bitsandbytes else old, current)
            if "stochastic_rounding" in old and self._options_of(current).stochastic_rounding is None:
                group["stochastic_rounding"] = old["stochastic_rounding"]  # this optimizer has left the choice open
            converted.append(group)
            rules = self._checked({**group, "params": current["params"]})
            for i, count in step_counts(old, current, found).items():
                where, param = f"parameter {i} of group {number}", current["params"][i]
                if rules.is_capturable and param.is_cuda:
                    counter = make_counter(count, as_tensor=True, device=param.device)
                else:
                    counter = make_counter(count, as_tensor=self._LIKE_TORCH)
                states[old["params"][i]] = self._converted_state(where, {**found[i], "step": counter}, param, rules)
        return {**saved, "state": states, "param_groups": converted}

    def _converted_state(self, where: str, saved: State, param: Any, rules: GroupRules) -> State | Uncast:
        options, fallback = rules.options, rules.fallback
        if fallback and fallback.reason_for(param):  # torch steps this parameter, so let torch cast its state too
            torch_step.check_options(self, fallback, options, param)
            return _converted_tensors(where, saved, param, param.dtype, master=False)
        moments = None if options.gives_codes(param) else options.moment_dtype(param)
        if not options.offloads(param):
            return Uncast(_converted_tensors(where, saved, param, moments, master=options.gives_master(param)))
        on_host = offload.stand_in(param, "cpu")
        state = _converted_tensors(where, saved, on_host, moments, master=options.gives_master(param))
        return Uncast(state | self._host.moved_in(state, param.get_device()))
