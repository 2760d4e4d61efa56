"""The step that all the optimizers share."""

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
from opbuild.optim.kernels import library
from opbuild.optim.kernels.library import Kernel
from opbuild.optim.step import GroupRules, Step
from opbuild.optim.torch_step import TorchStep


def closure_loss(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class AdamBase(Resumable):
    """The base of opbuild's optimizers. A subclass supplies the constructor and `step` of one interface."""

    profile_hook_step = staticmethod(observers.wrap)  # torch wraps `step` with this
    _INITIAL: ClassVar[dict[str, Any]] = {
        **Resumable._INITIAL,
        **{"grad_norm": None, "_kernels": {}, "_kernel_bits": 32, "_announcement": ""},
        **{"_partition": norm.ALONE, "_plain_shards": wrappers.PlainShards()},
    }
    grad_norm: Tensor | None
    _kernels: dict[int, Kernel]  # by device. After unpickling, the next step loads the best ones for that node.
    _kernel_bits: int  # the `optim_bits` of those libraries
    _announcement: str
    _partition: norm.Ranks  # the ranks among which ZeroRedundancyOptimizer has dealt the parameters out
    _plain_shards: wrappers.PlainShards

    def _finish_making(self) -> None:
        """Load the kernels, so that a build that cannot succeed fails now. A constructor calls this last."""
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
        devices: set[int] = set()
        for group, (_, _, reasons) in zip(self.param_groups, rules, strict=True):
            ours = itertools.filterfalse(reasons.of, group["params"]) if reasons else group["params"]
            devices.update(param.get_device() for param in ours if param.is_cpu or param.is_cuda)
        return devices

    def _choose_libraries(self, rules: Sequence[GroupRules]) -> None:
        """Take those for 8-bit moments if any group needs them. They step the other groups too."""
        bits = 8 if 8 in [each.options.optim_bits for each in rules] else 32
        if bits != self._kernel_bits:
            self._kernels, self._kernel_bits = {}, bits

    def _kernel(self, device: int) -> Kernel:
        if device not in self._kernels:
            self._kernels[device] = library.kernel_for(device, self._kernel_bits)
        return self._kernels[device]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """torch's GradScaler then leaves the unscaling and the skipping to `step`.

        FSDP1's scaler would then no longer tell the other ranks of an overflow, so it keeps that work.
        """
        return self.amp_scaling and not wrappers.has_fsdp1(self._params())

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """torch's Adam sets this for `fused=True`. Here `amp_scaling` alone decides."""

    def _gradient_norm(self, step: Step, scale: float) -> Tensor:
        for ranks, rows in self._plain_shards.among(step.by_row()).items():
            number = step.buckets.number_for(ranks, rows[0])  # even with no gradient here, this rank must join the sum
            for row in rows:
                step.table.rows[row].bucket = number
        torch_params = step.by_torch.each_once() if step.by_torch else {}
        squares = norm.sum_of_squares(step.table, step.buckets, self._kernels, torch_params, scale)
        return self._partition.summed(squares).sqrt()

    def _gathered(self) -> Step:
        """Check all that a step needs, and change nothing."""
        rules = [self._checked(group, is_stepping=True) for group in self.param_groups]
        self._choose_libraries(rules)
        if not self.state and wrappers.has_fsdp1(self._params()):  # it may have wrapped the model after we were made
            self._refuse_what_fsdp1_cannot_save()
        step = Step(self.param_groups, rules, self.state, TorchStep(self) if self._LIKE_TORCH else None)
        step.gather(next(iter(self._kernels.values()), None))
        for device in step.table.devices:
            with self._kernel(device).entered():  # raises during the capture of a CUDA graph
                pass
        return step

    @torch.compiler.disable
    def _update(self, scale: float = 1.0, launch: Callable[[Step, float | Tensor], None] | None = None) -> None:
        limit, step = self._clip_at(), self._gathered()
        if limit is not None and not self.state and set_state_dict.is_making_a_template():
            limit = None  # the other ranks would not come to the sum

        # GradScaler sets these two attributes around the call. Reading them waits for a GPU, as GradScaler itself
        # does with most optimizers, because the counters are kept on the host.
        if self.amp_scaling:
            if getattr(self, "found_inf", False):
                self.grad_norm = (
                    None if limit is None else torch.tensor(math.inf, device=norm.device_for(self._kernels))
                )
                return
            if (loss_scale := getattr(self, "grad_scale", None)) is not None:
                scale /= float(loss_scale)
        factor: float | Tensor = scale
        if limit is not None:  # also with no gradient here, as other ranks may have some
            total = self._gradient_norm(step, scale)
            self.grad_norm = total.float()
            if limit < math.inf:
                factor = (limit / (total + 1e-6)).clamp(max=1) * scale

        self._marks = {}
        torch.autograd.graph.increment_version(step.params)
        step.keep_states()
        if step.by_torch and step.by_torch.taken:
            self._run_beside_torch(step, step.by_torch, factor)
        elif launch:
            launch(step, factor)
        else:
            step.table.run(self._kernels, "step", factor)

    def _run_beside_torch(self, step: Step, by_torch: TorchStep, factor: float | Tensor) -> None:
        if not self._announcement:
            self._announcement = by_torch.announcement()
            logger.warning("opbuild: %s", self._announcement)
        ours = [number for number, row in enumerate(step.table.rows) if row.counter]
        with signals.held_back():
            by_torch.run(ours, lambda rows: step.table.run(self._kernels, "step", factor, rows), factor)
