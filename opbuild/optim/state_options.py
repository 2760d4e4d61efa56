"""Defines the options that decide what a parameter's state holds. A parameter group may override each option."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.optim import coded_state
from opbuild.optim.kernels import abi
from opbuild.optim.kernels.hyperparameters import boolean

State = dict[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq")
SIXTEEN_BIT = (torch.bfloat16, torch.float16)


class StateOptions(NamedTuple):
    """The options of one group. None leaves the choice to opbuild."""

    optim_bits: int
    master_weights: bool
    fp32_optimizer_states: bool | None
    stochastic_rounding: bool | None
    offload: bool

    @property
    def format_flags(self) -> int:
        """Return the option bits for a table row's format. Each row clears the bits that its dtypes do not use."""
        return abi.MASTER * self.master_weights | abi.STOCHASTIC * (self.stochastic_rounding is not False)

    def gives_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in SIXTEEN_BIT

    def offloads(self, param: Tensor) -> bool:
        """Return whether the state moves to the host. That of a CPU parameter is there anyway."""
        return self.offload and param.is_cuda

    def follows_memory_order(self, param: Tensor) -> bool:
        """Return whether an element's result depends on its place in memory, through noise or a block's scales."""
        has_noise = param.dtype in SIXTEEN_BIT and self.stochastic_rounding is not False and not self.master_weights
        return has_noise or self.gives_codes(param)

    def gives_codes(self, param: Tensor) -> bool:
        return self.optim_bits == 8 and param.numel() >= coded_state.LEAST_ELEMENTS

    def moment_dtype(self, param: Tensor) -> torch.dtype:
        is_wide = self.fp32_optimizer_states
        if is_wide is None:
            # In fp16, the square of a gradient of 1e-3 already underflows, which makes the update explode.
            is_wide = self.master_weights or self.optim_bits == 8 or param.dtype == torch.float16
        return torch.float32 if is_wide else param.dtype

    def new_state(self, param: Tensor) -> State:
        if self.gives_codes(param):
            return {"step": 0, **coded_state.new(param)}
        dtype = self.moment_dtype(param)
        return {"step": 0, **{name: torch.zeros_like(param, dtype=dtype, requires_grad=False) for name in MOMENTS}}


def checked(
    optim_bits: Any, master_weights: Any, fp32_optimizer_states: Any, stochastic_rounding: Any, offload: Any
) -> StateOptions:
    """Return the options converted to int and bool, or raise ValueError."""
    if optim_bits not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32; got {optim_bits!r}")
    return StateOptions(
        int(optim_bits),
        boolean("master_weights", master_weights),
        None if fp32_optimizer_states is None else boolean("fp32_optimizer_states", fp32_optimizer_states),
        None if stochastic_rounding is None else boolean("stochastic_rounding", stochastic_rounding),
        boolean("offload", offload),
    )
