"""Reads a recording file, and adds ops to it. docs/formats.md describes the format, which must stay readable."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbuild.base.diagnostics import diagnose
from opbuild.errors import OpBuildError, shorten
from opbuild.jit.recording import places
from opbuild.jit.recording.ops import RecordedOp, why_invalid
from opbuild.toolchain.flags import flag_paths

FORMAT = 1
_FORMAT_KEY = "opbuild_recording"
_LARGEST = 64 << 20  # bytes

# The ops that this process has noted, by recording file and then by the op's JSON with real paths.
_noted: dict[Path, dict[str, RecordedOp]] = {}


def _parse(path: Path, data: bytes) -> list[RecordedOp]:
    def damaged(found: str) -> OpBuildError:
        return OpBuildError(
            f"{path} is not a whole recording", found=found, fix="restore it, or delete it and record again"
        )

    if not data:  # a writer was killed before its first op
        return []
    if len(data) > _LARGEST:
        raise damaged(f"it is larger than {_LARGEST >> 20} MiB")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON: {error}") from None
    if not (isinstance(content, dict) and _FORMAT_KEY in content):
        raise damaged(f"it has no {_FORMAT_KEY}")
    if content[_FORMAT_KEY] != FORMAT:
        found = f"format {shorten(str(content[_FORMAT_KEY]), 20)}"
        raise OpBuildError(f"cannot read the recording {path}", f"format {FORMAT}", found, "upgrade opbuild")
    if not isinstance(ops := content.get("ops"), list):
        raise damaged("it has no list of ops")
    for reason in filter(None, map(why_invalid, ops)):
        raise damaged(reason)
    return ops


def _map_strings(value: Any, change: Callable[..., str], *, keeps_spelling: bool = False) -> Any:
    """Return the JSON value with `change` applied to every string, except the texts of inline sources.

    `change` gets `keeps_spelling=True` for a flag whose exact text matters, such as a macro's value. For other strings,
    only the file that a path leads to matters.
    """
    if isinstance(value, dict):
        return {key: item if key == "texts" else _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        is_flags = any(isinstance(item, str) and item.startswith("-") for item in value)
        by_text = flag_paths.without_folders(tuple(value)) if is_flags else []
        return [_map_strings(item, change, keeps_spelling=item in by_text) for item in value]
    return change(value, keeps_spelling=keeps_spelling) if isinstance(value, str) else value


def read(path: Path) -> list[RecordedOp]:
    """Return the recording's ops, with symbols such as ${here} still in their paths."""
    try:
        with path.open("rb") as file:
            ops = _parse(path, file.read(_LARGEST + 1))
    except OSError as error:
        fix = "correct the path, or make the file by running your job with OPBUILD_RECORD set to it"
        raise OpBuildError(f"cannot read the recording {path}", found=str(error.strerror), fix=fix) from None
    if not ops:
        raise OpBuildError(f"the recording {path} holds no op", fix="record a run that gets as far as its ops")
    return ops


def with_real_paths(op: RecordedOp, path: Path) -> RecordedOp:
    resolved: RecordedOp = _map_strings(op, lambda text, **_: places.read(text, path.resolve().parent))
    return resolved


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bytes]:
    """Lock the file and yield its contents. Locking the file itself leaves no lock file in the user's checkout."""
    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # retry if the file was replaced
                    file.seek(0)
                    yield file.read(_LARGEST + 1)
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not unlock if a forked child has the file open


def _replace(path: Path, ops: list[RecordedOp]) -> None:
    """Replace the file atomically. The ops are sorted, so the result does not depend on which process came first."""
    in_order = sorted(ops, key=lambda op: (op["name"], json.dumps(op, sort_keys=True)))
    text = json.dumps({_FORMAT_KEY: FORMAT, "ops": in_order}, indent=1)
    temporary = path.with_name(f".{path.name}.{os.uname().nodename}")  # per node, as a lock may not span nodes
    temporary.write_text(f"{text}\n")
    with contextlib.suppress(OSError):  # some file systems have no modes
        temporary.chmod(path.stat().st_mode)
    temporary.replace(path)


def note(path: Path, op: RecordedOp) -> None:
    """Add the op to the recording. Add this process's earlier ops again: without locks, a writer may drop them."""
    noted, key = _noted.setdefault(path, {}), json.dumps(op)
    if key in noted:
        return
    real = Path(os.path.realpath(path))
    try:
        if real.exists() and not real.is_file():  # such as /dev/null, which the rename would replace
            raise OSError(0, "it is not a regular file")
        written = _map_strings(json.loads(key), places.SymbolWriter(real.parent))
        with _locked(real) as data:
            ops = _parse(path, data)
            every = {json.dumps(each, sort_keys=True): each for each in (*ops, *noted.values(), written)}
            if len(every) != len(ops):
                _replace(real, list(every.values()))
    except OSError as error:
        fix = "set OPBUILD_RECORD to a file in a folder that you can write, on a file system with locks"
        found = diagnose.from_os_error(error, path).text
        raise OpBuildError(f"cannot note {op['name']} in {path}", found=found, fix=fix) from None
    noted[key] = written
