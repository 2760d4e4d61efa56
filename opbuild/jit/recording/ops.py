"""Turns a spec into the JSON of a recording and back, and checks that JSON. docs/formats.md describes the format."""

from __future__ import annotations

import json
import re
import typing
from pathlib import Path
from typing import Any

from opbuild.base.targets import cpu
from opbuild.base.targets.cpu import CpuTarget
from opbuild.cache.deps.inputs import RECORDED_FIELDS, BuildInputs
from opbuild.errors import shorten
from opbuild.jit.spec import LoadResult, OpSpec
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain import torch_build

RecordedOp = dict[str, Any]

_KINDS = ("opbuild", "deepspeed", "builder", "load", "load_inline")
_TYPES = typing.get_type_hints(BuildInputs)


def _shape_of(kind: Any) -> object:
    """Return the shape of this type in JSON, for `_has_shape`. The shape [x] means a list of items of the shape x."""
    return [_shape_of(typing.get_args(kind)[0])] if typing.get_args(kind) else str if kind is Path else kind


def _from_json(value: Any, kind: Any) -> Any:
    return tuple(_from_json(item, typing.get_args(kind)[0]) for item in value) if typing.get_args(kind) else kind(value)


_OF_A_LEVEL = {name: _shape_of(_TYPES[name]) for name in RECORDED_FIELDS}
_SHAPES = _OF_A_LEVEL | {
    **{"name": str, "kind": str, "accelerator": str, "cuda": bool, "is_library": bool, "opens_others_first": bool},
    **{"oldest_gpu": int, "refused_gpus": [str], "texts": {str: [str]}, "levels": {str: _OF_A_LEVEL}},
}


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        shape_of = (lambda _: shape[str]) if str in shape else shape.get
        return isinstance(value, dict) and all(_has_shape(item, shape_of(key)) for key, item in value.items())
    return type(value) is shape


def why_invalid(op: Any) -> str:
    """Return what is wrong with an op from a recording, or "". People may have edited the file by hand."""
    if not (isinstance(op, dict) and op.get("kind") in _KINDS and re.fullmatch(r"\w+", str(op.get("name", "")))):
        return f"an op has no valid name or kind: {shorten(json.dumps(op), 80)}"
    wrong = [field for field, value in op.items() if not _has_shape(value, _SHAPES.get(field))]
    return f"{op['name']} has an invalid field, {wrong[0]}" if wrong else ""


def to_json(spec: OpSpec) -> RecordedOp:
    """Return the op's JSON for a recording. The result is the same on all CPUs of one architecture."""
    if spec.recorded_as:
        return dict(spec.recorded_as)

    def fields_at(level: CpuTarget) -> RecordedOp:
        return {name: getattr(spec.levels.get(level.name, spec.inputs), name) for name in RECORDED_FIELDS}

    *higher, baseline = cpu.levels_for(cpu_probe.probe().machine)
    fields, levels = fields_at(baseline), {}
    for level in higher:
        if differences := {name: value for name, value in fields_at(level).items() if value != fields[name]}:
            levels[level.name] = differences
    op = {
        "name": spec.name,
        "kind": spec.kind,
        "cuda": spec.cuda,
        "is_library": spec.result is LoadResult.LIBRARY,
        "opens_others_first": spec.opens_others_first,
        "oldest_gpu": spec.oldest_gpu[0],
        "refused_gpus": spec.refused_gpus,
        **fields,
        "levels": levels,
        **({"sources": (), "texts": spec.texts} if spec.texts else {}),
    }
    plain: RecordedOp = json.loads(json.dumps({name: value for name, value in op.items() if value}, default=str))
    return plain


def inputs_in(op: RecordedOp, level: CpuTarget) -> BuildInputs:
    fields = op | op.get("levels", {}).get(level.name, {})
    inputs = BuildInputs(**{name: _from_json(fields[name], _TYPES[name]) for name in RECORDED_FIELDS if name in fields})
    # The recorded toolkit lay on the job's machine. If this machine lacks that folder, the usual search applies.
    cuda_home = inputs.cuda_home if Path(inputs.cuda_home).is_dir() else ""
    return inputs._replace(cuda_home=cuda_home, oldest_standard=torch_build.probe().cxx_standard)
