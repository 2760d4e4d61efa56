"""The ways by which a saved state reaches an optimizer: pickles, `load_state_dict` and torch's wrappers of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from opbuild.optim import checkpoint, groups, torch_step
from opbuild.optim.integrations import set_state_dict
from opbuild.optim.state_options import State
from opbuild.optim.step import GroupRules, make_counter


def _sizes(param_groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in param_groups]


@contextlib.contextmanager
def _refusing_together(wrapper: Any) -> Iterator[None]:
    """Raise on every rank of a ZeroRedundancyOptimizer what one of them, which sees only its own states, raises."""
    refusals: list[Exception | None] = [None] * wrapper.world_size
    own = None
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        own = error
    torch.distributed.all_gather_object(refusals, own, group=wrapper.process_group)
    if refusal := own or next(filter(None, refusals), None):
        raise refusal


class Resumable(groups.CheckedGroups):
    """An optimizer that converts each state that it loads to the kind that its own options ask for."""

    _PICKLED: tuple[str, ...] = (
        *("fp32_optimizer_states", "max_grad_norm", "master_weights", "stochastic_rounding", "amp_scaling"),
        *("_optim_bits", "_was_asked_to_capture", "_may_repeat"),
    )
    _INITIAL: ClassVar[dict[str, Any]] = {**groups.CheckedGroups._INITIAL, "_marks": {}}
    _marks: set_state_dict.Marks  # of the states as they were last handed out, until the next step

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, checkpoint.Uncast):
                state["state"][key] = value.state
        super().__setstate__(state)
        self._fill_gaps()

    def state_dict(self) -> dict[str, Any]:
        self._marks = set_state_dict.marks_of(self.state)
        return set_state_dict.as_template(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours, of torch's Adam or AdamW, or of one of DeepSpeed's two Adams."""
        state_dict = set_state_dict.completed(state_dict, self._params(), self.state, self._marks)
        # As the last hook, so that the user's hooks still see the checkpoint as it was saved.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._converted(saved)):
            super().load_state_dict(state_dict)

    def _load_under_zero_redundancy(self, wrapper: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Convert the states, which that wrapper has put here as they were saved.

        It will also copy the saved groups over ours, so those are converted in place.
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
        return {**saved, "state": {}}  # the wrapper would keep a second copy, and never use it

    def _converted(self, saved: dict[str, Any]) -> dict[str, Any]:
        if _sizes(saved["param_groups"]) != _sizes(self.param_groups):
            return saved  # torch refuses it
        converted, states = [], dict(saved["state"])
        for number, (old, current) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            converted.append(checkpoint.converted_group(old, current))
            rules = self._checked({**converted[-1], "params": current["params"]})
            found = {i: states[key] for i, key in enumerate(old["params"]) if states.get(key)}
            for i, count in checkpoint.step_counts(old, current, found).items():
                state = {**found[i], "step": make_counter(count, as_tensor=self._LIKE_TORCH)}
                where = f"parameter {i} of group {number}"
                states[old["params"][i]] = self._converted_state(where, state, current["params"][i], rules)
        return {**saved, "state": states, "param_groups": converted}

    def _converted_state(self, where: str, saved: State, param: Any, rules: GroupRules) -> State | checkpoint.Uncast:
        _, options, reasons = rules
        if reasons and reasons.of(param):  # torch then casts this state, as it does its own
            torch_step.check_options(self, reasons, options, param)
            return checkpoint.converted_state(where, saved, param, param.dtype, master=False)
        moments = None if options.gives_codes(param) else options.moment_dtype(param)
        state = checkpoint.converted_state(where, saved, param, moments, master=options.gives_master(param))
        return checkpoint.Uncast(state)
