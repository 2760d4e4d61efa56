import io
import os
import pty
import subprocess
import sys
import time

import pytest

from opbuild.cache.objects import progress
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
        shown.update(compiled=0, reused=1 if clock[0] < 20 else 2)
    lines = [f"opbuild: op: {done} of 3 files compiled, {at} s\n" for done, at in ((1, 15), (2, 30), (2, 90))]
    assert log.getvalue() == "".join(lines)


@pytest.mark.slow
def test_a_terminal_gets_one_line_that_changes_and_is_then_cleared(cache, tmp_path):
    slow = support.wrapper(tmp_path, first=support.when_compiling("sleep 3.5"))
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", support.LOAD], env=support.environment(CXX=slow), stderr=theirs, check=True)
    _, *redrawn, last = os.read(ours, 1 << 16).decode().split("\r\x1b[K")
    assert any(line.startswith("opbuild: tiny: 0 of 1 files compiled, ") for line in redrawn)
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


def test_the_rest_is_estimated_from_the_files_that_were_really_compiled(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    shown = progress.Progress("op", 10)
    clock[0] = 20
    shown.update(compiled=2, reused=5)
    assert log.getvalue() == "opbuild: op: 7 of 10 files compiled, 20 s, about 30 s more\n"


def test_a_count_that_starts_again_is_shown(clock):
    shown = progress.Progress("op", 2, (lines := []).append)
    shown.update(1)
    clock[0] = 100
    shown.update(0)
    assert lines == ["op: 0 of 2 files compiled, 100 s"]
