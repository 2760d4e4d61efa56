"""Turns the ops of a recording into definitions."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from pathlib import Path

from opbuild import cpp_extension
from opbuild.ahead import names
from opbuild.ahead.batch import Wanted
from opbuild.compat import definition, inline, packages, recorded
from opbuild.errors import OpBuildError
from opbuild.kernels import definitions
from opbuild.ops.definition import OpDefinition, Result
from opbuild.problems import Terms
from opbuild.recording import file
from opbuild.targets.gpu import dotted


def _of_a_user(op: file.Op, recording: Path) -> OpDefinition:
    name, summary = op["name"], f"cannot build {op['name']} from {recording}"
    definition.require_valid_name(name)
    written = [str(inline.as_file(name, Path(each).name, lines)) for each, lines in op.get("texts", {}).items()]
    op = op | {"sources": written or op.get("sources", [])}
    gone = [f"{source} has gone" for source in op["sources"] if not Path(source).is_file()]
    if gone or not op["sources"]:
        fix = "put it back, or delete the recording and record again"
        raise OpBuildError(summary, "the op's sources", gone or "it names none", fix)
    answers_for = functools.partial(recorded.answers_in, op)
    defined = definition.of_answers(name, answers_for, Terms(), cuda=op.get("cuda", False))._replace(
        package_store=packages.store_for(name, Path(op["sources"][0])),
        oldest_gpu=(op.get("oldest_gpu", 0), 0),
        accepts_gpu=lambda gpu: dotted(gpu) not in op.get("refused_gpus", ()),
        own_load=(lambda: None) if op.get("opens_others_first") else None,
    )
    if op["kind"] == "builder":
        return defined._replace(result=Result.LIBRARY) if op.get("is_library") else defined
    return cpp_extension.as_torch_would(defined, is_python_module=not op.get("is_library"))


def _definition_of(op: file.Op, recording: Path) -> OpDefinition:
    if op["kind"] == "opbuild":
        return definitions.named(op["name"])
    if op["kind"] == "deepspeed":
        return names.of_deepspeed(op["name"], op.get("accelerator"))
    return _of_a_user(file.with_real_paths(op, recording), recording)


def wanted_in(recordings: Iterable[Path]) -> list[Wanted]:
    """Ops that share a name are numbered from the second on."""
    wanted, seen = [], collections.Counter[str]()
    recorded_ops = [(recording, op) for recording in recordings for op in file.read(recording)]
    for recording, op in recorded_ops:
        seen[op["name"]] += 1
        label = op["name"] if seen[op["name"]] == 1 else f"{op['name']} #{seen[op['name']]}"
        is_ours = op["kind"] == "opbuild" and label in definitions.BUILT_IN
        wanted.append(Wanted(label, functools.partial(_definition_of, op, recording), is_ours=is_ours))
    return wanted
