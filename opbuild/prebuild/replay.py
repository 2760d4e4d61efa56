"""Turns the ops of a recording into requests."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from pathlib import Path

from opbuild.cache.store import inline
from opbuild.errors import OpBuildError
from opbuild.frontends import specs, torch_load
from opbuild.jit.recording import file, ops
from opbuild.jit.spec import OpRequest, OpSpec, Result
from opbuild.optim.kernels import definitions
from opbuild.prebuild import names
from opbuild.prebuild.batch import Wanted


def _users_spec(op: ops.Op, recording: Path) -> OpSpec:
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
        return spec._replace(result=Result.LIBRARY) if op.get("is_library") else spec
    return torch_load.with_torchs_semantics(spec, is_python_module=not op.get("is_library"))


def _request_for(op: ops.Op, recording: Path) -> OpRequest:
    if op["kind"] == "opbuild":
        return OpRequest(definitions.named(op["name"]))
    if op["kind"] == "deepspeed":
        return names.deepspeeds_op(op["name"], op.get("accelerator"))
    return OpRequest(_users_spec(file.with_real_paths(op, recording), recording))


def wanted_in(recordings: Iterable[Path]) -> list[Wanted]:
    """Return the recorded ops. Ops that share a name are numbered from the second on."""
    wanted, seen = [], collections.Counter[str]()
    recorded_ops = [(recording, op) for recording in recordings for op in file.read(recording)]
    for recording, op in recorded_ops:
        seen[op["name"]] += 1
        label = op["name"] if seen[op["name"]] == 1 else f"{op['name']} #{seen[op['name']]}"
        is_ours = op["kind"] == "opbuild" and label in definitions.BUILT_IN
        wanted.append(Wanted(label, functools.partial(_request_for, op, recording), is_ours=is_ours))
    return wanted
