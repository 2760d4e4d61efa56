"""Turns op names and recordings into a list of the ops to build ahead of time."""

from __future__ import annotations

import collections
import difflib
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.cache.store import inline
from opbuild.errors import OpBuildError
from opbuild.frontends import builder_specs, specs, torch_load
from opbuild.frontends.builders import OpBuilder
from opbuild.jit.recording import file, ops
from opbuild.jit.spec import LoadResult, OpRequest, OpSpec
from opbuild.optim.kernels import definitions
from opbuild.optim.kernels.definitions import BUILT_IN


class WantedOp(NamedTuple):
    """An op to build ahead of time. Unlike an OpRequest, a WantedOp can be pickled and sent to a child process."""

    label: str  # the op's name in messages and reports
    make_request: Callable[[], OpRequest]
    is_optional: bool = False  # if the op cannot be built or run here, leave it out instead of failing
    is_built_in: bool = False  # the label is a key of BUILT_IN


def named(name: str, *, is_optional: bool = False) -> WantedOp:
    return WantedOp(name, functools.partial(_request_for_name, name), is_optional, is_built_in=name in BUILT_IN)


def built_in(*, needs_cuda: bool) -> list[WantedOp]:
    """Return opbuild's own ops. The CUDA ops are optional unless `needs_cuda` is set."""
    return [named(name, is_optional=op.cuda and not needs_cuda) for name, op in BUILT_IN.items()]


def all_of_deepspeed(*, except_for: Collection[str]) -> list[WantedOp]:
    """Return every op that DeepSpeed may load, including opbuild's replacements for its Adam ops."""
    others = (named(name, is_optional=True) for name in sorted(deepspeed_builders()))
    return [op for op in (*built_in(needs_cuda=False), *others) if op.label not in except_for]


def recorded_in(recordings: Iterable[Path]) -> list[WantedOp]:
    """Return the ops in these recordings. A repeated name is labelled "name #2", "name #3" and so on."""
    wanted, seen = [], collections.Counter[str]()
    for recording in recordings:
        for op in file.read(recording):
            seen[op["name"]] += 1
            label = op["name"] if seen[op["name"]] == 1 else f"{op['name']} #{seen[op['name']]}"
            is_built_in = op["kind"] == "opbuild" and label in BUILT_IN
            make_request = functools.partial(_request_for_recorded, op, recording)
            wanted.append(WantedOp(label, make_request, is_built_in=is_built_in))
    return wanted


def deepspeed_builders() -> dict[str, Any]:
    """Return DeepSpeed's builder classes by op name. fused_adam is left out, and cpu_adam is listed as "zenflow"."""
    from opbuild.deepspeed import builders

    return builders.by_name()


def _request_for_name(name: str) -> OpRequest:
    """Return the request for a built-in op, a user's builder named as `module:Class`, or a DeepSpeed op."""
    if name in BUILT_IN:
        return OpRequest(BUILT_IN[name])
    return _request_for_users_builder(name) if ":" in name else _request_for_deepspeed_op(name)


def _request_for_users_builder(name: str) -> OpRequest:
    module, _, attribute = name.partition(":")
    if "" not in sys.path and not sys.flags.isolated:
        sys.path.insert(0, "")  # let the `opbuild` script search the working directory, as `python -m opbuild` does
    try:
        builder = getattr(importlib.import_module(module), attribute)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise OpBuildError(f"cannot make the builder {name}", found=str(error), fix="check PYTHONPATH") from None
    if not isinstance(builder, OpBuilder):
        raise OpBuildError(f"{name} is not a subclass of opbuild.OpBuilder")
    with builder_specs.errors_reported_as_from(builder):
        return builder._request()


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else ""


def _request_for_deepspeed_op(name: str, accelerator: str | None = None) -> OpRequest:
    summary = f"there is no op named {name!r}"
    try:
        from opbuild.deepspeed import builders

        known = builders.by_name(accelerator)
    except OpBuildError as error:
        needed = f"{', '.join(BUILT_IN)}, module:Class, or an op of DeepSpeed's"
        raise OpBuildError(summary, needed, error.found, _suggestion(name, BUILT_IN) or error.fix) from None
    if name not in known:
        names = [*BUILT_IN, *sorted(known)]
        raise OpBuildError(summary, f"one of {', '.join(names)}", fix=_suggestion(name, names))
    return builders.request_for(known[name]())


def _spec_of_recorded(op: ops.RecordedOp, recording: Path) -> OpSpec:
    name, texts = op["name"], op.get("texts", {})
    specs.require_valid_name(name)
    op = op | {"sources": list(map(str, inline.write(name, texts))) or op.get("sources", [])}
    gone = [f"{source} has gone" for source in op["sources"] if not Path(source).is_file()]
    if gone or not op["sources"]:
        fix = "put it back, or delete the recording and record again"
        raise OpBuildError(f"cannot build {name} from {recording}", "the op's sources", gone or "it names none", fix)
    spec = specs.make(name, op["kind"], functools.partial(ops.inputs_in, op), cuda=op.get("cuda", False))._replace(
        texts=texts,
        oldest_gpu=(op.get("oldest_gpu", 0), 0),
        refused_gpus=tuple(op.get("refused_gpus", ())),
        opens_others_first=op.get("opens_others_first", False),
    )
    if op["kind"] == "builder":
        return spec._replace(result=LoadResult.LIBRARY) if op.get("is_library") else spec
    return torch_load.with_torchs_semantics(spec, is_python_module=not op.get("is_library"))


def _request_for_recorded(op: ops.RecordedOp, recording: Path) -> OpRequest:
    if op["kind"] == "opbuild":
        return OpRequest(definitions.named(op["name"]))
    if op["kind"] == "deepspeed":
        return _request_for_deepspeed_op(op["name"], op.get("accelerator"))
    return OpRequest(_spec_of_recorded(file.with_real_paths(op, recording), recording))
