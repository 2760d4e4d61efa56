"""Defines the step that all the optimizers share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from opbuild.errors import logger
from opbuild.optim import norm, observers, signals
from opbuild.optim.checkpoint import Resumable
from opbuild.optim.integrations import set_state_dict, wrappers
from opbuild.optim.kernels import device_kernel
from opbuild.optim.kernels.device_kernel import Kernel
from opbuild.optim.loss_scaling import NO_SCALER, LossScaling
from opbuild.optim.step import GroupRules, PendingStep
from opbuild.optim.torch_step import TorchStep


def closure_loss(closure: Callable[[], Any] | None) -> Any:
    """Call the closure, if there is one, with gradients enabled, and return its loss."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class AdamBase(Resumable):
    """The base of opbuild's optimizers. A subclass supplies the constructor and `step` of one interface."""

    profile_hook_step = staticmethod(observers.wrap)  # torch wraps `step` with this method
    _INITIAL: ClassVar[dict[str, Any]] = {
        **Resumable._INITIAL,
        **dict.fromkeys(("grad_norm", "_captured_norm")),
        **{"_captured_rates": [], "_kernels": {}, "_kernel_bits": 32, "_announcement": ""},
        **{"_partition": norm.ALONE, "_plain_shards": wrappers.PlainShards()},
    }
    grad_norm: Tensor | None
    _captured_norm: Tensor | None
    _captured_rates: list[Tensor]  # kept alive, as a graph reads them even after a group has got another
    _kernels: dict[int, Kernel]  # by device. After unpickling, the next step loads the best kernels for the new node.
    _kernel_bits: int  # the `optim_bits` that `_kernels` were loaded for
    _announcement: str  # the warning about the fallback to torch's step, once it has been logged
    _partition: norm.Ranks  # the ranks among which ZeroRedundancyOptimizer has divided the parameters
    _plain_shards: wrappers.PlainShards

    def _load_kernels(self) -> None:
        """Load the kernels, so that a build that cannot succeed fails now. A constructor calls this method last."""
        rules = [self._checked(group) for group in self.param_groups]
        if self._seed is not None and all(each.options.stochastic_rounding is False for each in rules):
            raise ValueError("seed has no effect with stochastic_rounding=False")
        if wrapper := wrappers.zero_redundancy_optimizer():
            self._partition = norm.Ranks((wrapper.process_group,), wrapper._default_device)
            wrapper.register_load_state_dict_pre_hook(self._load_under_zero_redundancy)
        self._choose_libraries(rules)
        for device in self._devices_to_step(rules):
            self._kernel(device)
        if any(each.options.offload for each in rules):
            self._reserve_host_memory(self.state)

    def _devices_to_step(self, rules: Sequence[GroupRules]) -> set[int]:
        """Return the devices of the parameters that the kernels will step."""
        devices: set[int] = set()
        for group, fallback in zip(self.param_groups, (each.fallback for each in rules), strict=True):
            ours = itertools.filterfalse(fallback.reason_for, group["params"]) if fallback else group["params"]
            devices.update(param.get_device() for param in ours if param.is_cpu or param.is_cuda)
        return devices

    def _choose_libraries(self, rules: Sequence[GroupRules]) -> None:
        """Switch to the 8-bit libraries if any group has optim_bits=8. Those libraries step 32-bit groups too."""
        bits = 8 if 8 in [each.options.optim_bits for each in rules] else 32
        if bits != self._kernel_bits:
            self._kernels, self._kernel_bits = {}, bits

    def _kernel(self, device: int) -> Kernel:
        if device not in self._kernels:
            self._kernels[device] = device_kernel.kernel_for(device, self._kernel_bits)
        return self._kernels[device]

    @property
    def _takes_over_from_scaler(self) -> bool:
        return self.amp_scaling or (self._LIKE_TORCH and bool(self.defaults.get("fused")))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tell torch's GradScaler whether to leave the unscaling, and the skipping of overflows, to `step`.

        Under FSDP1 the answer is False, because its scaler would otherwise not tell the other ranks of an overflow.
        """
        return self._takes_over_from_scaler and not wrappers.has_fsdp1(self._params())

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """Ignore the value, which torch's Adam sets for `fused=True`. The getter works it out anew."""

    def _norm_and_factor(self, step: PendingStep, scale: float, limit: float) -> tuple[Tensor, Tensor]:
        """Return the L2 norm of the whole model's scaled gradients, and the factor that scales and clips them."""
        table = step.table
        for ranks, rows in self._plain_shards.among(step.by_row()).items():
            # This rank must join the sum even if it has no gradient.
            number = step.reductions.number_for(ranks, rows[0])
            for row in rows:
                table.rows[row].bucket = number
        torch_params = step.by_torch.unique_params() if step.by_torch else {}
        is_local = not (step.reductions.needs_other_ranks or self._partition.groups)
        if is_local and len(table.devices) == 1 and not torch_params:  # one kernel can do it all
            [device] = table.devices
            found = self._kernels[device].norm(table.call(device, range(len(table.rows)), scale), 0, limit)
            return found.norm, found.factor
        squares = norm.sum_of_squares(table, step.reductions, self._kernels, torch_params, scale)
        total = self._partition.summed(squares).sqrt()
        factor = (limit / (total + 1e-6)).clamp(max=1) * scale
        return total.float(), factor if table.loss_scale is None else factor / table.loss_scale.to(factor.device)

    def _gathered(self, *, may_be_skipped_on_gpu: bool = False) -> PendingStep:
        """Gather and check all that a step needs, without changing any parameter or state."""
        rules = [self._checked(group, is_stepping=True) for group in self.param_groups]
        self._choose_libraries(rules)
        if not self.state and wrappers.has_fsdp1(self._params()):  # FSDP1 may wrap the model after our constructor
            self._refuse_what_fsdp1_cannot_save()
        by_torch = TorchStep(self) if self._LIKE_TORCH else None
        step = PendingStep(
            self.param_groups, rules, self.state, by_torch, self._host, may_be_skipped_on_gpu=may_be_skipped_on_gpu
        )
        step.gather(next(iter(self._kernels.values()), None))
        for device in step.table.devices:
            with self._kernel(device).entered(step.table.why_not_capturable):  # raises before any change
                pass
        return step

    @torch.compiler.disable
    def _update(self, scale: float = 1.0, launch: Callable[[PendingStep, float | Tensor], None] | None = None) -> None:
        """Take one step with the gradients times `scale`. If given, `launch` replaces the usual call of the kernels."""
        scaling = LossScaling.set_on(self) if self._takes_over_from_scaler else NO_SCALER
        limit, step = self._max_norm(), self._gathered(may_be_skipped_on_gpu=scaling.is_on_gpu)
        if limit is not None and not self.state and set_state_dict.is_making_a_template():
            limit = None  # ranks that already have a state skip this step, so summing the norm would hang

        is_skipped = False
        if scaling.is_on_gpu and step.is_all_on_gpus:
            step.table.overflow, step.table.loss_scale = scaling
        else:
            is_skipped, scale = scaling.read(scale)
        factor: float | Tensor = scale
        if limit is not None:  # a rank with no gradient, or an overflow, must join the sum too: the others wait for it
            total, clipping = self._norm_and_factor(step, scale, limit)
            self._set_grad_norm(torch.full_like(total, math.inf) if is_skipped else total, step)
            factor = clipping if limit < math.inf else scale
        if is_skipped:
            return

        if step.is_being_captured:
            self._captured_rates += step.table.rates_on_gpu.values()
        self._fingerprints = {}
        torch.autograd.graph.increment_version(step.params)
        step.keep_states()
        if step.by_torch and step.by_torch.taken:
            self._run_beside_torch(step, step.by_torch, factor)
        elif launch:
            launch(step, factor)
        else:
            step.table.run(self._kernels, "step", factor)
        if scaling is not NO_SCALER and not self.amp_scaling:
            scaling.unscale_gradients(step.by_row())
        for device in step.table.devices if step.is_offloaded else ():
            self._kernels[device].wait()  # so that the host may read the state

    def _set_grad_norm(self, total: Tensor, step: PendingStep) -> None:
        """Set `grad_norm`. From the first capture on it stays one tensor, which replays and plain steps all write."""
        if self._captured_norm is not None:
            total = self._captured_norm.copy_(total)
        elif step.is_being_captured:
            self._captured_norm = total
        self.grad_norm = total

    def _run_beside_torch(self, step: PendingStep, by_torch: TorchStep, factor: float | Tensor) -> None:
        """Run a step in which some parameters fall back to torch, and warn of the fallback the first time."""
        if not self._announcement:
            self._announcement = by_torch.announcement()
            logger.warning("opbuild: %s", self._announcement)
        kernel_rows = [number for number, row in enumerate(step.table.rows) if row.counter]
        with signals.held_back():
            by_torch.run(kernel_rows, lambda rows: step.table.run(self._kernels, "step", factor, rows), factor)
