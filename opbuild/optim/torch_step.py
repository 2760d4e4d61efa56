"""Falls back to torch's own step for the parameters of opbuild.Adam and AdamW that the kernels cannot take."""

from __future__ import annotations

import collections
import importlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.optim import sharding
from opbuild.optim.kernels import tensors
from opbuild.optim.state_options import SIXTEEN_BIT, StateOptions

_FUNCTIONAL = importlib.import_module("torch.optim.adam")  # torch.optim hides its submodules
_PASSED_ON = (
    *("amsgrad", "capturable", "differentiable", "foreach", "fused"),
    *("lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay"),
)


class TorchFallback:
    """The rule that tells which parameters of one group fall back to torch's step, and why."""

    def __init__(self, group: Mapping[str, Any], *, capturable: bool, differentiable: bool, may_repeat: bool) -> None:
        self.group, self.capturable, self.differentiable = group, capturable, differentiable
        self.mode = ""  # an option that sends the whole group to torch, such as "amsgrad=True"
        if group["amsgrad"] or differentiable:
            self.mode = "amsgrad=True" if group["amsgrad"] else "differentiable=True"
        elif capturable and any(isinstance(beta, Tensor) and beta.is_cuda for beta in group["betas"]):
            self.mode = "capturable=True and betas in CUDA tensors"
        self._repeated: Collection[int] = ()
        if may_repeat:
            self._repeated = {key for key, count in collections.Counter(map(id, group["params"])).items() if count > 1}
        self.needs_python_gather = bool(self.mode or self._repeated)  # the native gatherer checks neither

    def reason_for(self, param: Tensor) -> str:
        """Return why the parameter needs torch's step, or "" if the kernels take it."""
        if self.mode:
            return self.mode
        if param.dtype not in tensors.DTYPES:
            return f"dtype {param.dtype}"
        if not tensors.has_a_kernels_device(param):
            return f"device {param.device}"
        if type(param) is not torch.nn.Parameter and tensors.is_wrapper(shard := sharding.shard_of(param)):
            return f"type {type(shard).__name__}"
        return "two places in one group" if id(param) in self._repeated else ""


def check_options(optimizer: Any, fallback: TorchFallback, options: StateOptions, param: Tensor) -> None:
    """Raise if the fallback to torch's step would ignore an option of opbuild's that affects this parameter."""
    group, is_16_bit = fallback.group, param.dtype in SIXTEEN_BIT
    in_graph = fallback.capturable or fallback.differentiable  # CUDA and autograd graphs miss our clipping and skipping
    asked = {
        "optim_bits=8": options.gives_codes(param) or (fallback.mode and options.optim_bits == 8),
        "offload=True": options.offloads(param),
        "master_weights=True": options.gives_master(param),
        "fp32_optimizer_states=True": options.fp32_optimizer_states and is_16_bit,
        "stochastic_rounding=True": options.stochastic_rounding and is_16_bit,
        "bias_correction=False": not group.get("bias_correction", True),
        "max_grad_norm": in_graph and optimizer.max_grad_norm is not None,
        "amp_scaling=True": in_graph and optimizer.amp_scaling,
    }
    if lost := [name for name, is_asked in asked.items() if is_asked]:
        raise ValueError(
            f"{' and '.join(lost)} cannot apply to a parameter with {fallback.reason_for(param)}, "
            "which needs torch's own step; leave the option out for that parameter's group"
        )


class TorchStep:
    """The part of one optimizer step that falls back to torch."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.taken: dict[int, tuple[Tensor, TorchFallback]] = {}  # the parameters that torch will step, by table row

    def take(self, row: int, where: str, param: Any, fallback: TorchFallback, options: StateOptions) -> None:
        """Add a parameter for torch to step. Raise now, before anything changes, the errors that torch would raise."""
        check_options(self._optimizer, fallback, options, param)
        if param.grad.is_sparse:
            raise RuntimeError(f"{where}: grad is not dense; for sparse gradients there is torch.optim.SparseAdam")
        if param.is_cuda and not fallback.capturable and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{where} cannot be captured in a CUDA graph without capturable=True")
        self.taken[row] = param, fallback

    def unique_params(self) -> dict[int, Tensor]:
        """Return the parameters by table row. A parameter that is listed twice appears under its last row only."""
        return dict({id(param): (row, param) for row, (param, _) in self.taken.items()}.values())

    def announcement(self) -> str:
        """Return the text of the warning that says why parameters fall back to torch."""
        causes = sorted({fallback.reason_for(param) for param, fallback in self.taken.values()})
        is_16_bit = any(param.dtype in SIXTEEN_BIT for param, _ in self.taken.values())
        cost = ", which rounds 16-bit weights to nearest" if is_16_bit else ""
        return f"parameters with {' or '.join(causes)} take torch's own step{cost}"

    def run(self, kernel_rows: Sequence[int], run_kernels: Callable[[range], None], scale: float | Tensor) -> None:
        """Run the kernels' rows and torch's rows in the optimizer's order, which matters if parameters overlap."""
        fallbacks = {row: fallback for row, (_, fallback) in self.taken.items()}
        params_by_row = {row: param for row, (param, _) in self.taken.items()}
        for fallback, segment in itertools.groupby(sorted([*kernel_rows, *self.taken]), fallbacks.get):
            rows = list(segment)
            if fallback:
                group = {**fallback.group, "capturable": fallback.capturable}
                self._step({**group, "params": [params_by_row[row] for row in rows]}, scale)
            else:
                run_kernels(range(rows[0], rows[-1] + 1))

    def _step(self, group: Mapping[str, Any], scale: float | Tensor) -> None:
        lists: list[list[Tensor]] = [[] for _ in range(6)]  # parameters, gradients, three moments and counters
        with torch.set_grad_enabled(self._optimizer.defaults["differentiable"]):
            has_complex = self._optimizer._init_group(group, *lists)
            if isinstance(scale, Tensor) or scale != 1:
                lists[1] = [grad * (scale.to(grad.device) if isinstance(scale, Tensor) else scale) for grad in lists[1]]
            beta1, beta2 = group["betas"]
            settings = {name: group[name] for name in _PASSED_ON}
            _FUNCTIONAL.adam(*lists, has_complex=has_complex, beta1=beta1, beta2=beta2, **settings)
