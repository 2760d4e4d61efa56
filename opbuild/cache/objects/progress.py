"""Shows a build's progress to the user, and tells processes that wait for its lock whether it is still working."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opbuild.errors import announce, logger

_QUIET_ON_A_TERMINAL = 3  # seconds; a shorter build shows no progress
_BETWEEN_LOG_LINES, _LONGEST_SILENCE = 15, 60
# Seconds without CPU use that still count as working. sccache, distcc and slow file systems leave a compiler idle.
_IDLE_GRACE = 20
_LONGEST_OTHER_STEP = 120  # seconds allowed for planning or verifying, in which an op's Python code may hang
_BETWEEN_SAMPLES = 2
_USUAL_WIDTH = 120
_BUSY = 0.1  # the share of one CPU that counts as working
EVENTS = "scratch/events"  # a file in the build folder, with one line of JSON for each event
DONE = "done"
# The events of one compile. QUEUED is sent each second in which other builds leave this build no core.
PLANNED, QUEUED, STARTED, ENDED = "planned", "queued", "started", "ended"
_LIFE_OF_QUEUED = 3  # seconds


class Compile(NamedTuple):
    """The subject of an event."""

    output: str
    name: str  # the source's, for the user
    seconds: float | None  # the expected duration, if an earlier compile of this source has shown it


def _send(kind: str | int, value: object = "", folder: Path = Path()) -> None:
    """Append an event for the parent process. `kind` is one of the above, or the level of the log message `value`."""
    with open(folder / EVENTS, "a") as events:
        events.write(f"{json.dumps([kind, value])}\n")


def note_one_done(*, was_reused: bool = False) -> None:
    _send(DONE, was_reused)


def note_compile(folder: Path, kind: str, subject: Compile) -> None:
    with contextlib.suppress(OSError):  # the disk is full, which the build is about to report
        _send(kind, subject, folder)


class _LogSender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the disk is full, which the build is about to report
            _send(record.levelno, record.getMessage())


def send_the_log_to_the_parent() -> None:
    logger.handlers, logger.propagate = [_LogSender()], False
    logger.setLevel(logging.INFO)


class Progress:
    """A display of what is done and awaited: one changing line on a terminal, and occasional new lines in a log.

    A `total` of 0 means that the number of files is not known.
    """

    def __init__(self, op: str, total: int, say: Callable[[str], None] = announce) -> None:
        self._op, self._total, self._say = op, total, say
        self._planned: dict[str, Compile] = {}  # the compiles that have not started, by output
        self._running: dict[str, tuple[Compile, float]] = {}  # each with its starting time, the earliest first
        self._started = self._last_shown = time.monotonic()
        self._shown, self._done_when_shown, self._queued_until = "", -1, 0.0
        try:
            self._on_a_terminal = sys.stderr.isatty()
        except (ValueError, AttributeError):  # a daemon may have no stderr
            self._on_a_terminal = False

    def note(self, kind: str, subject: Compile) -> None:
        if kind == PLANNED:
            self._planned[subject.output] = subject
        elif kind == QUEUED:
            self._queued_until = time.monotonic() + _LIFE_OF_QUEUED
        else:
            self._planned.pop(subject.output, None)
            self._running.pop(subject.output, None)
            self._running |= {subject.output: (subject, time.monotonic())} if kind == STARTED else {}

    def _seconds_left(self, done: int, now: float) -> float:
        """Return an estimate, or 0 unless each remaining file has a known duration that it has not yet exceeded."""
        left = [(each.seconds or 0) - (now - start) for each, start in self._running.values()]
        left += [each.seconds or 0 for each in self._planned.values()]
        if done + len(left) != self._total or min(left) <= 0:
            return 0
        return max(*left, sum(left) / len(self._running))

    def _text(self, done: int, now: float) -> str:
        of_total = f" of {self._total}" if self._total else ""
        text = f"{self._op}: {done}{of_total} files compiled, {now - self._started:.0f} s"
        if not self._running:
            return text + (", waiting for cores or memory that other builds use" if now < self._queued_until else "")
        [(earliest, _), *others] = self._running.values()
        text += f", waiting for {earliest.name}" + (f" and {len(others)} more" if others else "")
        return text + (f", about {left:.0f} s left" if (left := self._seconds_left(done, now)) >= 1 else "")

    def update(self, done: int) -> None:
        now, done = time.monotonic(), min(done, self._total or done)
        text = self._text(done, now)
        if self._on_a_terminal:
            if now - self._started >= _QUIET_ON_A_TERMINAL and text != self._shown:
                self._redraw(f"opbuild: {text}"[: _terminal_width() - 1])  # a line that wraps cannot be redrawn
                self._shown = text
        elif now - self._last_shown >= (_LONGEST_SILENCE if done == self._done_when_shown else _BETWEEN_LOG_LINES):
            self._say(text)
            self._last_shown, self._done_when_shown = now, done

    def clear(self) -> None:
        if self._shown:
            self._redraw("")
            self._shown = ""

    @staticmethod
    def _redraw(line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"\r\x1b[K{line}")
            sys.stderr.flush()


def _terminal_width() -> int:
    with contextlib.suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_WIDTH
    return _USUAL_WIDTH


def _cpu_seconds(pid: int) -> float | None:
    """Return the CPU time of a process and its descendants, living or ended. Return None if it cannot be read."""
    try:
        import psutil  # imported late, as a short build does not need it
    except ImportError:  # a package's build environment may lack it
        return None
    try:
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
    except (psutil.Error, OSError):
        return None
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


class Activity:
    """A monitor of whether a build is working, which means that it has recently used the CPU or finished a file."""

    def __init__(self) -> None:
        self._last_sign = self._sampled = time.monotonic()
        self._worker: int | None = None
        self._used = 0.0

    def watch(self, worker: int | None) -> None:
        """Count the CPU time of the process `worker` and its descendants as the build's work. None stops that."""
        if worker != self._worker:
            self._worker, self._used = worker, 0.0
            self.note_a_sign()

    def note_a_sign(self) -> None:
        self._last_sign = time.monotonic()

    def is_working(self) -> bool:
        now, worker = time.monotonic(), self._worker
        if worker is None:
            return now - self._last_sign < _LONGEST_OTHER_STEP
        if now - self._sampled >= _BETWEEN_SAMPLES:
            used = _cpu_seconds(worker)
            if used is None or used - self._used >= _BUSY * (now - self._sampled):
                self._last_sign = now
            self._sampled, self._used = now, used or 0.0
        return now - self._last_sign < _IDLE_GRACE
