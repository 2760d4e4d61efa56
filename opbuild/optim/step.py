"""One optimizer step in the making: everything is gathered and checked before anything changes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.kernels.hyperparameters import whole_number
from opbuild.kernels.library import Kernel
from opbuild.kernels.table import Table
from opbuild.kernels.tensors import check_tensor
from opbuild.ops import adam_abi as abi
from opbuild.optim import sharding

State = dict[str, Any]


class Step:
    """The table of one step, with the parameters that take part and the state that they will get."""

    def __init__(
        self,
        param_groups: Sequence[dict[str, Any]],
        groups: Sequence[abi.Group],
        states: dict[Any, State],
        options: int,
        new_state: Callable[[Tensor], State],
        collector: Kernel | None,
    ) -> None:
        """`collector` is any library that is open; its native code gathers the ordinary parameters."""
        self.table = Table(sum(len(group["params"]) for group in param_groups), groups)
        self.params: list[Tensor] = []
        self.buckets: dict[sharding.ShardedDims, int] = {None: 0}
        self._states, self._options, self._new_state, self._collector = states, options, new_state, collector
        self._param_groups = param_groups
        self._pending: list[tuple[Tensor, State, int]] = []
        first = self._cursor = 0
        for number, group in enumerate(param_groups):
            params = list(group["params"])
            for index in self._collect(first, number, params):
                names = group.get("param_names")
                where = f"parameter {names[index]!r}" if names else f"parameter {index} of group {number}"
                with torch.no_grad():
                    self._add(first + index, number, where, params[index])
            first += len(params)

    def _collect(self, first: int, number: int, params: list[Tensor]) -> list[int]:
        """Returns the indices that are left for `_add`."""
        if not self._collector:
            return [index for index, param in enumerate(params) if param.grad is not None]
        table, declined = self.table, list[int]()
        rows = ctypes.addressof(table.rows) + first * ctypes.sizeof(abi.Row)
        lists = (self.params, declined, table.held)
        gathering = abi.Gathering(rows, self._cursor, params, self._states, *lists, number, self._options)
        mask = self._collector.collect(gathering)
        self._cursor = gathering.cursor
        table.devices.update(bit - 1 for bit in range(mask.bit_length()) if mask >> bit & 1)
        return declined

    def _add(self, index: int, number: int, where: str, param: Tensor) -> None:
        weight = sharding.local(where, "param", param, param)
        additions: State = {}
        if not (state := self._states.get(param) or {}):
            check_tensor(where, "param", weight, weight)
            additions = self._new_state(param)
        options = self._options if param.dtype != torch.float32 else self._options & ~abi.MASTER
        if options & abi.MASTER and "master_param" not in state:
            additions["master_param"] = param.detach().float()
        whole = {**state, **additions, "grad": param.grad}
        grad, *moments = (
            sharding.local(where, role, whole.get(role), param) for role in ("grad", "exp_avg", "exp_avg_sq")
        )
        tensors = [weight, grad, *moments]
        if options & abi.MASTER:
            tensors = [sharding.local(where, "master_param", whole["master_param"], param), *tensors[1:], weight]
        step = whole_number(f"{where}: step", whole.get("step"), 0) + 1
        bucket = self.buckets.setdefault(sharding.sharded_dims_of(param), len(self.buckets))
        self.table.put(index, where, *tensors, step=step, options=options, group=number, bucket=bucket)
        self.params.append(param)
        self._pending.append((param, additions, step))

    def by_row(self) -> list[Tensor]:
        """The parameter of each row of the table, whether or not it takes part."""
        return [param for group in self._param_groups for param in group["params"]]

    def count(self) -> None:
        """Keep the new states and advance the counters."""
        if self._collector:
            self._collector.count_steps(self.table.rows, len(self.table.rows))
        for param, additions, step in self._pending:
            self._states[param].update(additions, step=step)

    def uncount(self, params: Iterable[Tensor]) -> None:
        """For parameters that a failed step never reached."""
        for param in params:
            self._states[param]["step"] -= 1
