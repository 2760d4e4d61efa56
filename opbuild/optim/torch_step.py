"""Leaves to torch's own step the parameters of opbuild.Adam and AdamW that our kernels cannot take."""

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
MODES = ("amsgrad", "capturable", "differentiable")
_PASSED_ON = (*MODES, "lr", "weight_decay", "eps", "maximize", "foreach", "fused", "decoupled_weight_decay")


class Reasons:
    """Tells why a parameter of one group needs torch's step."""

    def __init__(self, group: Mapping[str, Any], *, capturable: bool, differentiable: bool, may_repeat: bool) -> None:
        self.group, self.capturable, self.differentiable = group, capturable, differentiable
        self.mode = ""  # a reason that holds for the whole group
        if group["amsgrad"] or capturable or differentiable:
            self.mode = f"{next(itertools.compress(MODES, (group['amsgrad'], capturable, differentiable)))}=True"
        self._repeated: Collection[int] = ()
        if may_repeat:
            self._repeated = {key for key, count in collections.Counter(map(id, group["params"])).items() if count > 1}
        self.escape_the_gatherer = bool(self.mode or self._repeated)  # the native one looks only at tensors

    def of(self, param: Tensor) -> str:
        """Return the reason, or nothing if the kernels take the parameter."""
        if self.mode:
            return self.mode
        if param.dtype not in tensors.DTYPES:
            return f"dtype {param.dtype}"
        if not tensors.has_a_kernels_device(param):
            return f"device {param.device}"
        if type(param) is not torch.nn.Parameter and tensors.is_wrapper(shard := sharding.shard_of(param)):
            return f"type {type(shard).__name__}"
        return "two places in one group" if id(param) in self._repeated else ""


def check_options(optimizer: Any, reasons: Reasons, options: StateOptions, param: Tensor) -> None:
    """Raise if one of our options would have changed this parameter's step, and torch's step cannot apply it."""
    group, is_narrow = reasons.group, param.dtype in SIXTEEN_BIT
    is_recorded = reasons.capturable or reasons.differentiable  # our norm and our skips are in neither kind of graph
    asked = {
        "optim_bits=8": options.gives_codes(param) or (reasons.mode and options.optim_bits == 8),
        "master_weights=True": options.gives_master(param),
        "fp32_optimizer_states=True": options.fp32_optimizer_states and is_narrow,
        "stochastic_rounding=True": options.stochastic_rounding and is_narrow,
        "bias_correction=False": not group.get("bias_correction", True),
        "max_grad_norm": is_recorded and optimizer.max_grad_norm is not None,
        "amp_scaling=True": is_recorded and optimizer.amp_scaling,
    }
    if lost := [name for name, is_asked in asked.items() if is_asked]:
        raise ValueError(
            f"{' and '.join(lost)} cannot apply to a parameter with {reasons.of(param)}, which needs torch's own step; "
            "leave the option out for that parameter's group"
        )


class TorchStep:
    """Torch's part of one step."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.taken: dict[int, tuple[Tensor, Reasons]] = {}  # the parameters that torch will step, by table row

    def take(self, row: int, where: str, param: Any, reasons: Reasons, options: StateOptions) -> None:
        """Keep a parameter for torch's step. Raise now what that would raise later."""
        check_options(self._optimizer, reasons, options, param)
        if param.grad.is_sparse:
            raise RuntimeError(f"{where}: grad is not dense; for sparse gradients there is torch.optim.SparseAdam")
        if param.is_cuda and not reasons.capturable and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{where} cannot be captured in a CUDA graph without capturable=True")
        self.taken[row] = param, reasons

    def each_once(self) -> dict[int, Tensor]:
        """Return the parameters by their rows. One that is listed twice has only one of them."""
        return dict({id(param): (row, param) for row, (param, _) in self.taken.items()}.values())

    def announcement(self) -> str:
        causes = sorted({reasons.of(param) for param, reasons in self.taken.values()})
        is_narrow = any(param.dtype in SIXTEEN_BIT for param, _ in self.taken.values())
        cost = ", which rounds 16-bit weights to nearest" if is_narrow else ""
        return f"parameters with {' or '.join(causes)} take torch's own step{cost}"

    def run(self, kernel_rows: Sequence[int], run_kernels: Callable[[range], None], scale: float | Tensor) -> None:
        """Step every row in the optimizer's order, which matters where parameters overlap."""
        reasons_by_row = {row: reasons for row, (_, reasons) in self.taken.items()}
        params_by_row = {row: param for row, (param, _) in self.taken.items()}
        for reasons, stretch in itertools.groupby(sorted([*kernel_rows, *self.taken]), reasons_by_row.get):
            rows = list(stretch)
            if reasons:
                group = {**reasons.group, "capturable": reasons.capturable}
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
