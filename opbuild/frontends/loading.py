"""Loads a user's op for any front end."""

from __future__ import annotations

from types import ModuleType

from opbuild import settings
from opbuild.errors import announce
from opbuild.library.op import LoadedOp
from opbuild.library.spec import OpRequest
from opbuild.loader import importable, load


def load_op(request: OpRequest) -> LoadedOp:
    """Load the op, note it in any recording, and let its module be imported by its name."""
    spec, op = request.spec, load.load_current(request)
    if recording := settings.recording():
        from opbuild.recording import file, ops

        file.note(recording, ops.to_json(spec))
    if isinstance(op.handle, ModuleType) and vars(op.handle).get("__file__") == str(op.info.path):
        importable.offer(spec.name, op.handle)
    if request.verbose:
        announce(f"loaded {spec.name} for {op.info.target} from {op.info.path}")
    return op
