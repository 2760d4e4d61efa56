"""What all the optimizers share: options, the step, and checkpoints."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbuild.kernels import abi, hyperparameters, library
from opbuild.kernels.hyperparameters import switch, whole_number
from opbuild.kernels.library import Kernel
from opbuild.optim import accelerate_swap, checkpoint, coded_state, observers, sharding
from opbuild.optim.step import MOMENTS, State, Step, make_counter

_ELSEWHERE = {
    "maximize": "opbuild.Adam and opbuild.AdamW do",
    **dict.fromkeys(("amsgrad", "capturable", "differentiable"), "torch.optim.Adam and torch.optim.AdamW do"),
}
_WHOLE_OPTIMIZER = ("fp32_optimizer_states", "max_grad_norm", "master_weights", "stochastic_rounding", "amp_scaling")
_NOT_IN_GROUPS = (*_WHOLE_OPTIMIZER, "adamw_mode", "adam_w_mode", "seed")
_SUSPECT = frozenset((*_ELSEWHERE, *_NOT_IN_GROUPS))
# Rounded to the nearest bf16, a number just above a power of two is unchanged by any factor above this.
_LARGEST_BETA2_FOR_BF16 = 1 - 2**-8 / (1 + 2**-7)


def closure_loss(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class AdamBase(torch.optim.Optimizer):
    """The base of opbuild's optimizers. A subclass supplies the constructor and `step` of one interface."""

    _PICKLED: tuple[str, ...] = (*_WHOLE_OPTIMIZER, "_optim_bits")
    _LIKE_TORCH = False  # whether `step` in a state is a tensor, and `maximize` works
    _has_warned_of_bf16 = False
    profile_hook_step = staticmethod(observers.wrap)  # torch wraps `step` with this
    defaults: Any = accelerate_swap.WatchedDefaults()

    def _take_options(
        self,
        *,
        fp32_optimizer_states: bool | None,
        max_grad_norm: float | None,
        master_weights: bool,
        stochastic_rounding: bool,
        seed: int | None,
        amp_scaling: bool,
        optim_bits: int,
    ) -> None:
        """A constructor calls this first. With None for `fp32_optimizer_states`, `_moment_dtype` chooses."""
        self.master_weights = switch("master_weights", master_weights)
        if optim_bits not in (8, 32):
            raise ValueError(f"optim_bits must be 8 or 32; got {optim_bits!r}")
        self._optim_bits = int(optim_bits)
        self.fp32_optimizer_states: bool | None = self.master_weights or optim_bits == 8 or None
        if fp32_optimizer_states is not None:
            self.fp32_optimizer_states = switch("fp32_optimizer_states", fp32_optimizer_states)
        self.stochastic_rounding = switch("stochastic_rounding", stochastic_rounding)
        self.amp_scaling = switch("amp_scaling", amp_scaling)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._kernels: dict[int, Kernel] = {}
        self._clip_at()
        if seed is not None and not stochastic_rounding:
            raise ValueError("seed has no effect without stochastic_rounding=True")

    def _load_kernels(self) -> None:
        """A build that cannot succeed should fail now, and not after the first backward pass."""
        for device in {p.get_device() for group in self.param_groups for p in group["params"] if p.is_cpu or p.is_cuda}:
            self._kernel(device)

    @property
    def optim_bits(self) -> int:
        """It cannot be set. To change it, make another optimizer and load this one's state into it."""
        return self._optim_bits

    @property
    def adam_w_mode(self) -> bool:
        return bool(self.param_groups[0]["decoupled_weight_decay"])

    @adam_w_mode.setter
    def adam_w_mode(self, value: bool) -> None:
        for group in (self.defaults, *self.param_groups):
            group["decoupled_weight_decay"] = switch("adam_w_mode", value)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """torch's GradScaler then leaves the unscaling and the skipping to `step`."""
        return self.amp_scaling

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """torch's Adam sets this for `fused=True`. Here `amp_scaling` alone decides."""

    def _clip_at(self) -> float | None:
        limit = self.max_grad_norm
        if limit is not None and limit != math.inf and not hyperparameters.number("max_grad_norm", limit):
            raise ValueError("max_grad_norm must be above 0; None turns clipping off")
        return None if limit is None else float(limit)

    def _refuse(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not support {name}=True; {_ELSEWHERE[name]}")

    def _checked(self, group: dict[str, Any], *, is_stepping: bool = False) -> abi.Group:
        """Runs at every step as well, since schedulers and users write into groups."""
        for name in _SUSPECT.intersection(group):
            if name == "seed" and self._LIKE_TORCH and not self.stochastic_rounding:
                continue  # it is the user's own key, as in torch
            if name in _NOT_IN_GROUPS:
                raise ValueError(f"{name} is an argument of the optimizer, and cannot be set for one group")
            # torch.compile writes `capturable` into the groups. A real capture is refused by the kernel.
            is_allowed = (name == "maximize" and self._LIKE_TORCH) or (name == "capturable" and is_stepping)
            if group[name] and not is_allowed:
                raise self._refuse(name)
        if group.get("optim_bits", self._optim_bits) != self._optim_bits:
            raise ValueError("optim_bits is an argument of the optimizer, and cannot be set for one group")
        if self._LIKE_TORCH and not group.get("bias_correction", True):
            warnings.warn(
                "bias_correction=False takes effect here, though torch's class ignores that key", stacklevel=1
            )
        return hyperparameters.make_group(
            group["lr"],
            group["betas"],
            group["eps"],
            group["weight_decay"],
            decoupled=switch("decoupled_weight_decay", group["decoupled_weight_decay"]),
            bias_correction=switch("bias_correction", group.get("bias_correction", True)),
            maximize=switch("maximize", group.get("maximize") or False),
            seed=whole_number("seed", group["rounding_seed"], 0) if "rounding_seed" in group else 0,
            source=group,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._checked({**self.defaults, **param_group})
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        if len(set(map(id, params))) != len(params):
            self.param_groups.pop()
            raise ValueError("a parameter appears twice in one group")

    def _kernel(self, device: int) -> Kernel:
        if device not in self._kernels:
            self._kernels[device] = library.kernel_for(device, self._optim_bits)
        return self._kernels[device]

    def _moment_dtype(self, param: Tensor) -> torch.dtype:
        if self.fp32_optimizer_states is None and param.dtype == torch.float16:
            return torch.float32  # the square of a gradient of 1e-3 would already be lost, and the step explode
        return torch.float32 if self.fp32_optimizer_states else param.dtype

    def _gets_codes(self, param: Tensor) -> bool:
        return self._optim_bits == 8 and param.numel() >= coded_state.LEAST_ELEMENTS

    def _new_state(self, param: Tensor) -> State:
        if self._gets_codes(param):
            return {"step": 0, **coded_state.new(param)}
        dtype = self._moment_dtype(param)
        return {"step": 0, **{name: torch.zeros_like(param, dtype=dtype, requires_grad=False) for name in MOMENTS}}

    def _warn_if_moments_cannot_decay(self, step: Step, groups: list[abi.Group]) -> None:
        for beta2 in (groups[number].beta2 for number in step.groups_with_rounded_moments):
            if beta2 > _LARGEST_BETA2_FOR_BF16 and not self._has_warned_of_bf16:
                warnings.warn(
                    f"exp_avg_sq cannot decay in bf16 at beta2={beta2:g}, as each decrease is rounded away, so the "
                    "steps stay too small once the gradients shrink. Pass fp32_optimizer_states=True or "
                    "stochastic_rounding=True, or use a beta2 of 0.99 or less.",
                    stacklevel=2,
                )
                self._has_warned_of_bf16 = True

    def _as_norm(self, value: float) -> Tensor:
        """For a step that measures none. It lies where a measured one would."""
        return torch.tensor(value, device=library.torch_device(max(self._kernels, default=abi.CPU)))

    @torch.compiler.disable
    def _update(self, scale: float = 1.0, launch: Callable[[Step, float | Tensor], None] | None = None) -> None:
        limit = self._clip_at()
        options = abi.MASTER * self.master_weights | abi.STOCHASTIC * self.stochastic_rounding
        groups = [self._checked(group, is_stepping=True) for group in self.param_groups]
        collector = next(iter(self._kernels.values()), None)
        kinds = {"tensor_counters": self._LIKE_TORCH, "takes_codes": self._optim_bits == 8}
        step = Step(self.param_groups, groups, self.state, options, self._new_state, **kinds)
        step.gather(collector)
        for device in step.table.devices:
            self._kernel(device).check_ready()
        self._warn_if_moments_cannot_decay(step, groups)

        # GradScaler sets these two attributes around the call. Reading them waits for a GPU, as GradScaler itself
        # does with most optimizers, because the counters are kept on the host.
        if self.amp_scaling:
            if getattr(self, "found_inf", False):
                self.grad_norm = None if limit is None else self._as_norm(math.inf)
                return
            if (loss_scale := getattr(self, "grad_scale", None)) is not None:
                scale /= float(loss_scale)
        if not step.params:
            self.grad_norm = None if limit is None else self._as_norm(0.0)
            return
        factor: float | Tensor = scale
        if limit is not None:
            norm = sharding.gradient_norm(step.table, self._kernels, step.buckets, scale)
            self.grad_norm = norm.float()
            if limit < math.inf:
                factor = (limit / (norm + 1e-6)).clamp(max=1) * scale

        torch.autograd.graph.increment_version(step.params)
        step.keep_states()
        if launch:
            launch(step, factor)
        else:
            step.table.run(self._kernels, "step", factor)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, checkpoint.Uncast):
                state["state"][key] = value.state
        super().__setstate__(state)
        if not hasattr(self, "_optim_bits"):  # a pickle of an earlier release
            self._optim_bits = 32
        self.__dict__.setdefault("_kernels", {})  # the next step loads the best kernel for this node
        self.__dict__.setdefault("grad_norm", None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the checkpoints of torch's Adam and AdamW and of DeepSpeed's two Adams."""
        # As the last hook, so that the user's hooks still see the checkpoint as it was saved.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._converted(saved)):
            super().load_state_dict(state_dict)

    def _converted(self, saved: dict[str, Any]) -> dict[str, Any]:
        if [len(g["params"]) for g in saved["param_groups"]] != [len(g["params"]) for g in self.param_groups]:
            return saved  # torch refuses it
        groups, state = [], dict(saved["state"])
        for number, (old, current) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            groups.append(checkpoint.converted_group(old, current))
            self._checked(groups[-1])
            found = {i: state[key] for i, key in enumerate(old["params"]) if state.get(key)}
            for i, count in checkpoint.step_counts(old, current, found).items():
                where, param = f"parameter {i} of group {number}", current["params"][i]
                master = self.master_weights and param.dtype != torch.float32
                counter = make_counter(count, as_tensor=self._LIKE_TORCH)
                moments = None if self._gets_codes(param) else self._moment_dtype(param)
                own = checkpoint.converted_state(where, found[i], counter, param, moments, master)
                state[old["params"][i]] = checkpoint.Uncast(own)
        return {**saved, "state": state, "param_groups": groups}
