"""Refuses a library whose operators this process has registered already. Opening it would abort Python."""

from __future__ import annotations

import ctypes
import os
import re
import select
import signal
import warnings
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.problems import Kind, Problem

# What a library imports from torch in order to register anything, through any of torch's interfaces.
_REGISTERS = (
    b"_ZN5torch7LibraryC",
    b"aoti_torch_library_init",
    b"_ZN3c1017RegisterOperators",
    b"_ZN5torch6detail10class_base",
)
# The function behind each TORCH_LIBRARY block: its kind, and its namespace with perhaps a dispatch key and a number.
_BLOCK = re.compile(rb"TORCH_LIBRARY_(|FRAGMENT_|IMPL_)init_(\w+?)(?:_[0-9]+)?(?:RN5torch|\0)")
_PATIENCE = 60  # seconds

_blocks_by_op: dict[str, set[tuple[bytes, bytes]]] = {}  # of the libraries that are open


def registers_operators(library: bytes) -> bool:
    return any(symbol in library for symbol in _REGISTERS)


def _refusal(op: str, found: str) -> OpBuildError:
    return Problem(Kind.REGISTERED, found, op).error(f"this version of {op} cannot be loaded into this process")


def _trial_in_a_fork(path: Path) -> str:
    """What the library says as it aborts a copy of this process. Empty if it opens."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads; the copy only opens one library
        child = os.fork()
    if not child:
        try:
            import faulthandler
            import resource

            os.dup2(writer, 2)
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.CDLL(str(path))
        finally:
            os.write(writer, b"\nsurvived")
            os._exit(0)
    os.close(writer)
    printed = b""
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], _PATIENCE)[0] and (block := pipe.read(1 << 16)):
            printed += block
    try:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    except (ProcessLookupError, ChildProcessError):  # the program reaps its own children
        pass
    text = printed.decode(errors="replace")
    if text.endswith("survived"):
        return ""
    return (text.partition("what():")[2].strip() or "opening it ends the process").splitlines()[0]


def _meets_others(kind: bytes, name: bytes, taken: set[bytes]) -> bool:
    """Whether a block registers in a namespace that something else uses."""
    import torch

    if kind == b"IMPL_":  # its name goes on with the dispatch key, and "_" stands for every namespace
        return name.startswith(tuple(namespace + b"_" for namespace in (b"_", *taken)))
    if kind == b"" and name not in taken:
        try:
            torch.library.Library(name.decode(), "DEF")._destroy()  # it may be claimed and have no operator yet
        except (RuntimeError, ValueError):
            return True
    return name in taken


def refuse_a_second_time(op: str, path: Path, library: bytes) -> None:
    """Call this just before a library that registers operators is first opened."""
    import torch

    blocks = set(_BLOCK.findall(library))
    if repeated := blocks & _blocks_by_op.get(op, set()):
        raise _refusal(op, f"an earlier version has registered {min(repeated)[1].decode()}, and torch cannot undo that")
    taken = {name.partition("::")[0].encode() for name in torch._C._dispatch_get_all_op_names()}
    taken |= {namespace for each in _blocks_by_op.values() for _, namespace in each}
    # Adding to a namespace may be right or wrong, and a stripped library does not say what it does. Only torch knows.
    is_in_doubt = not blocks or any(_meets_others(kind, name, taken) for kind, name in blocks)
    if is_in_doubt and (complaint := _trial_in_a_fork(path)):
        raise _refusal(op, complaint[:300])


def note_opened(op: str, library: bytes) -> None:
    _blocks_by_op.setdefault(op, set()).update(_BLOCK.findall(library))
