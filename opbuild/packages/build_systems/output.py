"""Keeps a copy of all that a build prints, and finds in it why CMake or Meson has failed."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
import threading
from collections.abc import Iterator

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.errors import shorten

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_CMAKES_ERROR = re.compile(r"(?m)^CMake Error.*(?:\n+  .*)*")
_MESONS_ERROR = re.compile(r"(?m)^(?:.*meson\.build:[0-9]+:[0-9]+: )?ERROR: .*")
_CONFIGURE_ENDS = re.compile(r"(?m)^-- (Configuring incomplete|Build files have been written)")
# Scripts often try `make clean` before there is a Makefile, which is no failure of the build.
_BUILD_STOPS = re.compile(r"(?m)^(?:ninja: build stopped|g?make(?:\[[0-9]+\])?: \*\*\* (?!No rule.* .\w*clean\W))")
_MOST_ERRORS = 3
_POLL_INTERVAL = 0.02  # seconds


class Output:
    """What this process and its children have written to standard output and standard error."""

    def __init__(self) -> None:
        self._data, self._is_over = bytearray(), threading.Event()

    @property
    def text(self) -> str:
        return without_colour(os.fsdecode(bytes(self._data)))

    def _pass_on(self, destinations: dict[int, int]) -> None:
        """Copy from each pipe to its destination. The end of a pipe may never come, as sccache's server holds it."""
        while True:
            was_over = self._is_over.is_set()
            ready = select.select(list(destinations), [], [], 0 if was_over else _POLL_INTERVAL)[0]
            for pipe in ready:
                self._data += (data := os.read(pipe, 1 << 16))
                with contextlib.suppress(OSError), open(destinations[pipe], "wb", closefd=False) as destination:
                    destination.write(data)
            if was_over and not ready:
                return

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        _flush()
        originals, first = {1: os.dup(1), 2: os.dup(2)}, os.pipe()
        pipes = {1: first, 2: first if os.path.sameopenfile(1, 2) else os.pipe()}  # one pipe keeps the lines in order
        for number, (_, writer) in pipes.items():
            os.dup2(writer, number)
        thread = threading.Thread(target=self._pass_on, args=({pipes[n][0]: originals[n] for n in pipes},), daemon=True)
        thread.start()
        try:
            yield
        finally:
            _flush()
            for number, original in originals.items():
                os.dup2(original, number)
            self._is_over.set()
            thread.join()
            for descriptor in {*originals.values(), *pipes[1], *pipes[2]}:
                os.close(descriptor)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def since_the_last_command(text: str) -> str:
    """Return what ninja shows of the first failed command, or else what make has printed since its last step began."""
    before = _BUILD_STOPS.split(text)[0]
    starts = re.search(r"(?m)^FAILED: ", before) or [None, *re.finditer(r"(?m)^\[ *[0-9]+%\] ", before)][-1]
    return before[starts.start() :] if starts else before


def configure_errors(text: str) -> list[Problem]:
    """Return the first errors of CMake or Meson itself. Each of CMake's takes two lines: its place, and its text."""
    lines = []
    for error in [*dict.fromkeys(_CMAKES_ERROR.findall(text) or _MESONS_ERROR.findall(text))][:_MOST_ERRORS]:
        place, _, message = error.partition("\n")
        lines += [place, f"    {' '.join(message.split())}"] if message else [place]
    return [Problem(Kind.UNEXPLAINED, shorten(line)) for line in lines]


def has_stopped_building(text: str) -> bool:
    return bool(_BUILD_STOPS.search(text))


def has_stopped_configuring(text: str) -> bool:
    """Return whether CMake's last attempt has failed. A script may try again with other options."""
    return _CONFIGURE_ENDS.findall(text)[-1:] == ["Configuring incomplete"]
