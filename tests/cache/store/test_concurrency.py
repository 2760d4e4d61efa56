"""Real processes, real signals. Only NFS's behaviour is faked."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests import support
from tests.support import BEST, LOAD, load, python, start, wait_for, when_compiling, wrapper


def origins(processes):
    results = [process.communicate(timeout=300) for process in processes]
    assert all(process.returncode == 0 for process in processes), results
    return sorted(out.split()[1] for out, _ in results), "".join(err for _, err in results)


@pytest.fixture
def gate(tmp_path):
    """A compiler that writes its pid to `entered`, and then stands still until `open` exists."""
    action = f"echo $$ >> {tmp_path}/entered; while [ ! -e {tmp_path}/open ]; do sleep 0.05; done; . {tmp_path}/open"
    yield wrapper(tmp_path, first=when_compiling(action))
    (tmp_path / "open").touch()


def builder_at(gate, code=LOAD):
    process = start(code, CXX=gate)
    wait_for(lambda: gate.with_name("entered").exists() and gate.with_name("entered").read_text())
    return process


def release(gate, then=""):
    gate.with_name("next").write_text(then)
    gate.with_name("next").rename(gate.with_name("open"))


def waiters_on(builder, gate, count=3):
    waiters = [start(CXX=gate) for _ in range(count)]
    for waiter in waiters:
        assert f"for pid {builder.pid} on" in waiter.stderr.readline()
    return waiters


def test_many_ranks_make_one_compile_and_say_whom_they_wait_for(cache, gate):
    builder = builder_at(gate)
    waiters = waiters_on(builder, gate)
    release(gate)
    assert origins([builder, *waiters])[0] == ["built", "cache", "cache", "cache"]


def test_every_rank_raises_the_real_cause_of_one_failed_build(cache, gate):
    builder = builder_at(gate)
    waiters = waiters_on(builder, gate)
    release(gate, "echo 'k.cpp:1: error: the real cause'; exit 1")
    messages = {process.communicate(timeout=300)[1].rpartition("OpBuildError: ")[2] for process in (builder, *waiters)}
    [message] = messages
    assert "error: the real cause" in message
    assert Path(message.split()[-1]).is_file()
    assert len(gate.with_name("entered").read_text().split()) == 1
    release(gate)
    assert load(CXX=gate) == (BEST, "built")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_the_compilers_end_and_the_next_caller_builds_at_once(cache, gate, how):
    # A background job inherits an ignored SIGINT.
    builder = builder_at(gate, f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {LOAD}")
    builder.send_signal(how)
    builder.communicate(timeout=60)
    status = Path(f"/proc/{gate.with_name('entered').read_text().strip()}/status")
    wait_for(lambda: "zombie" in support.run("cat", status, ok=None).stdout or not status.exists())
    done = python(LOAD)
    assert done.stdout.split() == [BEST, "built"]
    assert "waiting" not in done.stderr
    support.cli("cache", "prune")
    assert not list(cache.glob("*/staging/*"))
    wait_for(lambda: not list(Path(os.environ["TMPDIR"]).glob(f"opbuild-build-*-{builder.pid}-*")))


@pytest.mark.slow
def test_a_build_that_outlasts_the_timeout_is_waited_for(cache, gate, monkeypatch):
    monkeypatch.setenv("OPBUILD_LOCK_TIMEOUT", "0.2")
    builder = builder_at(gate)
    waiters = waiters_on(builder, gate)
    time.sleep(4)  # past the least timeout too
    release(gate)
    assert origins([builder, *waiters])[0] == ["built", "cache", "cache", "cache"]


@pytest.mark.parametrize("stuck_part", ["builder", "compiler"])
@pytest.mark.slow
def test_one_waiter_takes_over_from_a_stuck_build_and_pruning_harms_neither(cache, gate, stuck_part):
    stuck = builder_at(gate, f"from opbuild.cache.objects import progress; progress._IDLE_GRACE = 3; {LOAD}")
    stopped = stuck.pid if stuck_part == "builder" else int(gate.with_name("entered").read_text())
    os.kill(stopped, signal.SIGSTOP)
    support.cli("cache", "clear")
    try:
        found, messages = origins([start(OPBUILD_LOCK_TIMEOUT=0.2) for _ in range(3)])
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert found == ["built", "cache", "cache"]
    assert (
        f"stopped waiting after 0.2 s (OPBUILD_LOCK_TIMEOUT) with no sign of work on tiny from pid {stuck.pid}"
        in messages
    )
    release(gate)
    assert origins([stuck])[0] == ["built"]
    assert len(support.libraries(cache)) == 1


def test_locks_that_fail_or_do_nothing_still_give_one_right_entry(cache, gate):
    fake = """
import errno, fcntl, os
def flock(*_):
    if code := getattr(errno, os.environ["FLOCK"], 0):
        raise OSError(code, os.strerror(code))
fcntl.flock = flock
"""
    variables = {"CXX": gate, "OPBUILD_LOCK_TIMEOUT": 0}  # the lock of the object is real, and is not waited for
    variables |= {"CCACHE_PREFIX": "distcc", "MAX_JOBS": 9999}  # so that all four compile at once on any machine
    builders = [start(fake + LOAD, FLOCK=how, **variables) for how in ("ENOSYS", "ENOLCK", "ESTALE", "nothing")]
    wait_for(lambda: gate.with_name("entered").exists() and len(gate.with_name("entered").read_text().split()) == 4)
    release(gate)
    found, messages = origins(builders)
    assert found == ["built"] * 4
    assert messages.count("cannot lock") == 3
    assert len(support.libraries(cache)) == 1


def test_a_loser_that_cannot_see_the_winners_entry_uses_its_own_and_leaves_that_alone(fill):
    [winner] = fill(BEST)
    hidden = f"""
import os, sys
def forget(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith({str(winner.parent)!r}):
        raise FileNotFoundError(2, "No such file or directory")
sys.addaudithook(forget)
from tests import tiny
print(tiny.load().info.path)
"""
    inode = winner.stat().st_ino
    own = Path(python(hidden).stdout.strip())
    assert own != winner
    assert own.read_bytes() == winner.read_bytes()
    assert winner.stat().st_ino == inode


def test_threads_and_a_child_forked_during_the_build_share_one_compile(cache, gate):
    code = f"""
        import os, time, concurrent.futures
        from tests import tiny
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            loads = [pool.submit(tiny.load) for _ in range(4)]
            while not os.path.exists({str(gate.with_name("entered"))!r}):
                time.sleep(0.02)
            if not (child := os.fork()):
                open({str(gate.with_name("open"))!r}, "w").close()
                os._exit(tiny.load().info.origin != "cache")
        assert len({{id(load.result()) for load in loads}}) == 1 and os.waitpid(child, 0)[1] == 0
    """
    python(code, CXX=gate, timeout=120)
    assert len(gate.with_name("entered").read_text().split()) == 1


def test_an_entry_that_is_pruned_just_before_it_is_opened_is_rebuilt(fill):
    [library] = fill(BEST)
    vanish = f"""
import shutil, sys
def prune(event, arguments):
    if event == "ctypes.dlopen" and arguments[0] == {str(library)!r}:
        shutil.rmtree({str(library.parent)!r})
sys.addaudithook(prune)
"""
    assert python(vanish + LOAD).stdout.split() == [BEST, "built"]
    assert os.path.exists(library)


@pytest.mark.slow
@pytest.mark.long
def test_a_short_stress_run_has_no_fault():
    done = support.run(sys.executable, support.ROOT / "benchmarks/stress.py", "--rounds", 12)
    assert "32 cold loaders: 1 compile" in done.stdout
