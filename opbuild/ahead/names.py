"""Turns the names by which commands and settings mean ops into definitions."""

from __future__ import annotations

import difflib
import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from opbuild.ahead.batch import Wanted
from opbuild.compat.base import OpBuilder
from opbuild.compat.definition import blamed_on
from opbuild.errors import OpBuildError
from opbuild.kernels.definitions import BUILT_IN
from opbuild.ops.definition import OpDefinition


def definition_named(name: str) -> OpDefinition:
    """One of ours, `module:Class` for a user's builder, or one of DeepSpeed's."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    return _of_users_builder(name) if ":" in name else of_deepspeed(name)


def wanted(name: str, *, is_optional: bool = False) -> Wanted:
    return Wanted(name, functools.partial(definition_named, name), is_optional, is_ours=name in BUILT_IN)


def ours(*, needs_cuda: bool) -> list[Wanted]:
    """A CUDA op is optional unless GPUs were asked for."""
    return [wanted(name, is_optional=op.cuda and not needs_cuda) for name, op in BUILT_IN.items()]


def deepspeeds_builders(accelerator: str | None = None) -> dict[str, Any]:
    """The classes, by name. Our two ops stand in for DeepSpeed's, and are not among them."""
    from opbuild.deepspeed import builders

    return builders.by_name(accelerator)


def all_of_deepspeed() -> list[Wanted]:
    return [*ours(needs_cuda=False), *(wanted(name, is_optional=True) for name in sorted(deepspeeds_builders()))]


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


def of_deepspeed(name: str, accelerator: str | None = None) -> OpDefinition:
    summary = f"there is no op named {name!r}"
    try:
        known = deepspeeds_builders(accelerator)
    except OpBuildError as error:
        needed = f"{', '.join(BUILT_IN)}, module:Class, or an op of DeepSpeed's"
        raise OpBuildError(summary, needed, error.found, _suggestion(name, BUILT_IN) or error.fix) from None
    if name not in known:
        names = [*BUILT_IN, *sorted(known)]
        raise OpBuildError(summary, f"one of {', '.join(names)}", fix=_suggestion(name, names))
    from opbuild.deepspeed import builders

    return builders.definition_of(known[name]())
