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
        **{"grad_norm": None, "_kernels": {}, "_kernel_bits": 32, "_announcement": ""},
        **{"_partition": norm.ALONE, "_plain_shards": wrappers.PlainShards()},
    }
    grad_norm: Tensor | None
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

    def _devices_to_step(self, rules: Sequence[GroupRules]) -> set[int]:
        """Return the devices of the parameters that the kernels will step."""
        devices: set[int] = set()
        for group, (_, _, fallback) in zip(self.param_groups, rules, strict=True):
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
    def _step_supports_amp_scaling(self) -> bool:
        """Tell torch's GradScaler whether to leave the unscaling, and the skipping of overflows, to `step`.

        Under FSDP1 the answer is False, because its scaler would otherwise not tell the other ranks of an overflow.
        """
        return self.amp_scaling and not wrappers.has_fsdp1(self._params())

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """Ignore the value, which torch's Adam sets for `fused=True`. Here `amp_scaling` alone decides."""

    def _gradient_norm(self, step: PendingStep, scale: float) -> Tensor:
        """Return the L2 norm of the whole model's gradients times `scale`, summed across the ranks."""
        for ranks, rows in self._plain_shards.among(step.by_row()).items():
            # This rank must join the sum even if it has no gradient.
            number = step.reductions.number_for(ranks, rows[0])
            for row in rows:
                step.table.rows[row].bucket = number
        torch_params = step.by_torch.unique_params() if step.by_torch else {}
        squares = norm.sum_of_squares(step.table, step.reductions, self._kernels, torch_params, scale)
        return self._partition.summed(squares).sqrt()

    def _gathered(self) -> PendingStep:
        """Gather and check all that a step needs, without changing any parameter or state."""
        rules = [self._checked(group, is_stepping=True) for group in self.param_groups]
        self._choose_libraries(rules)
        if not self.state and wrappers.has_fsdp1(self._params()):  # FSDP1 may wrap the model after our constructor
            self._refuse_what_fsdp1_cannot_save()
        step = PendingStep(self.param_groups, rules, self.state, TorchStep(self) if self._LIKE_TORCH else None)
        step.gather(next(iter(self._kernels.values()), None))
        for device in step.table.devices:
            with self._kernel(device).entered():  # raises during the capture of a CUDA graph
                pass
        return step

    @torch.compiler.disable
    def _update(self, scale: float = 1.0, launch: Callable[[PendingStep, float | Tensor], None] | None = None) -> None:
        """Take one step with the gradients times `scale`. If given, `launch` replaces the usual call of the kernels."""
        limit, step = self._max_norm(), self._gathered()
        if limit is not None and not self.state and set_state_dict.is_making_a_template():
            limit = None  # ranks that already have a state skip this step, so summing the norm would hang

        # GradScaler sets `found_inf` and `grad_scale` before it calls `step`. Reading them waits for the GPU, but is
        # needed because the step counts are on the host. GradScaler waits in the same way with most optimizers.
        if self.amp_scaling:
            if getattr(self, "found_inf", False):
                self.grad_norm = (
                    None if limit is None else torch.tensor(math.inf, device=norm.device_for(self._kernels))
                )
                return
            if (loss_scale := getattr(self, "grad_scale", None)) is not None:
                scale /= float(loss_scale)
        factor: float | Tensor = scale
        if limit is not None:  # a rank without gradients must join the sum too, as the others wait for it
            total = self._gradient_norm(step, scale)
            self.grad_norm = total.float()
            if limit < math.inf:
                factor = (limit / (total + 1e-6)).clamp(max=1) * scale

        self._fingerprints = {}
        torch.autograd.graph.increment_version(step.params)
        step.keep_states()
        if step.by_torch and step.by_torch.taken:
            self._run_beside_torch(step, step.by_torch, factor)
        elif launch:
            launch(step, factor)
        else:
            step.table.run(self._kernels, "step", factor)

    def _run_beside_torch(self, step: PendingStep, by_torch: TorchStep, factor: float | Tensor) -> None:
        """Run a step in which some parameters fall back to torch, and warn of the fallback the first time."""
        if not self._announcement:
            self._announcement = by_torch.announcement()
            logger.warning("opbuild: %s", self._announcement)
        kernel_rows = [number for number, row in enumerate(step.table.rows) if row.counter]
        with signals.held_back():
            by_torch.run(kernel_rows, lambda rows: step.table.run(self._kernels, "step", factor, rows), factor)
