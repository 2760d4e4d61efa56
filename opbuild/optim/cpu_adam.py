"""Offers CPUAdam, which has DeepSpeedCPUAdam's interface and runs the cpu_adam kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.optim import sharding, signals
from opbuild.optim.base import closure_loss
from opbuild.optim.deepspeed_style import DeepSpeedStyleAdam
from opbuild.optim.kernels import abi, codes, hyperparameters
from opbuild.optim.kernels.device_kernel import Kernel
from opbuild.optim.kernels.table import uniform_table
from opbuild.optim.kernels.tensors import is_usable_in_place, strides_in_order
from opbuild.optim.step import GroupRules, PendingStep

_SUBGROUP = "subgroup:"

Pieces = tuple[int, Callable[[Tensor, int, int], Tensor], Callable[[Tensor, int, int, Tensor], object]]


def _check_piece(out: Any, count: int) -> None:
    fits = isinstance(out, Tensor) and out.is_cpu and out.dtype == torch.bfloat16 and out.numel() == count
    if not fits or not is_usable_in_place(out, strides_in_order(out.shape)):
        raise RuntimeError(f"bf16_copy: a piece needs a contiguous bfloat16 CPU tensor of {count} elements")


class CPUAdam(DeepSpeedStyleAdam):
    """An Adam or AdamW optimizer for CPU tensors, with the arguments and the methods of DeepSpeedCPUAdam.

        optimizer = opbuild.CPUAdam(model.parameters(), lr=1e-4, weight_decay=0.01)

    Making the optimizer loads the best kernel for this CPU, and builds it on first use, which needs a C++ compiler. If
    the build fails it raises OpBuildError. The result has the same bits on every CPU and at every thread count.

    lr, betas, eps, weight_decay: as in torch.optim.AdamW, but the decay is 0 by default.
    adamw_mode: True decays the weights as AdamW does, and False adds the decay to the gradient as Adam does.
    bias_correction: False leaves out Adam's correction of the first steps.
    amsgrad: must be False.
    params: another name for `model_params`. torch's and apex's other arguments are taken where they change no result.
    fp32_optimizer_states: keep the moments in fp32, or with False in the parameter's dtype.

    opbuild's own options, from `max_grad_norm` to `optim_bits`, are as in opbuild.Adam, whose help describes them.

    Parameters and gradients may be fp32, bf16 or fp16, in any layout, and may be DTensors. A step that is refused
    changes nothing. `load_state_dict` also takes the checkpoints of torch's and DeepSpeed's Adams.
    """

    _REFUSED = (*DeepSpeedStyleAdam._REFUSED, "capturable")

    def __init__(
        self,
        model_params: Any = None,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        *,
        params: Any = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        amp_scaling: bool = False,
        optim_bits: int = 32,
        **foreign: Any,
    ) -> None:
        if (params is None) == (model_params is None):
            raise TypeError("CPUAdam needs its parameters once, as `params` or as `model_params`")
        hyperparameters.boolean("fp32_optimizer_states", fp32_optimizer_states)  # the base class would accept None
        super().__init__(model_params if params is None else params, locals(), adamw=adamw_mode)

    def _devices_to_step(self, rules: Sequence[GroupRules]) -> set[int]:
        return {abi.CPU}  # parameters on a GPU are not refused yet, as the user may still move them to the CPU

    def _kernel(self, device: int) -> Kernel:
        if device != abi.CPU:
            raise RuntimeError(f"CPUAdam got a parameter on cuda:{device}; move it to the CPU, or use FusedAdam")
        return super()._kernel(device)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_scale: float = 1.0,
        bf16_copy: Pieces | None = None,
        **foreign: Any,
    ) -> Any:
        """Update every parameter that has a gradient.

        `grad_scale` multiplies each gradient as it is read. `bf16_copy` is `(piece_numel, before, after)`: each piece
        of a parameter is also written to the tensor `out = before(param, start, count)`, and then handed to
        `after(param, start, count, out)`.
        """
        self._check_step_arguments(foreign)
        scale, loss = hyperparameters.checked_scale(grad_scale), closure_loss(closure)
        if bf16_copy is None:
            self._update(scale)
            return loss
        size, before, after = bf16_copy
        for _, param in self._with_gradients():
            if param.dtype != torch.float32 or not param.is_contiguous() or sharding.is_sharded(param):
                raise RuntimeError("bf16_copy needs plain contiguous float32 parameters")
            if self.state.get(param, {}).get("block_order"):
                raise RuntimeError("bf16_copy needs 8-bit moments that were made for contiguous parameters")
        launch = functools.partial(self._launch_in_pieces, (self.aligned_piece_numel(size), before, after))
        self._update(scale, launch)
        return loss

    def _launch_in_pieces(self, pieces: Pieces, step: PendingStep, scale: float | Tensor) -> None:
        size, before, after = pieces
        with signals.held_back(), torch.no_grad():
            for index, param in enumerate(step.by_row()):
                row = step.table.rows[index]
                if row.counter and not row.numel:  # an empty parameter has no piece, but its step count must advance
                    nothing = torch.empty(0, dtype=torch.bfloat16, device="cpu")
                    step.table.piece(index, 0, nothing).run(self._kernels, "step", scale)
                for start in range(0, row.numel, size):
                    count = min(size, row.numel - start)
                    out = before(param, start, count)
                    _check_piece(out, count)
                    step.table.piece(index, start, out).run(self._kernels, "step", scale)
                    after(param, start, count, out)

    def copy_supported(self) -> bool:
        """Return True: `step` takes `bf16_copy` on every CPU target."""
        return True

    def grad_scale_supported(self) -> bool:
        """Return True: `step` takes `grad_scale` on every CPU target."""
        return True

    def aligned_piece_numel(self, piece_numel: int) -> int:
        """Return the piece size that `bf16_copy` uses. With 8-bit moments the size is rounded up to whole blocks."""
        size = max(1, hyperparameters.whole_number("piece_numel", piece_numel, 0))
        return codes.blocks_for(size) * codes.BLOCK if self._has_codes() else size

    def _has_codes(self) -> bool:
        return any(self._options_of(group).optim_bits == 8 for group in self.param_groups)

    def _with_gradients(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]

    def step_subgroup(self, subgroup_id: int, closure: Callable[[], Any] | None = None) -> Any:
        """Update the one parameter that has a gradient, with the state kept under `subgroup_id`."""
        loss = closure_loss(closure)
        self._step_or_undo_subgroup(subgroup_id, "step")
        return loss

    def rollback_subgroup(self, sub_group_id: int, closure: Callable[[], Any] | None = None) -> Any:
        """Undo the last `step_subgroup`, up to rounding. The gradient must still be that step's."""
        loss = closure_loss(closure)
        self._step_or_undo_subgroup(sub_group_id, "undo")
        return loss

    def state_dict(self) -> dict[str, Any]:
        # Give subgroups string keys. A checkpoint numbers the parameters, so an int key would load as a parameter.
        states: defaultdict[Any, Any] = self.state
        renamed: dict[Any, Any] = {f"{_SUBGROUP}{k}" if type(k) is int else k: v for k, v in states.items()}
        self.state = defaultdict(dict, renamed)
        try:
            return super().state_dict()
        finally:
            self.state = states

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key in [key for key in state["state"] if isinstance(key, str) and key.startswith(_SUBGROUP)]:
            state["state"][int(key.removeprefix(_SUBGROUP))] = dict(state["state"].pop(key))
        super().__setstate__(state)

    def _step_or_undo_subgroup(self, subgroup: int, entry: str) -> None:
        """Take or undo a step with a subgroup's state. `entry` is "step" or "undo"."""
        has_masters = any(self._options_of(group).master_weights for group in self.param_groups)
        if self.max_grad_norm is not None or self.amp_scaling or has_masters or self._has_codes():
            raise NotImplementedError(
                "subgroups take none of max_grad_norm, amp_scaling, master_weights and optim_bits=8"
            )
        states: dict[Any, Any] = self.state
        state = states.get(subgroup)
        if entry == "undo" and not (state and state["step"]):
            raise RuntimeError(f"subgroup {subgroup} has no step to roll back")
        found = self._with_gradients()
        if len(found) > 1:
            raise RuntimeError(f"a subgroup has one state, but {len(found)} parameters have gradients")
        for group, param in found:
            numbers, options, *_ = self._checked(group, is_stepping=True)
            state = state or options.new_state(param)
            done, row = int(state["step"]), (param, param.grad, state["exp_avg"], state["exp_avg_sq"])
            step = done + 1 if entry == "step" else done
            where = f"subgroup {subgroup}"
            table = uniform_table(
                [row], numbers, where=where, step=step, entry=entry, state=state, options=options.format_flags
            )
            kernels = {device: self._kernel(device) for device in table.devices}
            states[subgroup] = state
            torch.autograd.graph.increment_version(param)
            table.run(kernels, entry, 1.0)


DeepSpeedCPUAdam = CPUAdam
