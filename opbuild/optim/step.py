"""Gathers and checks the tensors of one optimizer step before anything is changed."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import coded_state, norm, offload, sharding
from opbuild.optim.kernels import abi
from opbuild.optim.kernels.device_kernel import NEEDS_CAPTURABLE, Kernel
from opbuild.optim.kernels.hyperparameters import whole_number
from opbuild.optim.kernels.table import Codes, Table
from opbuild.optim.kernels.tensors import check_tensor, has_own_torch_function
from opbuild.optim.state_options import MOMENTS, State, StateOptions
from opbuild.optim.torch_step import TorchFallback, TorchStep

_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)


def make_counter(count: int, *, as_tensor: bool, device: torch.device | str = "cpu") -> int | Tensor:
    """Return the value for a state's `step`. Unlike a copy, `torch.full` puts it on a GPU without waiting."""
    return torch.full((), count, dtype=torch.float32, device=device) if as_tensor else count


def _is_counter_on(device: int, value: Any) -> bool:
    """Return whether a kernel can advance this `step` in place on that device."""
    is_a_float = type(value) is Tensor and value.dtype == torch.float32 and value.numel() == 1 and not value.is_neg()
    return is_a_float and (value.is_cpu if device == abi.CPU else value.get_device() == device)


def reserve_host_memory(
    host: offload.HostMemory, groups: Iterable[tuple[Sequence[Tensor], StateOptions]], states: Mapping[Any, State]
) -> None:
    """Make room, in one registration, for every offloaded state that a step of these parameters may need."""
    needed, device = [], abi.CPU
    for params, options in groups:
        for param in filter(options.offloads, params if options.offload else ()):
            if (param.requires_grad or param.grad is not None) and not torch.nn.parameter.is_lazy(param):
                outline, device = offload.stand_in(param, "meta"), param.get_device()
                master = {"master_param": outline.float()} if options.gives_master(param) else {}
                needed.append(master | (states.get(param) or options.new_state(outline)))
    host.reserve(needed, device)


class GroupRules(NamedTuple):
    """The checked settings of one parameter group, as a step needs them."""

    numbers: abi.Group
    options: StateOptions
    fallback: TorchFallback | None  # None for CPUAdam and FusedAdam, which never fall back to torch
    is_capturable: bool
    lr_on_gpu: Tensor | None  # the rate, if the kernel is to read it from this tensor


class PendingStep:
    """A step that has not run yet: its table, the parameters that take part, and their new state entries."""

    def __init__(
        self,
        param_groups: Sequence[dict[str, Any]],
        rules: Sequence[GroupRules],
        states: dict[Any, State],
        by_torch: TorchStep | None,
        host: offload.HostMemory,
        *,
        may_be_skipped_on_gpu: bool,
    ) -> None:
        """Make an empty step. Only Adam and AdamW pass `by_torch`, and their counts on the host are tensors."""
        self._param_groups = param_groups
        self._params_by_group = [list(group["params"]) for group in param_groups]  # copies, safe from other threads
        self._states, self._rules, self.by_torch = states, rules, by_torch
        self._pending: list[tuple[Tensor, State, State]] = []
        numbers = [each.numbers for each in rules]
        self.table = Table(sum(map(len, self._params_by_group)), numbers, tensor_counters=by_torch is not None)
        self.is_offloaded = False
        for number, each in enumerate(rules):
            self.is_offloaded |= each.options.offload
            if each.lr_on_gpu is not None:
                self.table.rates_on_gpu[number] = each.lr_on_gpu
        self._host, self._has_reserved = host, False
        self._may_be_skipped_on_gpu, self._replaces_state = may_be_skipped_on_gpu, False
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
        table.has_counts_on_device |= bool(gathering.counts_on_device)
        if self._rules and self._rules[0].is_capturable:  # otherwise the table has the right reason already
            table.why_not_capturable = self._why_not_capturable()

    def _why_not_capturable(self) -> str:
        """Return why a CUDA graph would not replay this step rightly, or "" if it would."""
        if not all(each.is_capturable for each in self._rules):
            return NEEDS_CAPTURABLE
        for group in self._param_groups:
            is_meant_to_change = isinstance(group["lr"], Tensor) or "initial_lr" in group  # schedulers add that key
            if is_meant_to_change and not (isinstance(group["lr"], Tensor) and group["lr"].is_cuda):
                return "its replays would not follow the learning rate; keep each group's lr in a CUDA tensor"
        if abi.CPU in self.table.devices:
            return "its replays would leave out the parameters on the CPU"
        return "each replay would make the state anew; take one step before the capture" if self._replaces_state else ""

    def _needs_counts_on_device(self, number: int) -> bool:
        """Return whether the host could not keep this group's counts right without waiting for the GPU."""
        rules = self._rules[number]
        return rules.is_capturable or rules.lr_on_gpu is not None or self._may_be_skipped_on_gpu

    def _collect(self, collector: Kernel, gathering: abi.Gathering, number: int, params: list[Tensor]) -> None:
        """Run the native gatherer on the group with this number."""
        gathering.params, gathering.group = params, number
        options = self._rules[number].options
        gathering.options, gathering.takes_codes = options.format_flags, options.optim_bits == 8
        gathering.needs_counts_on_device = self._needs_counts_on_device(number)
        if options.offload:
            gathering.offloaded, kept = self._host.ranges()
            self.table.held.append(kept)
        elif self.is_offloaded:  # an earlier group may have set them
            gathering.offloaded.ranges = None
        is_overridden = any(map(has_own_torch_function, set(map(type, params))))
        with contextlib.nullcontext() if is_overridden else torch._C.DisableTorchFunction():
            collector.collect(gathering)

    def _add_all(self, first_row: int, number: int, indices: list[int]) -> None:
        """Gather in Python the parameters at `indices` in one group, or hand them to torch's step."""
        params, names = self._params_by_group[number], self._param_groups[number].get("param_names")
        options, fallback = self._rules[number].options, self._rules[number].fallback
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

    def _new_entries(self, where: str, param: Tensor, weight: Tensor, state: State, options: StateOptions) -> State:
        """Return the tensors that the state lacks, and with offload=True those that must move to host memory."""
        if not state:
            check_tensor(where, "param", weight, weight)
        lacks_master = options.gives_master(param) and "master_param" not in state
        if not options.offloads(param):
            master = {"master_param": param.detach().float()} if lacks_master else {}
            return master if state else options.new_state(param) | master
        if not self._has_reserved and (not state or lacks_master or any(self._host.outside(state))):
            groups = zip(self._params_by_group, (each.options for each in self._rules), strict=True)
            reserve_host_memory(self._host, groups, self._states)
            self._has_reserved = True
            if any(shard.is_cuda for _, shard in self._host.outside(state)):
                self._host.warn_once_of_a_state_on_the_gpu()
        entries = {} if state else options.new_state(offload.stand_in(param, "meta"))
        entries |= self._host.moved_in(state or entries, weight.get_device(), is_new=not state)
        if lacks_master:  # widened on the host, so that no fp32 copy is made on the GPU
            master = {"master_param": param.detach().cpu().float()}
            entries |= master | self._host.moved_in(master, weight.get_device())
        return entries

    def _counter(self, where: str, number: int, stored: Any, weight: Tensor) -> tuple[int | Tensor, int]:
        """Return the state's `step` in a form that can be advanced, and the step for the table's row."""
        device = weight.get_device()
        if device != abi.CPU and _is_counter_on(device, stored):
            return stored, abi.COUNT_ON_DEVICE
        done, as_tensor = whole_number(f"{where}: step", stored, 0), self.table.tensor_counters
        if device != abi.CPU and self._needs_counts_on_device(number):
            return make_counter(done, as_tensor=True, device=weight.device), abi.COUNT_ON_DEVICE
        if as_tensor and _is_counter_on(abi.CPU, stored):
            return stored, done + 1
        if isinstance(stored, Tensor) and stored.is_cpu and stored.is_shared():
            raise RuntimeError(
                f"{where}: a step that processes share must be a float32 tensor, in opbuild.Adam or AdamW"
            )
        return make_counter(done, as_tensor=as_tensor), done + 1

    def _add(self, index: int, number: int, where: str, param: Tensor) -> None:
        """Fill the row `index` for a parameter of the group `number`, and prepare the state entries that it lacks."""
        weight, options = sharding.local(where, "param", param, param), self._rules[number].options
        state = self._states.get(param, {})
        additions = self._new_entries(where, param, weight, state, options)
        whole = {**state, **additions}
        grad, moments = sharding.local(where, "grad", param.grad, param), self._moments(where, number, whole, param)
        updated, copy, flags = weight, None, options.format_flags & ~abi.MASTER
        if options.gives_master(param):
            updated, copy = sharding.local(where, "master_param", whole["master_param"], param), weight
            flags |= abi.MASTER
        count, step = self._counter(where, number, whole.get("step"), weight)
        self._replaces_state |= bool(additions) or count is not whole.get("step")
        counter, bucket = count if isinstance(count, Tensor) else state, self.reductions.number_of(param, index)
        numbers = {"step": step, "options": flags, "group": number, "bucket": bucket}
        self.table.put(
            index, where, updated, grad, moments, copy, counter=counter, is_offloaded=options.offloads(param), **numbers
        )
        self.params.append(param)
        self._pending.append((param, state, {**additions, "step": count}))

    @property
    def is_being_captured(self) -> bool:
        is_allowed = not self.table.why_not_capturable and bool(self.table.devices)
        return is_allowed and torch.cuda.is_current_stream_capturing()

    @property
    def is_all_on_gpus(self) -> bool:
        """Return whether our kernels take the whole step on GPUs, which can then skip and unscale it themselves."""
        devices = self.table.devices
        return bool(devices) and abi.CPU not in devices and not (self.by_torch and self.by_torch.taken)

    def by_row(self) -> list[Tensor]:
        """Return the parameter of each table row, including the parameters without a gradient."""
        return list(itertools.chain.from_iterable(self._params_by_group))

    def keep_states(self) -> None:
        """Store the new state entries in the optimizer. The step counts advance later, when the kernel runs."""
        for param, state, additions in self._pending:
            state.update(additions)
            self._states[param] = state
