"""Threads within one nvcc command, with the oldest and the newest nvcc."""

import itertools
import os
import re
import threading

import pytest

from opbuild.cache.objects import cuda_threads
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.command import Command
from opbuild.cache.objects.core import Core
from opbuild.cache.objects.scheduler import Scheduler
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store import places
from opbuild.toolchain.chosen import Toolchain
from tests import cuda, support

pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")]

KERNELS = """
template <int N, class T> __global__ void k(T* x, int n) {
  __shared__ T tile[64];
  T sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += (tile[(threadIdx.x + i) % 64] = x[i * n + threadIdx.x]) / (sum + N);
  __syncthreads();
  x[threadIdx.x] = sin(sum) + tile[n % 64];
}
template <int... N> void all(float* x, double* y) { ((k<N><<<1, 1>>>(x, 1), k<N><<<1, 1>>>(y, 1)), ...); }
void launch(float* x, double* y) { all<1, 2, 3, 5, 8, 13, 21, 34>(x, y); }
"""
WITH_PTX = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80")
TWO = (*WITH_PTX, "-gencode=arch=compute_90,code=sm_90")


@pytest.fixture
def newest():
    return cuda.find_toolkit("pip").nvcc


@pytest.fixture
def oldest():
    return f"{os.environ.get('OLDEST_CUDA_HOME') or support.lacking('OLDEST_CUDA_HOME is not set')}/bin/nvcc"


@pytest.fixture
def make(cache, tmp_path):
    """Has a new core make the object of the kernels, and returns the result and the object's path."""
    numbers = itertools.count()
    (source := tmp_path / "k.cu").write_text(KERNELS)

    def made(nvcc, *flags, scheduler=None, **options):
        (folder := tmp_path / f"work{next(numbers)}").joinpath("scratch").mkdir(parents=True)
        workspace = Workspace(folder, "bare", Toolchain((support.need("g++"),)), places.writable(), **options)
        command = Command((str(nvcc), "-std=c++17", *flags), str(source), "k.o", source)
        result = Core(workspace, scheduler or Scheduler(2)).make(command)
        assert not result.problem, result.printed
        return result, folder / "k.o"

    return made


def machine_code(path, which="newest"):
    home = os.environ["OLDEST_CUDA_HOME"] if which == "oldest" else None
    code = re.findall(r"Function : \w+|/\* 0x[0-9a-f]{16} \*/", cuda.dump("-sass", path, home=home))
    assert sum(line.startswith("Function") for line in code) >= 16
    return code


def threads_of_ptxas(path):
    """What ptxas has noted in each cubin. A single thread leaves no note."""
    return re.findall(rb"-m 64 .*?-split-compile (\d+)", path.read_bytes())


@pytest.mark.parametrize(("which", "threads"), [("newest", [b"2"]), ("oldest", [])])
def test_ptxas_takes_an_idle_core_if_it_can_and_gives_the_same_code(make, request, tmp_path, which, threads):
    nvcc = request.getfixturevalue(which)
    _, ours = make(nvcc, *WITH_PTX)
    support.run(nvcc, "-std=c++17", *WITH_PTX, "-c", "k.cu", cwd=tmp_path)
    assert (threads_of_ptxas(ours), machine_code(ours, which)) == (threads, machine_code(tmp_path / "k.o", which))
    # A driver that compiles the PTX would take these options.
    assert not "".join(re.findall(r"ptxasOptions *=(.*)", cuda.dump("-ptx", ours))).strip()
    assert b"options-file" not in ours.read_bytes()
    assert make(nvcc, *WITH_PTX, scheduler=Scheduler(1))[0].was_reused


@pytest.mark.parametrize("which", ["newest", "oldest"])
def test_two_architectures_take_two_cores_and_give_the_same_code(make, request, tmp_path, which):
    nvcc = request.getfixturevalue(which)
    result, ours = make(nvcc, *TWO)
    support.run(nvcc, "-std=c++17", *TWO, "-c", "k.cu", cwd=tmp_path)
    assert ("--threads=2" in result.words, threads_of_ptxas(ours)) == (True, [])
    assert machine_code(ours, which) == machine_code(tmp_path / "k.o", which)
    assert make(nvcc, *TWO, scheduler=Scheduler(1))[0].was_reused


@pytest.mark.parametrize(("ends_in_time", "threads"), [(True, [b"2"]), (False, [])])
def test_ptxas_gets_a_core_that_was_busy_when_nvcc_started(make, newest, tmp_path, ends_in_time, threads):
    gate = f'case "$*" in *" -o k.o") touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.02; done;; esac'
    scheduler, made = Scheduler(2), []
    nvcc = cuda.wrapper_home(tmp_path / "cuda", newest, gate) / "bin/nvcc"
    thread = threading.Thread(target=lambda: made.extend(make(nvcc, *WITH_PTX, scheduler=scheduler)))
    with scheduler.slot(Job(1, 1)):
        thread.start()
        support.wait_for((tmp_path / "started").exists)
        if not ends_in_time:
            (tmp_path / "go").touch()
            thread.join()
    (tmp_path / "go").touch()
    thread.join()
    assert threads_of_ptxas(made[1]) == threads
    with scheduler.slot(Job(1, 1, most_cores=2)) as cores:
        assert cores == 2


def test_the_users_threads_are_lowered_to_the_cores_and_leave_ptxas_its_own(make, newest, monkeypatch):
    result, ours = make(newest, *WITH_PTX, "--threads", "4", "--ptxas-options=-v", "-lineinfo")
    assert (threads_of_ptxas(ours), result.printed.count("Compiling entry function")) == ([b"2"], 16)
    many = [f"-gencode=arch=compute_{number},code=compute_{number}" for number in (75, 80, 86, 90)]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert [word for word in make(newest, *many, "-t4")[0].words if "-t" in word[:3]] == ["--threads=2"]


def test_the_users_own_choice_and_a_reproducible_build_are_left_alone(make, newest, monkeypatch):
    assert threads_of_ptxas(make(newest, *WITH_PTX, "-Xptxas", "--split-compile=3")[1]) == [b"3"]
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    assert threads_of_ptxas(make(newest, *WITH_PTX)[1]) == []


def test_a_wrapper_whose_ptxas_cannot_see_the_pipe_still_builds(make, newest, tmp_path):
    hide = 'for word; do shift; set -- "$@" "$(echo "$word" | sed s,=/,=/nowhere/,)"; done'
    _, ours = make(cuda.wrapper_home(tmp_path / "cuda", newest, hide) / "bin/nvcc", *WITH_PTX)
    assert machine_code(ours)


def test_nvccs_own_split_needs_the_switch_and_serves_only_those_who_set_it(make, newest, oldest, tmp_path):
    fast, _ = make(newest, *WITH_PTX, lighter_headers=tmp_path)
    assert (f"{cuda_threads.SPLIT}=2" in fast.words, fast.dependencies.shortcuts) == (True, {"nvcc's --split-compile"})
    assert make(newest, *WITH_PTX, lighter_headers=tmp_path)[0].was_reused
    plain, _ = make(newest, *WITH_PTX)
    assert (plain.was_reused, plain.dependencies.shortcuts) == (False, set())
    assert not make(oldest, *WITH_PTX, lighter_headers=tmp_path)[0].dependencies.shortcuts
