"""Shows a build's progress to the user, and tells processes that wait for its lock whether it is still working."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time
from collections.abc import Callable

from opbuild.errors import announce, logger

_QUIET_ON_A_TERMINAL = 3  # seconds; a shorter build shows no progress
_BETWEEN_LOG_LINES, _LONGEST_SILENCE = 15, 60
# Seconds without CPU use that still count as working. sccache, distcc and slow file systems leave a compiler idle.
_IDLE_GRACE = 20
_LONGEST_OTHER_STEP = 120  # seconds allowed for planning or verifying, in which an op's Python code may hang
_BETWEEN_SAMPLES = 2
_BUSY = 0.1  # the share of one CPU that counts as working
EVENTS = "scratch/events"  # a file in the build folder, with one line of JSON for each event
COMPILED, REUSED = "compiled", "reused"


def _send(kind: str | int, text: str = "") -> None:
    """Append an event for the parent process. `kind` is COMPILED, REUSED, or the level of the log message `text`."""
    with open(EVENTS, "a") as events:
        events.write(f"{json.dumps([kind, text])}\n")


def note_one_done(*, was_reused: bool = False) -> None:
    _send(REUSED if was_reused else COMPILED)


class _LogSender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the disk is full, which the build is about to report
            _send(record.levelno, record.getMessage())


def send_the_log_to_the_parent() -> None:
    logger.handlers, logger.propagate = [_LogSender()], False
    logger.setLevel(logging.INFO)


class Progress:
    """A display of how many files are done: one changing line on a terminal, and occasional new lines in a log."""

    def __init__(self, op: str, total: int, say: Callable[[str], None] = announce) -> None:
        self._op, self._total, self._say = op, total, say
        self._compiled, self._expected_end = 0, 0.0
        self._started = self._last_shown = time.monotonic()
        self._shown, self._done_when_shown = "", -1
        try:
            self._on_a_terminal = sys.stderr.isatty()
        except (ValueError, AttributeError):  # a daemon may have no stderr
            self._on_a_terminal = False

    def update(self, compiled: int, reused: int = 0) -> None:
        now, done = time.monotonic(), min(compiled + reused, self._total)
        if compiled and compiled != self._compiled:  # the count starts again at 0 if the worker is replaced
            self._compiled, self._expected_end = compiled, now + (now - self._started) / compiled * (self._total - done)
        text = f"{self._op}: {done} of {self._total} files compiled, {now - self._started:.0f} s"
        if self._expected_end > now + 1:
            text += f", about {self._expected_end - now:.0f} s more"
        if self._on_a_terminal:
            if now - self._started >= _QUIET_ON_A_TERMINAL and text != self._shown:
                self._redraw(f"opbuild: {text}")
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


def _cpu_seconds(pid: int) -> float | None:
    """Return the CPU time of a process and its descendants, living or ended. Return None if it cannot be read."""
    import psutil  # imported late, as a short build does not need it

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
