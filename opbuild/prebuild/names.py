"""Turns the names by which commands and settings mean ops into requests."""

from __future__ import annotations

import difflib
import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from opbuild.errors import OpBuildError
from opbuild.frontends.builder_specs import blamed_on
from opbuild.frontends.builders import OpBuilder
from opbuild.jit.spec import OpRequest
from opbuild.optim.kernels.definitions import BUILT_IN
from opbuild.prebuild.batch import Wanted


def request_named(name: str) -> OpRequest:
    """Return the request for one of ours, `module:Class` for a user's builder, or one of DeepSpeed's."""
    if name in BUILT_IN:
        return OpRequest(BUILT_IN[name])
    return _users_builder(name) if ":" in name else deepspeeds_op(name)


def wanted(name: str, *, is_optional: bool = False) -> Wanted:
    return Wanted(name, functools.partial(request_named, name), is_optional, is_ours=name in BUILT_IN)


def ours(*, needs_cuda: bool) -> list[Wanted]:
    """Return our own ops. A CUDA op is optional unless GPUs were asked for."""
    return [wanted(name, is_optional=op.cuda and not needs_cuda) for name, op in BUILT_IN.items()]


def deepspeeds_builders(accelerator: str | None = None) -> dict[str, Any]:
    """Return DeepSpeed's builder classes, by name. Our two ops stand in for DeepSpeed's, and are not among them."""
    from opbuild.deepspeed import builders

    return builders.by_name(accelerator)


def all_deepspeeds_ops() -> list[Wanted]:
    return [*ours(needs_cuda=False), *(wanted(name, is_optional=True) for name in sorted(deepspeeds_builders()))]


def _users_builder(name: str) -> OpRequest:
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
        return builder._request()


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else ""


def deepspeeds_op(name: str, accelerator: str | None = None) -> OpRequest:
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

    return builders.request_for(known[name]())
