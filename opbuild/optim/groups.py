"""Checks the options of an optimizer and of its parameter groups."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from opbuild.optim import layouts, state_options, torch_step
from opbuild.optim.integrations import accelerate_swap, wrappers
from opbuild.optim.kernels import abi, hyperparameters
from opbuild.optim.kernels.hyperparameters import boolean, whole_number
from opbuild.optim.state_options import StateOptions
from opbuild.optim.step import GroupRules
from opbuild.optim.torch_step import TorchFallback

# ZeroRedundancyOptimizer copies the optimizer's arguments into each group, so a group may repeat these options.
OF_THE_WHOLE_OPTIMIZER = ("max_grad_norm", "amp_scaling", "adamw_mode", "adam_w_mode")


class CheckedGroups(torch.optim.Optimizer):
    """An optimizer that stores opbuild's options, and checks each parameter group against them."""

    _LIKE_TORCH = False  # True for Adam and AdamW, which keep step counts in tensors and take all of torch's options
    _REFUSED: tuple[str, ...] = ()  # the options of torch's Adam that this class does not have
    defaults: Any = accelerate_swap.WatchedDefaults()
    # Initial attribute values, also for an unpickled optimizer. They cannot be class attributes: Lightning's wrapper
    # subclasses the optimizer's class, so it would find the class's value and not forward to the real optimizer.
    _INITIAL: ClassVar[dict[str, Any]] = {
        "_optim_bits": 32,
        "_offload": False,
        "_seed": None,
        "_was_asked_to_capture": False,
        "_may_repeat": False,
    }
    _was_asked_to_capture: bool  # the user passed `capturable`; the group key is no proof, as torch.compile sets it
    _may_repeat: bool  # whether a group lists a parameter twice

    def _set_missing_attributes(self) -> None:
        """Set each attribute in `_INITIAL` that this instance lacks."""
        for name, value in self._INITIAL.items():
            if not hasattr(self, name):
                setattr(self, name, copy.copy(value))

    def _take_options(self, arguments: Mapping[str, Any]) -> None:
        """Check and store opbuild's own options, given all of a constructor's arguments by name. Call this first."""
        self._set_missing_attributes()
        options = state_options.checked(*(arguments.get(name, False) for name in StateOptions._fields))
        self._optim_bits, self.master_weights, self.fp32_optimizer_states, self.stochastic_rounding = options[:4]
        self._offload = options.offload
        self.amp_scaling = boolean("amp_scaling", arguments["amp_scaling"])
        self.max_grad_norm = arguments["max_grad_norm"]
        self._seed = None if arguments["seed"] is None else whole_number("seed", arguments["seed"], 0)
        self._max_norm()

    @property
    def optim_bits(self) -> int:
        """Return 8 or 32. To change the bits, make another optimizer and load this optimizer's state into it."""
        return self._optim_bits

    @property
    def adam_w_mode(self) -> bool:
        return bool(self.param_groups[0]["decoupled_weight_decay"])

    @adam_w_mode.setter
    def adam_w_mode(self, value: bool) -> None:
        for group in (self.defaults, *self.param_groups):
            group["decoupled_weight_decay"] = boolean("adam_w_mode", value)

    def _max_norm(self) -> float | None:
        """Check `max_grad_norm`, which users may set at any time, and return it as a float or None."""
        limit = self.max_grad_norm
        if limit is not None and limit != math.inf and not hyperparameters.number("max_grad_norm", limit):
            raise ValueError("max_grad_norm must be above 0; None turns clipping off")
        return None if limit is None else float(limit)

    def _refuse(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not support {name}=True; opbuild.AdamW and Adam do")

    def _params(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(group["params"] for group in self.param_groups))

    def _options_of(self, group: Mapping[str, Any]) -> StateOptions:
        return state_options.checked(
            group.get("optim_bits", self._optim_bits),
            group.get("master_weights", self.master_weights),
            group.get("fp32_optimizer_states", self.fp32_optimizer_states),
            group.get("stochastic_rounding", self.stochastic_rounding),
            group.get("offload", self._offload),
        )

    def _is_capturable(self, group: Mapping[str, Any]) -> bool:
        return bool(group.get("capturable")) and self._was_asked_to_capture

    def _fallback_for(self, group: Mapping[str, Any]) -> TorchFallback | None:
        if not self._LIKE_TORCH:
            return None
        return TorchFallback(
            group,
            capturable=self._is_capturable(group),
            differentiable=group["differentiable"] or self.defaults["differentiable"],
            may_repeat=self._may_repeat,
        )

    def _check_keys(self, group: Mapping[str, Any], *, is_stepping: bool) -> None:
        for name in self._REFUSED:
            # Allow `capturable` during a step, as torch.compile sets it. The kernel refuses a real CUDA graph capture.
            if group.get(name) and not (name == "capturable" and is_stepping):
                raise self._refuse(name)
        for name in OF_THE_WHOLE_OPTIMIZER:
            if name in group:
                own = group["decoupled_weight_decay"] if name.endswith("_mode") else getattr(self, name)
                if group[name] != own:
                    raise ValueError(f"{name} is an argument of the optimizer, and cannot be set for one group")

    def _checked(self, group: Mapping[str, Any], *, is_stepping: bool = False) -> GroupRules:
        """Check a group and return its rules. Every step calls this, since schedulers and users modify groups."""
        self._check_keys(group, is_stepping=is_stepping)
        options, fallback = self._options_of(group), self._fallback_for(group)
        is_capturable = self._is_capturable(group)
        if fallback and fallback.mode:  # lr and betas may then be tensors in a graph, which only torch may read
            return GroupRules(abi.Group(), options, fallback, is_capturable, None)
        if self._LIKE_TORCH and not group.get("bias_correction", True):
            warnings.warn(
                "bias_correction=False takes effect here, though torch's class ignores that key", stacklevel=1
            )
        lr = group["lr"]
        is_lr_on_gpu = isinstance(lr, Tensor) and lr.is_cuda and lr.numel() == 1 and lr.is_floating_point()
        is_lr_on_gpu = is_lr_on_gpu and any(param.is_cuda for param in group.get("params", ()))
        numbers = hyperparameters.from_param_group(group, is_lr_on_gpu=is_lr_on_gpu)
        return GroupRules(numbers, options, fallback, is_capturable, lr if is_lr_on_gpu else None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_new_group(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def _check_new_group(self, group: dict[str, Any]) -> None:
        params = group["params"]
        if len(set(map(id, params))) != len(params):
            if not self._LIKE_TORCH:
                raise ValueError("a parameter appears twice in one group")
            self._may_repeat = True
        self._was_asked_to_capture |= bool(group.get("capturable"))
        _, options, fallback, *_ = self._checked(group)
        is_the_users_key = self._LIKE_TORCH and not options.stochastic_rounding  # torch allows any extra key in a group
        if group.get("seed", self._seed) != self._seed and not is_the_users_key:
            raise ValueError("seed is an argument of the optimizer, and cannot be set for one group")
        if fallback:
            for param in filter(fallback.reason_for, params):
                if param.requires_grad:
                    torch_step.check_options(self, fallback, options, param)
        if wrappers.has_fsdp1(params):
            self._refuse_what_fsdp1_cannot_save()
        with_a_shape = itertools.filterfalse(torch.nn.parameter.is_lazy, params)
        layouts.warn_of_unlike_copies(self, filter(options.follows_memory_order, with_a_shape))

    def _refuse_what_fsdp1_cannot_save(self) -> None:
        """Raise for 8-bit or mixed-dtype states: FSDP1 saves many parameters' states in one flat tensor."""
        kinds: dict[torch.dtype, set[tuple[torch.dtype, bool]]] = {}
        for group in self.param_groups:
            options = self._options_of(group)
            for param in (param for param in group["params"] if wrappers.has_fsdp1([param])):
                if options.optim_bits == 8:
                    raise NotImplementedError("FSDP1 cannot save a state with optim_bits=8; use FSDP2, or 32 bits")
                if not hasattr(param, "_is_flat_param"):  # an original parameter, so FSDP1 has use_orig_params=True
                    kinds.setdefault(param.dtype, set()).add((options.moment_dtype(param), options.gives_master(param)))
        if any(len(found) > 1 or (dtype, True) in found for dtype, found in kinds.items()):
            raise NotImplementedError(
                "FSDP1 cannot save states of mixed dtypes with use_orig_params=True; give all groups the same "
                "fp32_optimizer_states and master_weights, and master weights fp32 moments, or use FSDP2"
            )
