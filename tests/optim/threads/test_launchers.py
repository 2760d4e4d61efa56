"""A rank's share of two real cores, under real launchers and wrappers."""

import os
import sys

import pytest

from opbuild.cli import doctor_report
from opbuild.optim.threads import cores
from opbuild.optim.threads import policy as threads
from tests import support

# Each rank probes while all are running, and then writes its share, its sharers and its job's cores.
RANK = """
import os, pathlib, sys, time
from opbuild.optim.threads import policy as threads
from opbuild.optim.threads import launchers, placement

def meet(name, text=""):
    pathlib.Path(sys.argv[1], f"{name}-{os.getpid()}").write_text(text)
    deadline = time.monotonic() + 60
    while len(list(pathlib.Path(sys.argv[1]).glob(f"{name}-*"))) < int(sys.argv[2]):
        assert time.monotonic() < deadline
        time.sleep(0.01)

meet("started")
found = placement.probe(launchers.probe())
meet("result", f"{threads.current().count_for(1)} {found.sharers} {found.job}")
"""


@pytest.fixture
def cpus():
    """Two CPUs on different cores."""
    by_core = {cores.physical([cpu]): cpu for cpu in sorted(os.sched_getaffinity(0), reverse=True)}
    if len(by_core) < 2:
        pytest.skip("needs two cores")
    return sorted(by_core.values())[:2]


@pytest.fixture
def on_two_cores(cpus, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return [support.need("taskset"), "-c", f"{cpus[0]},{cpus[1]}"]


def wrapped_rank(folder, ranks, before=""):
    """A rank's command, under two scripts of which neither calls exec."""
    (folder / "rank.py").write_text(RANK)
    outer = support.script(folder / "outer.sh", '"$@"\nexit $?')
    inner = support.script(folder / "inner.sh", f'{before} "$@"\nexit $?')
    return [outer, inner, sys.executable, folder / "rank.py", folder, ranks]


def results(folder):
    return [tuple(map(int, path.read_text().split())) for path in folder.glob("result-*")]


def mpirun(ranks, binding):
    loopback = ["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo", "--host", f"localhost:{ranks}"]
    return [support.need("mpirun"), "--allow-run-as-root", *loopback, "-n", ranks, "--bind-to", binding]


def test_wrapped_ranks_that_mpirun_binds_have_their_cores_to_themselves(tmp_path, on_two_cores):
    support.run(*mpirun(2, "core"), *wrapped_rank(tmp_path, 2))
    assert [(count, sharers) for count, sharers, _ in results(tmp_path)] == [(1, 1)] * 2


@pytest.mark.parametrize(("ranks", "expected"), [(1, (2, 1, 2)), (2, (1, 2, 2))])
def test_wrapped_ranks_that_mpirun_does_not_bind_divide_its_cores(tmp_path, on_two_cores, ranks, expected):
    support.run(*on_two_cores, *mpirun(ranks, "none"), *wrapped_rank(tmp_path, ranks))
    assert results(tmp_path) == [expected] * ranks


def test_a_rank_that_mpirun_binds_has_its_core_to_itself_in_a_pid_namespace(tmp_path, on_two_cores):
    container = [support.need("unshare"), "-rpf", "--mount-proc"]
    if support.run(*container, "true", ok=None).returncode:
        support.lacking("PID namespaces are not allowed")
    code = "from opbuild.optim.threads import launchers, placement; print(placement.probe(launchers.probe()).sharers)"
    assert support.run(*mpirun(2, "core"), *container, sys.executable, "-c", code).stdout.split() == ["1", "1"]


@pytest.mark.slow
def test_ranks_of_torchrun_see_that_their_wrappers_put_them_on_one_core(tmp_path, cpus, on_two_cores):
    command = wrapped_rank(tmp_path, 2, before=f"taskset -c {cpus[0]}")
    support.torchrun("--no-python", *command, before=on_two_cores)
    assert results(tmp_path) == [(1, 2, 2)] * 2


def test_a_rank_with_torch_keeps_its_cores_though_mpi_and_openmp_each_leave_it_one(on_two_cores):
    code = "import torch, opbuild.optim.threads.policy as p; print(p.current().count_for(torch.get_num_threads()))"
    done = support.run(*on_two_cores, *mpirun(1, "none"), sys.executable, "-c", code, OMP_PROC_BIND="true")
    assert done.stdout == "2\n"


def test_the_policy_is_found_without_torch():
    support.python(
        "import sys; sys.modules['torch'] = None; from opbuild.optim.threads import policy; policy.current()"
    )


@pytest.mark.parametrize(
    ("asked", "torch_threads", "count", "reason"),
    [
        (None, 64, 8, "this rank's share of 64 cores among 8 ranks"),
        (None, 2, 2, "torch's thread count"),
        (None, None, None, "it depends on torch, which cannot be imported"),
        (3, None, 3, "OPBUILD_NUM_THREADS"),
    ],
)
def test_doctors_reason_is_true_of_its_count(asked, torch_threads, count, reason):
    policy = threads.decide(asked, "", 8, cores.Cores(64, 64, None))
    assert doctor_report._threads(policy, torch_threads) == {"count": count, "reason": reason}
