"""Gathers and checks the tensors of one optimizer step before anything is changed."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import coded_state, norm, sharding
from opbuild.optim.kernels import abi
from opbuild.optim.kernels.device_kernel import Kernel
from opbuild.optim.kernels.hyperparameters import whole_number
from opbuild.optim.kernels.table import Codes, Table
from opbuild.optim.kernels.tensors import check_tensor, has_own_torch_function
from opbuild.optim.state_options import MOMENTS, State, StateOptions
from opbuild.optim.torch_step import TorchFallback, TorchStep

_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)


def make_counter(count: int, *, as_tensor: bool) -> int | Tensor:
    """Return the value for a state's `step`. A tensor stays on the CPU, so that reading it never waits for a GPU."""
    return torch.tensor(count, dtype=torch.float32, device="cpu") if as_tensor else count


def _is_tensor_counter(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and value.dtype == torch.float32 and not value.is_neg()


class GroupRules(NamedTuple):
    """The checked settings of one parameter group, as a step needs them."""

    numbers: abi.Group
    options: StateOptions
    fallback: TorchFallback | None  # None for CPUAdam and FusedAdam, which never fall back to torch


class PendingStep:
    """A step that has not run yet: its table, the parameters that take part, and their new state entries."""

    def __init__(
        self,
        param_groups: Sequence[dict[str, Any]],
        rules: Sequence[GroupRules],
        states: dict[Any, State],
        by_torch: TorchStep | None,
    ) -> None:
        """Make an empty step. Only Adam and AdamW pass `by_torch`, and their step counts are tensors."""
        self._param_groups = param_groups
        self._params_by_group = [list(group["params"]) for group in param_groups]  # copies, safe from other threads
        self._states, self._rules, self.by_torch = states, rules, by_torch
        self._pending: list[tuple[Tensor, State, State]] = []
        numbers = [each.numbers for each in rules]
        self.table = Table(sum(map(len, self._params_by_group)), numbers, tensor_counters=by_torch is not None)
        self.params: list[Tensor] = []
        self.reductions = norm.Reductions()

    def gather(self, collector: Kernel | None) -> None:
        """Fill the table. The native code of `collector`, any loaded kernel, leaves unusual rows to `_add`."""
        table, declined = self.table, list[int]()
        # The native code iterates over the dict of states. Without the GIL another thread could resize it, so copy it.
        states = self._states if _has_gil() else dict.copy(self._states)
        lists = (self.params, declined, table.held)
        rows = ctypes.addressof(table.rows)
        gathering = abi.Gathering(states, self.reductions.number_of, *lists, rows, table.tensor_counters)
        for number, params in enumerate(self._params_by_group):
            fallback = self._rules[number].fallback
            if collector and not (fallback and fallback.needs_python_gather):
                self._collect(collector, gathering, number, params)
            else:
                declined += (index for index, param in enumerate(params) if param.grad is not None)
            if declined:
                self._add_all(gathering.first, number, declined)
            declined.clear()
            gathering.first += len(params)
        table.cpu_elements += gathering.cpu_elements
        mask = gathering.devices
        table.devices.update(bit - 1 for bit in range(mask.bit_length()) if mask >> bit & 1)

    def _collect(self, collector: Kernel, gathering: abi.Gathering, number: int, params: list[Tensor]) -> None:
        """Run the native gatherer on the group with this number."""
        gathering.params, gathering.group = params, number
        options = self._rules[number].options
        gathering.options, gathering.takes_codes = options.format_flags, options.optim_bits == 8
        is_overridden = any(map(has_own_torch_function, set(map(type, params))))
        with contextlib.nullcontext() if is_overridden else torch._C.DisableTorchFunction():
            collector.collect(gathering)

    def _add_all(self, first_row: int, number: int, indices: list[int]) -> None:
        """Gather in Python the parameters at `indices` in one group, or hand them to torch's step."""
        params, names = self._params_by_group[number], self._param_groups[number].get("param_names")
        _, options, fallback = self._rules[number]
        was_enabled = torch.is_grad_enabled()
        try:  # Ctrl-C inside torch.no_grad's own Python code would leave autograd disabled permanently
            torch._C._set_grad_enabled(False)
            for index in indices:
                where = f"parameter {names[index]!r}" if names else f"parameter {index} of group {number}"
                if self.by_torch and fallback and fallback.reason_for(params[index]):
                    self.by_torch.take(first_row + index, where, params[index], fallback, options)
                else:
                    self._add(first_row + index, number, where, params[index])
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def _moments(self, where: str, number: int, state: State, param: Tensor) -> tuple[Tensor, Tensor] | Codes:
        if not coded_state.is_coded(state):
            exp_avg, exp_avg_sq = (sharding.local(where, role, state.get(role), param) for role in MOMENTS)
            return exp_avg, exp_avg_sq
        if self._rules[number].options.optim_bits != 8:
            raise RuntimeError(f"{where}: its state has 8-bit moments; pass optim_bits=8, or use load_state_dict")
        return coded_state.local(where, state, param)

    def _add(self, index: int, number: int, where: str, param: Tensor) -> None:
        """Fill the row `index` for a parameter of the group `number`, and prepare the state entries that it lacks."""
        weight = sharding.local(where, "param", param, param)
        additions: State = {}
        if not (state := self._states.get(param, {})):
            check_tensor(where, "param", weight, weight)
            additions = self._rules[number].options.new_state(param)
        options = self._rules[number].options.format_flags
        if not self._rules[number].options.gives_master(param):
            options &= ~abi.MASTER
        elif "master_param" not in state:
            additions["master_param"] = param.detach().float()
        whole = {**state, **additions}
        grad, moments = sharding.local(where, "grad", param.grad, param), self._moments(where, number, whole, param)
        updated, copy = weight, None
        if options & abi.MASTER:
            updated, copy = sharding.local(where, "master_param", whole["master_param"], param), weight

        done, as_tensor = whole_number(f"{where}: step", whole.get("step"), 0), self.table.tensor_counters
        keeps_its_counter = as_tensor and _is_tensor_counter(whole["step"])
        if (
            not keeps_its_counter
            and isinstance(whole["step"], Tensor)
            and whole["step"].is_cpu
            and whole["step"].is_shared()
        ):
            raise RuntimeError(
                f"{where}: a step that processes share must be a float32 tensor, in opbuild.Adam or AdamW"
            )
        additions["step"] = whole["step"] if keeps_its_counter else make_counter(done, as_tensor=as_tensor)
        counter, bucket = additions["step"] if as_tensor else state, self.reductions.number_of(param, index)
        numbers = {"step": done + 1, "options": options, "group": number, "bucket": bucket}
        self.table.put(index, where, updated, grad, moments, copy, counter=counter, **numbers)
        self.params.append(param)
        self._pending.append((param, state, additions))

    def by_row(self) -> list[Tensor]:
        """Return the parameter of each table row, including the parameters without a gradient."""
        return list(itertools.chain.from_iterable(self._params_by_group))

    def keep_states(self) -> None:
        """Store the new state entries in the optimizer. The step counts advance later, when the kernel runs."""
        for param, state, additions in self._pending:
            state.update(additions)
            self._states[param] = state
