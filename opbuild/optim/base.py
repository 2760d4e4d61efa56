"""What CPUAdam and FusedAdam share: options, the step, and checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import OpBuildError
from opbuild.kernels import hyperparameters, library
from opbuild.kernels.hyperparameters import switch, whole_number
from opbuild.kernels.library import Kernel
from opbuild.ops import adam_abi as abi
from opbuild.optim import checkpoint, observers, sharding
from opbuild.optim.step import State, Step

_UNSUPPORTED = ("amsgrad", "maximize", "capturable", "differentiable")
_WHOLE_OPTIMIZER = ("fp32_optimizer_states", "max_grad_norm", "master_weights", "stochastic_rounding", "amp_scaling")
_NOT_IN_GROUPS = (*_WHOLE_OPTIMIZER, "adamw_mode", "adam_w_mode", "seed")
_SUSPECT = frozenset((*_UNSUPPORTED, *_NOT_IN_GROUPS))


def closure_loss(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class AdamBase(torch.optim.Optimizer):
    """The base of opbuild's optimizers. A subclass supplies the constructor and `step` of one interface."""

    _PICKLED: tuple[str, ...] = _WHOLE_OPTIMIZER
    profile_hook_step = staticmethod(observers.wrap)  # torch wraps `step` with this

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        *,
        adamw: bool,
        fp32_optimizer_states: bool,
        max_grad_norm: float | None,
        master_weights: bool,
        stochastic_rounding: bool,
        seed: int | None,
        amp_scaling: bool,
    ) -> None:
        self.master_weights = switch("master_weights", master_weights)
        self.fp32_optimizer_states = switch("fp32_optimizer_states", fp32_optimizer_states)
        self.stochastic_rounding = switch("stochastic_rounding", stochastic_rounding)
        self.amp_scaling = switch("amp_scaling", amp_scaling)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._kernels: dict[int, Kernel] = {}
        self._clip_at()
        # Under torch's name, so that the mode survives a checkpoint in either direction.
        defaults = {**defaults, "decoupled_weight_decay": switch("the AdamW mode", adamw)}
        if stochastic_rounding:
            defaults["rounding_seed"] = seed or 0
        elif seed is not None:
            raise ValueError("seed has no effect without stochastic_rounding=True")
        self._checked(defaults)
        super().__init__(params, defaults)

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

    def _clip_at(self) -> float | None:
        limit = self.max_grad_norm
        if limit is not None and limit != math.inf and not hyperparameters.number("max_grad_norm", limit):
            raise ValueError("max_grad_norm must be above 0; None turns clipping off")
        return None if limit is None else float(limit)

    def _checked(self, group: dict[str, Any]) -> abi.Group:
        """Runs at every step as well, since schedulers and users write into groups."""
        for name in _SUSPECT.intersection(group):
            if name in _NOT_IN_GROUPS:
                raise ValueError(f"{name} is an argument of the optimizer, and cannot be set for one group")
            if group[name]:
                raise NotImplementedError(f"{type(self).__name__} does not support {name}=True")
        return hyperparameters.make_group(
            group["lr"],
            group["betas"],
            group["eps"],
            group["weight_decay"],
            decoupled=switch("decoupled_weight_decay", group["decoupled_weight_decay"]),
            bias_correction=switch("bias_correction", group["bias_correction"]),
            seed=whole_number("seed", group["rounding_seed"], 0) if "rounding_seed" in group else 0,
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
            self._kernels[device] = library.kernel_for(device)
        return self._kernels[device]

    def _moment_dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32 if self.fp32_optimizer_states else param.dtype

    def _new_state(self, param: Tensor) -> State:
        zeros = (torch.zeros_like(param, dtype=self._moment_dtype(param), requires_grad=False) for _ in range(2))
        return {"step": 0, **dict(zip(("exp_avg", "exp_avg_sq"), zeros, strict=True))}

    def _launch(self, step: Step, scale: float | Tensor) -> None:
        try:
            step.table.run(self._kernels, "step", scale)
        except (OpBuildError, MemoryError):
            stepped = {id(param) for index, param in enumerate(step.by_row()) if step.table.was_stepped(index)}
            step.uncount(param for param in step.params if id(param) not in stepped)
            raise

    @torch.compiler.disable
    def _update(self, scale: float = 1.0, launch: Callable[[Step, float | Tensor], None] | None = None) -> None:
        limit = self._clip_at()
        options = abi.MASTER * self.master_weights | abi.STOCHASTIC * self.stochastic_rounding
        groups = [self._checked(group) for group in self.param_groups]
        collector = next(iter(self._kernels.values()), None)
        step = Step(self.param_groups, groups, self.state, options, self._new_state, collector)
        for device in step.table.devices:
            self._kernel(device).check_ready()

        # GradScaler sets these two attributes around the call. Reading them waits for a GPU, as GradScaler itself
        # does with most optimizers, because the counters are kept on the host.
        if self.amp_scaling:
            if getattr(self, "found_inf", False):
                self.grad_norm = None if limit is None else torch.tensor(math.inf)
                return
            if (loss_scale := getattr(self, "grad_scale", None)) is not None:
                scale /= float(loss_scale)
        if not step.params:
            self.grad_norm = None if limit is None else torch.tensor(0.0)
            return
        factor: float | Tensor = scale
        if limit is not None:
            norm = sharding.gradient_norm(step.table, self._kernels, step.buckets, scale)
            self.grad_norm = norm.float()
            if limit < math.inf:
                factor = (limit / (norm + 1e-6)).clamp(max=1) * scale

        # Counted first: Python runs a signal handler as soon as a long kernel returns, and the checkpoint that it
        # may save must find the counters in step with the tensors.
        torch.autograd.graph.increment_version(step.params)
        step.count()
        (launch or self._launch)(step, factor)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, checkpoint.Uncast):
                state["state"][key] = value.state
        super().__setstate__(state)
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
            params = dict(enumerate(current["params"]))
            found = {i: state[key] for i, key in enumerate(old["params"]) if state.get(key)}
            for i, count in checkpoint.step_counts(old, found, params).items():
                where, param = f"parameter {i} of group {number}", params[i]
                master = self.master_weights and param.dtype != torch.float32
                own = checkpoint.converted_state(where, found[i], count, param, self._moment_dtype(param), master)
                state[old["params"][i]] = checkpoint.Uncast(own)
        return {**saved, "state": state, "param_groups": groups}
