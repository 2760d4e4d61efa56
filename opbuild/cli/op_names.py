"""Turns the name of an op on the command line into its definition."""

from __future__ import annotations

import difflib
import importlib
import sys
from collections.abc import Iterable

from opbuild.compat.base import OpBuilder
from opbuild.compat.definition import blamed_on
from opbuild.errors import OpBuildError
from opbuild.kernels.definitions import BUILT_IN
from opbuild.ops.definition import OpDefinition


def definition_named(name: str) -> OpDefinition:
    """One of ours, `module:Class` for a user's builder, or one of DeepSpeed's."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    return _of_users_builder(name) if ":" in name else _of_deepspeed(name)


def _of_users_builder(name: str) -> OpDefinition:
    module, _, attribute = name.partition(":")
    if "" not in sys.path and not sys.flags.isolated:
        sys.path.insert(0, "")  # as `python -m opbuild` has it, and the installed script does not
    try:
        builder = getattr(importlib.import_module(module), attribute)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise OpBuildError(f"cannot make the builder {name}", found=str(error), fix="check PYTHONPATH") from None
    if not isinstance(builder, OpBuilder):
        raise OpBuildError(f"{name} is not a subclass of opbuild.OpBuilder")
    with blamed_on(builder):
        return builder._definition()


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else ""


def _of_deepspeed(name: str) -> OpDefinition:
    summary = f"there is no op named {name!r}"
    try:
        from opbuild.deepspeed import builders
    except OpBuildError as error:
        needed = f"{', '.join(BUILT_IN)}, module:Class, or an op of DeepSpeed's"
        raise OpBuildError(summary, needed, error.found, _suggestion(name, BUILT_IN) or error.fix) from None
    known = builders.by_name()
    if name not in known:
        names = [*BUILT_IN, *sorted(known)]
        raise OpBuildError(summary, f"one of {', '.join(names)}", fix=_suggestion(name, names))
    return builders.definition_of(known[name]())
