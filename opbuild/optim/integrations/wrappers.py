"""Detects wrappers that divide a model among ranks but use plain tensors: FSDP1, ZeRO and pipeline stages.

These libraries do not tell the optimizer, so this module inspects parameters' attributes, the heap and the stack.
"""

from __future__ import annotations

import gc
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from opbuild.optim.norm import Ranks

_ZERO_REDUNDANCY = "torch.distributed.optim.zero_redundancy_optimizer"
_FSDP1 = "torch.distributed.fsdp._flat_param"
_PIPELINING = "torch.distributed.pipelining.stage"
_DEEPSPEED_PARTITIONS = ("deepspeed.runtime.zero.", "deepspeed.runtime.bf16_optimizer", "deepspeed.runtime.pipe.")


def callers_in(*modules: str) -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first, whose module's name starts with any of `modules`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if str(frame.f_globals.get("__name__")).startswith(modules))


def zero_redundancy_optimizer() -> Any:
    """Return the ZeroRedundancyOptimizer that is constructing this rank's local optimizer right now, or None."""
    if _ZERO_REDUNDANCY not in sys.modules:
        return None
    return next((frame.f_locals["self"] for frame in callers_in(_ZERO_REDUNDANCY)), None)


def _any_has(params: Sequence[Tensor], attribute: str) -> bool:
    return any(map(hasattr, params, itertools.repeat(attribute)))


def has_fsdp1(params: Sequence[Tensor]) -> bool:
    return _FSDP1 in sys.modules and _any_has(params, "_fsdp_flattened")


def _instances(module: str, name: str) -> list[Any]:
    """Search the heap for the instances of a class. Return [] if the class's module was never imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return [each for each in gc.get_objects() if issubclass(type(each), kind)] if kind else []


def _cannot_sum(divider: str, fix: str) -> NotImplementedError:
    return NotImplementedError(
        f"max_grad_norm needs the whole model's gradients, but {divider} gives this optimizer only a part; "
        f"leave max_grad_norm out, and {fix}"
    )


def _refuse_partial_models(params: Sequence[Tensor]) -> None:
    """Raise if the optimizer has only a part of the model's gradients, and no way to reach the other parts."""
    if any(callers_in(*_DEEPSPEED_PARTITIONS)):
        raise _cannot_sum("DeepSpeed", 'set "gradient_clipping" in its config')
    if _any_has(params, "_in_backward_optimizers"):
        raise _cannot_sum("a step inside the backward pass", "clip each gradient in a hook of your own")
    own = set(map(id, params))
    for stage in _instances(_PIPELINING, "_PipelineStageBase"):
        if stage.group_size > 1 and not own.isdisjoint(map(id, stage.submod.parameters())):
            raise _cannot_sum("a pipeline stage", "clip by a norm that you sum across the stages")


def _fsdp1_shards(params: Sequence[Tensor]) -> dict[Ranks, list[int]]:
    """Return the positions of the parameters that FSDP1 shards, by the ranks that hold the shards."""
    handles: dict[int, Any] = {}
    for handle in _instances(_FSDP1, "FlatParamHandle"):
        if (flat := getattr(handle, "flat_param", None)) is not None:
            handles |= {id(param): handle for param in (flat, *(flat._params or ()), *(flat._shared_params or ()))}
    shards: dict[Ranks, list[int]] = {}
    for row, param in enumerate(params):
        if not has_fsdp1([param]):
            continue
        handle = handles.get(id(param))
        if handle is None:  # gc.freeze() hides objects from gc.get_objects()
            raise _cannot_sum("an FSDP whose process group cannot be found", "call its clip_grad_norm_")
        if handle._fsdp_extension is not None:
            raise _cannot_sum("FSDP1 over tensor parallelism", "use FSDP2, or clip by a norm of your own")
        if handle.uses_sharded_strategy:
            shards.setdefault(Ranks((handle.process_group,), handle.device), []).append(row)
    return shards


class PlainShards:
    """A cache of which parameters are FSDP1 shards. The heap is searched again only when the parameters change."""

    def __init__(self) -> None:
        self._known_for: object = None
        self._rows: dict[Ranks, list[int]] = {}

    def among(self, params: Sequence[Tensor]) -> dict[Ranks, list[int]]:
        """Return the shards' positions in `params`, by their ranks. Raise if the gradient norm cannot be computed."""
        is_flattened = has_fsdp1(params)
        if (identity := (is_flattened, list(map(id, params)))) != self._known_for:
            _refuse_partial_models(params)
            self._rows, self._known_for = _fsdp1_shards(params) if is_flattened else {}, identity
        return self._rows
