"""Connects `opbuild pip` with the builds that pip starts, whose output pip hides, through a shared folder.

A build outside `opbuild pip` has a private channel, and prints its messages on standard error.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opbuild.base import settings
from opbuild.base.system import digest, scratch
from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError, announce

VARIABLE = "OPBUILD_INSTALL_FOLDER"  # sitecustomize.py repeats this string

_Value = TypeVar("_Value")


class Destination(NamedTuple):
    """Describes where the wheels will be installed, and how the user's Python starts."""

    prefix: Path
    packages: Path  # the folder of modules, which lies in `prefix`
    search_path: tuple[str, ...]
    variables: Mapping[str, str]
    keeps_old_folders: bool  # as --target does without --upgrade


class InstallRequest(NamedTuple):
    """Holds the options of `opbuild pip` that each build needs."""

    cwd: str = "."
    cuda_archs: tuple[CudaArch, ...] = ()  # from --cuda-arch
    fetches_requirements: bool = True  # False under --no-build-isolation
    has_constraints: bool = False  # pip has constraint files, which may apply to build requirements
    destination: Destination | None = None  # None if wheels are not to be checked
    is_only_package: bool = False  # pip installs nothing else, so no other wheel can change the verdict
    index_options: bytes = b""  # pip's options that say where packages come from, pickled, as they hold pip's classes


class Built(NamedTuple):
    """Summarises the work of one BuildExtension."""

    package: str
    compiled: int
    reused: int


class Report:
    """Collects what the builds have sent. Each note is printed once, as it arrives."""

    def __init__(self) -> None:
        self.built: dict[str, Built] = {}
        self.verdicts: dict[str, Any] = {}  # by the packages' names
        self.replaced: dict[str, Path] = {}  # each checkout library that a build overwrote, and its backup
        self.warnings: dict[str, None] = {}  # printed when the command ends
        self.failures: dict[str, OpBuildError] = {}  # by their summaries
        self.suspicions: dict[str, OpBuildError] = {}  # shown only if a build fails and names no cause
        self._said: set[str] = set()

    def take(self, kind: str, key: str, value: Any) -> None:
        if kind != "note":
            getattr(self, kind).setdefault(key, value)
        elif key not in self._said:
            self._said.add(key)
            if sys.stderr.isatty():
                sys.stderr.write("\r\x1b[K")  # pip's spinner may be on this line
            announce(key)

    def errors(self, *, has_failed: bool) -> list[OpBuildError]:
        return list((self.failures or (self.suspicions if has_failed else {})).values())


class Channel:
    """Lets a build send events, and lets `opbuild pip` read them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._events, self._read = folder, folder / "events", 0
        self.has_sent_a_failure = False

    @property
    def request(self) -> InstallRequest:
        request: InstallRequest = pickle.loads((self.folder / "request").read_bytes())
        return request

    @request.setter
    def request(self, request: InstallRequest) -> None:
        (self.folder / "request").write_bytes(pickle.dumps(request))

    def _send(self, kind: str, key: str, value: object = None) -> None:
        with open(self._events, "ab", buffering=0) as events:
            events.write(pickle.dumps((kind, key, value)))

    def relay_to(self, report: Report) -> None:
        """Pass to the report each complete event that was written since the last call."""
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), open(self._events, "rb") as events:
            events.seek(self._read)
            while True:
                report.take(*pickle.load(events))
                self._read = events.tell()

    def say(self, text: str) -> None:
        self._send("note", text)

    def warn_at_the_end(self, text: str) -> None:
        self._send("warnings", text)

    def built(self, what: Built) -> None:
        self._send("built", what.package, what)

    def checked(self, name: str, verdict: object) -> None:
        self._send("verdicts", name, verdict)

    def keep_until_installed(self, library: str) -> None:
        """Keep a copy of a library that an editable build is about to overwrite. The checkout may be in use."""
        self._send("replaced", library, shutil.copy2(library, self.folder / os.urandom(8).hex()))

    def fail(self, error: OpBuildError) -> None:
        """Have the error shown when the command ends, even if the setup script catches the exception."""
        self.has_sent_a_failure = True
        self._send("failures", error.summary, OpBuildError(*error.args))

    def suspect(self, error: OpBuildError) -> None:
        self._send("suspicions", error.summary, OpBuildError(*error.args))

    def remembered(self, key: object, find: Callable[[], _Value]) -> _Value:
        """Return the result of `find`, which runs only once per command. pip runs each setup.py several times."""
        path = self.folder / f"known-{digest.for_value(key)[:16]}"
        if not path.exists():
            path.with_suffix(".new").write_bytes(pickle.dumps(find()))
            path.with_suffix(".new").rename(path)
        value: _Value = pickle.loads(path.read_bytes())
        return value


class _OwnChannel(Channel):
    def __init__(self) -> None:
        super().__init__(scratch.lasting_name())
        self.folder.mkdir()
        self.request, self._report = InstallRequest(), Report()
        atexit.register(self._finish)

    def _send(self, kind: str, key: str, value: object = None) -> None:
        self._report.take(kind, key, value)

    def _finish(self) -> None:
        for text in self._report.warnings:
            announce(text)
        for built in self._report.built.values():
            announce(f"{built.package}: {built.reused} of {built.compiled + built.reused} objects came from the cache")
        for error in self._report.errors(has_failed=hasattr(sys, "last_value")):
            announce(str(error).removeprefix("opbuild: "))


def of_this_process() -> Channel:
    """Return the channel to the `opbuild pip` that has started this process, or else a channel to standard error."""
    folder = settings.path(VARIABLE)
    return Channel(folder) if folder and folder.is_dir() else _OwnChannel()
