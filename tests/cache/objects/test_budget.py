"""The machine's budget: the pure decisions, and then real builds that share a cache."""

import errno
import itertools
import math
import os
import random
import signal
import threading

import pytest

from opbuild.base.system import kernel_files
from opbuild.cache.objects import budget, ledger
from opbuild.cache.objects.budget import Claim, Job, Room, Share
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.store import places
from tests import support

ONE = Share(1, 1, 1)
_numbers = itertools.count()


def claim(cpus, waiting=(), running=(), *, quotas=(), memory=(), jobs=99, **more):
    free, waiting = {"machine": 1000, **dict(memory)}, [job if isinstance(job, Job) else Job(job, 1) for job in waiting]
    return Claim(frozenset(cpus), dict(quotas), {str(next(_numbers)): jobs}, free, free, running, waiting, **more)


def admitted(*claims):
    return {place: share.cores for place, share in Room(claims).admit().items()}


def test_the_longest_jobs_of_all_builds_start_first():
    assert admitted(claim(range(3), [5, 30, 1]), claim(range(3), [20, 2], [ONE])) == {(0, 1): 1, (1, 0): 1}


def test_a_short_build_that_has_waited_for_long_gets_the_next_core():
    assert admitted(claim([0, 1], [90, 80], [ONE]), claim([0, 1], [1, 2], is_overdue=True)) == {(1, 1): 1}


def test_a_rank_on_its_own_core_does_not_wait_for_the_others():
    assert admitted(claim([0], [90, 80], [ONE]), claim([1], [1])) == {(1, 0): 1}


@pytest.mark.parametrize("cpu", range(3))
def test_an_unbound_build_makes_way_for_a_bound_one(cpu):
    assert admitted(claim(range(3), [], [ONE, ONE]), claim([cpu], [1, 1])) == {(1, 0): 1}


def test_a_cgroups_limits_bind_only_its_members():
    cores, memory = {"quotas": {"a": 1}}, {"memory": {"b": 10}}
    builds = [claim(range(9), [9], [ONE], **cores), claim(range(9), [8], **cores), claim(range(9), [1])]
    builds += [claim(range(9), [], [ONE], **memory), claim(range(9), [Job(7, 9)], **memory)]
    assert admitted(*builds) == {(2, 0): 1}


@pytest.mark.parametrize("large", [Job(9, 999), Job(9, math.inf), Job(9, 1, most_cores=4, is_fixed=True)])
def test_small_jobs_do_not_starve_a_large_one(large):
    assert admitted(claim(range(4), [large], [ONE]), claim(range(4), [1])) == {}
    assert (0, 0) in admitted(claim(range(4), [large]), claim(range(4), [1]))


@pytest.mark.parametrize(
    ("jobs", "cores"),
    [
        ([Job(9, 1, 6)], [6]),
        ([Job(9, 300, 6)], [3]),
        ([Job(30, 1, 9), Job(10, 1, 9)], [6, 2]),
        ([Job(9, 1, 9)] * 8, [1] * 8),
    ],
)
def test_idle_cores_are_divided_by_duration_within_the_memory(jobs, cores):
    assert list(admitted(claim(range(8), jobs)).values()) == cores


def test_only_cores_that_no_job_waits_for_are_lent():
    room = Room(claims := [claim(range(8), [], [ONE]), claim(range(8), [1, 1])])
    room.admit()
    assert [room.spare(claims[0], most, memory).cores for most, memory in ((9, 1), (2, 1), (9, 300))] == [5, 2, 3]


def test_compiles_on_other_machines_take_no_core():
    assert len(admitted(claim([], [9] * 6, jobs=5), claim([0], [1]))) == 6


def test_a_new_build_takes_the_memory_budget_from_before_the_running_compiles():
    others = [claim([0], [], [ONE]), claim([1], memory={"machine": 5000})]
    assert budget.budgets_for({"machine": 400}, others) == {"machine": 1000}


def fit(claims):
    """Whether the running compiles have enough CPUs, by Hall's condition on every group of builds."""
    groups = (group for size in range(len(claims)) for group in itertools.combinations(claims, size + 1))
    return all(
        sum(share.cores for each in group for share in each.running) <= len(set().union(*(c.cpus for c in group)))
        for group in groups
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_builds_never_take_too_much_and_leave_no_usable_core_idle(seed):
    choose = random.Random(seed)
    claims = [
        claim(
            choose.sample(range(6), choose.randint(1, 6)),
            [Job(choose.random(), 1, choose.randint(1, 3)) for _ in range(6)],
        )
        for _ in range(4)
    ]
    while any(each.waiting for each in claims):
        shares = Room(claims).admit()
        for owner, each in enumerate(claims):
            started = [share for (number, _), share in shares.items() if number == owner]
            left = [job for place, job in enumerate(each.waiting) if (owner, place) not in shares]
            claims[owner] = each._replace(running=[*each.running, *started], waiting=left)
        assert fit(claims)
        for each in (each for each in claims if each.waiting):
            assert not fit([*claims, each._replace(running=[ONE])])
        owner = choose.choice([number for number, each in enumerate(claims) if each.running])
        claims[owner] = claims[owner]._replace(running=claims[owner].running[1:])


HOLD = """
import contextlib, time
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.store import places
(scheduler := Scheduler(job_count())).share_machine(places.writable(), is_package=True)
with scheduler.slot(Job(1, 1, 1 if {is_one} else 9999, is_fixed=True)):
    print(flush=True)
    time.sleep(600)
"""


@pytest.fixture
def holder(cache):
    """Starts a process that holds one core, or all cores."""
    processes = []

    def start(*, is_one=False, **variables):
        processes.append(support.start(HOLD.format(is_one=is_one), **variables))
        assert processes[0].stdout.readline()
        return processes[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def ask_for_a_core():
    """Return a function that waits for the outcome: "started", or "queued" after a second without a core."""
    (scheduler := Scheduler(job_count())).share_machine(places.writable(), is_package=True)
    events = []

    def run():
        with scheduler.slot(Job(1, 1), while_queued=lambda: events.append("queued")):
            events.append("started")

    threading.Thread(target=run, daemon=True).start()
    support.wait_for(lambda: events)
    return events


def test_a_killed_build_frees_its_cores_and_the_last_build_leaves_no_file(holder, cache, monkeypatch):
    monkeypatch.setattr(ledger, "_LONGEST_SILENCE", 999)
    process, events = holder(), ask_for_a_core()
    assert events == ["queued"]
    process.kill()
    support.wait_for(lambda: "started" in events and not list(cache.glob("*/locks/*")))


def test_a_suspended_build_loses_its_cores(holder, monkeypatch):
    holder().send_signal(signal.SIGSTOP)
    monkeypatch.setattr(ledger, "_LONGEST_SILENCE", 0.2)
    events = ask_for_a_core()
    support.wait_for(lambda: "started" in events)


def test_a_build_on_another_machine_takes_nothing_from_this_one(holder, tmp_path, monkeypatch):
    holder()
    (tmp_path / "proc/sys/kernel/random").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/random/boot_id").write_text("another")
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    assert ask_for_a_core() == ["started"]


def test_the_packages_of_one_command_share_max_jobs(holder, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    holder(is_one=True)
    assert ask_for_a_core() == ["queued"]


def test_without_locks_a_build_runs_and_says_so(holder, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    holder()
    monkeypatch.setattr(ledger, "_on_byte", refuse)
    assert ask_for_a_core() == ["started"]
    assert caplog.text.count("other builds may take the same cores") == 1


@pytest.mark.parametrize("text", ["[[1, 2", "[[1e99, 2, 3]]", '{"a": 1}', "7"])
def test_a_damaged_file_of_claims_is_replaced(cache, text):
    ledger.Ledger(places.writable())._path.write_text(text)
    assert ask_for_a_core() == ["started"]


LOAD = """
import glob
from opbuild.cpp_extension import load
load("{name}", sorted(glob.glob("{folder}/{name}*.cpp")), is_python_module=False)
"""


def noting_compiler(folder, pause):
    """A compiler that notes each source, and how many compiles are running, in the file `ran`."""
    note = f'touch {folder}/busy$$; echo "$(ls {folder} | grep -c busy) $*" >>{folder}/ran; {pause}; rm {folder}/busy$$'
    return support.wrapper(folder, first=f'case "$*" in *" -c "*" -o unit"*) {note};; esac')


@pytest.mark.slow
def test_three_builds_together_run_as_many_compiles_as_there_are_cores(cache, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    for name, number in itertools.product("abc", range(3)):
        (tmp_path / f"{name}{number}.cpp").write_text(f"int f{number};")
    bound, compiler = f"import os; os.sched_setaffinity(0, {cpus})", noting_compiler(tmp_path, "sleep 0.7")
    builds = [support.start(bound + LOAD.format(name=name, folder=tmp_path), CXX=compiler) for name in "abc"]
    assert [build.wait() for build in builds] == [0, 0, 0]
    at_once = [int(line.split()[0]) for line in (tmp_path / "ran").read_text().splitlines()]
    assert (len(at_once), max(at_once)) == (9, len(cpus))


@pytest.mark.slow
def test_the_largest_source_starts_first_until_another_has_taken_longer(cache, tmp_path):
    compiler, firsts = noting_compiler(tmp_path, 'case "$*" in *a2.cpp*) sleep 2;; esac'), []
    for edit in range(2):
        for number in range(4):
            (tmp_path / f"a{number}.cpp").write_text(f"int f{number} = {edit};" + " " * 900 * (number == 1))
        support.python(LOAD.format(name="a", folder=tmp_path), CXX=compiler, MAX_JOBS=1)
        firsts.append(os.path.basename((tmp_path / "ran").read_text().splitlines()[4 * edit].split()[-3]))
    assert firsts == ["a1.cpp", "a2.cpp"]
