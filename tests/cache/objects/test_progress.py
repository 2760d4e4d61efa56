import io
import os
import pty
import re
import subprocess
import sys
import time

import pytest

from opbuild.cache.objects import progress
from opbuild.cache.objects.progress import Compile
from tests import support


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


def test_a_log_gets_a_whole_line_when_there_is_news_and_at_least_each_minute(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    shown = progress.Progress("op", 3)
    for clock[0] in range(100):
        shown.update(1 if clock[0] < 20 else 2)
    lines = [f"opbuild: op: {done} of 3 files compiled, {at} s\n" for done, at in ((1, 15), (2, 30), (2, 90))]
    assert log.getvalue() == "".join(lines)


@pytest.mark.slow
def test_a_terminal_gets_one_line_that_changes_and_is_then_cleared(cache, tmp_path):
    slow = support.wrapper(tmp_path, first=support.when_compiling("sleep 3.5"))
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", support.LOAD], env=support.environment(CXX=slow), stderr=theirs, check=True)
    _, *redrawn, last = os.read(ours, 1 << 16).decode().split("\r\x1b[K")
    assert any(
        re.fullmatch(r"opbuild: tiny: 0 of 1 files compiled, .* s, waiting for tiny.c", line) for line in redrawn
    )
    assert "\n" not in "".join(redrawn)
    assert last == ""


@pytest.mark.slow
@pytest.mark.parametrize(("shell", "is_working"), [("while :; do :; done", True), ("sleep 600", False)])
def test_compilers_that_use_the_cpu_are_working_and_idle_ones_are_not(monkeypatch, shell, is_working):
    monkeypatch.setattr(progress, "_IDLE_GRACE", 1)
    monkeypatch.setattr(progress, "_BUSY", 0.02)  # other tests are using the CPU too
    activity = progress.Activity()
    with subprocess.Popen(["sh", "-c", f"({shell}); :"], start_new_session=True) as build:
        activity.watch(build.pid)
        time.sleep(2.1)
        found = activity.is_working()
        os.killpg(build.pid, 9)
    assert found == is_working


def test_a_builder_that_hangs_outside_its_compilers_stops_working_too(clock):
    activity = progress.Activity()
    assert activity.is_working()
    clock[0] = 600
    assert not activity.is_working()


@pytest.mark.parametrize(
    ("long", "last", "total", "estimate"),
    [
        (300, 50, 4, ", about 280 s left"),
        (30, 90, 4, ", about 90 s left"),
        (None, 50, 4, ""),
        (300, None, 4, ""),
        (15, 50, 4, ""),
        (300, 50, 5, ""),
    ],
)
def test_the_awaited_source_is_named_and_an_estimate_needs_every_duration(clock, long, last, total, estimate):
    shown = progress.Progress("op", total, (lines := []).append)
    shown.note(progress.PLANNED, Compile("last.o", "last.cpp", last))
    for name, seconds in (("first.cpp", None), ("long.cu", long), ("short.cpp", 40)):
        shown.note(progress.STARTED, Compile(f"{name}.o", name, seconds))
    shown.note(progress.ENDED, Compile("first.cpp.o", "first.cpp", None))
    clock[0] = 20
    shown.update(1)
    assert lines == [f"op: 1 of {total} files compiled, 20 s, waiting for long.cu and 1 more{estimate}"]


def test_a_build_of_unknown_size_says_that_it_waits_for_other_builds(clock):
    shown = progress.Progress("op", 0, (lines := []).append)
    clock[0] = 20
    shown.note(progress.QUEUED, Compile("k.o", "k.cpp", None))
    shown.update(7)
    assert lines == ["op: 7 files compiled, 20 s, waiting for cores or memory that other builds use"]


def test_a_count_that_starts_again_is_shown(clock):
    shown = progress.Progress("op", 2, (lines := []).append)
    shown.update(1)
    clock[0] = 100
    shown.update(0)
    assert lines == ["op: 0 of 2 files compiled, 100 s"]
