"""Connects `opbuild pip` with the builds that pip starts, whose output pip hides. It is a folder that both can see.

A build that no `opbuild pip` has started has a channel of its own, and speaks on its standard error.
"""

from __future__ import annotations

import atexit
import functools
import json
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opbuild import settings
from opbuild.errors import OpBuildError, announce
from opbuild.install import project
from opbuild.system import digest, scratch
from opbuild.targets.gpu import CudaArch

VARIABLE = "OPBUILD_INSTALL_FOLDER"  # sitecustomize has this name too

_Value = TypeVar("_Value")


class Order(NamedTuple):
    """What the command asks of each build."""

    cwd: str = "."
    index_options: tuple[str, ...] = ()
    cuda_archs: tuple[CudaArch, ...] = ()  # those that --cuda-arch names
    allows_downloads: bool = True  # of a ready wheel, by a setup.py
    installed: Mapping[str, object] = {}  # the stamp of each package that was there at the start, by its folder


class Built(NamedTuple):
    """What one BuildExtension has done."""

    package: str
    compiled: int
    reused: int


class Report:
    """All that the builds have sent. Notes are said as they come, each once."""

    def __init__(self) -> None:
        self.built: dict[str, Built] = {}
        self.warnings: list[str] = []  # for the end
        self.failures: dict[str, OpBuildError] = {}  # by their summaries
        self.suspicions: dict[str, OpBuildError] = {}  # these count only if a build fails, and sends no failure
        self.incomplete: set[str] = set()  # the packages that have sent a failure or a warning
        self._said: set[str] = set()

    def take(self, kind: str, value: Any) -> None:
        if kind == "built":
            self.built[value[0]] = Built(*value)
        elif kind in ("failure", "suspicion"):
            (self.failures if kind == "failure" else self.suspicions).setdefault(value[0], OpBuildError(*value))
        elif kind == "incomplete":
            self.incomplete.add(value)
        elif value not in self._said:
            self._said.add(value)
            (self.warnings.append if kind == "warning" else announce)(value)


class Channel:
    """The end that a build holds, and the one that the command reads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._events, self._read = folder, folder / "events", 0
        self._project = project.label(settings.as_path("."))

    @property
    def order(self) -> Order:
        order: Order = pickle.loads((self.folder / "order").read_bytes())
        return order

    @order.setter
    def order(self, order: Order) -> None:
        (self.folder / "order").write_bytes(pickle.dumps(order))

    def _send(self, kind: str, value: object) -> None:
        with open(self._events, "ab", buffering=0) as events:
            events.write(f"{json.dumps([kind, value])}\n".encode())

    def new_events(self) -> Iterator[tuple[str, Any]]:
        with open(self._events, "a+b") as events:
            events.seek(self._read)
            for line in events.read().split(b"\n")[:-1]:
                self._read += len(line) + 1
                yield json.loads(line)

    def say(self, text: str) -> None:
        self._send("note", text)

    def warn_at_the_end(self, text: str) -> None:
        self._send("warning", text)
        self._send("incomplete", self._project)

    def built(self, what: Built) -> None:
        self._send("built", what)

    def fail(self, error: OpBuildError) -> None:
        """Have the error shown at the end, whatever becomes of the exception."""
        self._send("failure", error.args)
        self._send("incomplete", self._project)

    def suspect(self, error: OpBuildError) -> None:
        self._send("suspicion", error.args)

    def remembered(self, key: object, find: Callable[[], _Value]) -> _Value:
        """Return what `find` gives, and ask it only once in a command. pip runs each setup.py several times."""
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
        self.order, self._report = Order(), Report()
        atexit.register(self._finish)

    def _send(self, kind: str, value: object) -> None:
        self._report.take(kind, value)

    def _finish(self) -> None:
        report, has_crashed = self._report, hasattr(sys, "last_value")
        for text in report.warnings:
            announce(text)
        for built in report.built.values():
            announce(f"{built.package}: {built.reused} of {built.compiled + built.reused} objects came from the cache")
        for error in (report.failures or (report.suspicions if has_crashed else {})).values():
            announce(str(error).removeprefix("opbuild: "))


@functools.cache
def current() -> Channel:
    """Return the channel of this build."""
    folder = settings.path(VARIABLE)
    return Channel(folder) if folder and folder.is_dir() else _OwnChannel()
