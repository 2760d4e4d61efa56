"""The core with bare commands and no op, and whole builds that are killed, race or lack memory."""

import itertools
import json
import math
import shutil
import signal
import threading
import time

import psutil
import pytest

from opbuild.base.system import cgroups, kernel_files
from opbuild.cache.objects import cuda_threads, scheduler
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.command import Command, take_apart
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store import places
from opbuild.toolchain import cpu
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait
from tests import support
from tests.fast_builds import core_for

LOAD = """
import glob, sys
from opbuild.cpp_extension import load
load("many", sorted(glob.glob("{folder}/*.cpp")), extra_ldflags={link}, is_python_module=False)
"""


@pytest.fixture
def make(cache, tmp_path):
    """Has a new core, in a new folder, make the object of a source with these flags."""
    numbers = itertools.count()

    def made(source, *flags, **options):
        (folder := tmp_path / f"work{next(numbers)}").mkdir()
        compiler = support.need("g++")
        workspace = Workspace(folder, "bare", Toolchain((compiler,)), places.writable(), **options)
        command = workspace.command_for(
            take_apart((compiler, "-MMD", "-MF", "x.d", *flags, "-c", str(source), "-o", "x.o"), tmp_path)
        )
        result = core_for(workspace).make(command)
        assert not result.problem
        return result, (folder / "x.o").read_bytes()

    return made


def checkout(folder, value="V"):
    (folder / "include").mkdir(parents=True)
    (folder / "include/v.h").write_text("#define V 1")
    (folder / "k.cpp").write_text(f"#include <v.h>\nauto value = {value};")
    return folder


def test_a_bare_command_is_compiled_once_for_each_state_of_its_header(make, tmp_path):
    root, results = checkout(tmp_path / "a"), []
    for number in (1, 2, 1, 2):
        (root / "include/v.h").write_text(f"#define V {number}")
        results.append(make(root / "k.cpp", f"-I{root}/include"))
    assert [result.was_reused for result, _ in results] == [False, False, True, True]
    assert results[0][1] == results[2][1] != results[1][1] == results[3][1]
    assert str(root / "include/v.h") in results[2][0].dependencies.listed


def test_a_full_build_folder_does_not_cost_the_stored_object(make, cache, tmp_path):
    root = checkout(tmp_path / "a")
    make(root / "k.cpp", f"-I{root}/include")
    [stored] = cache.glob("*/objects/*/*/*/unit.o")
    inode = stored.stat().st_ino, stored.stat().st_mtime_ns
    (full := tmp_path / "full").mkdir()
    (full / "x.o").symlink_to("/dev/full")
    compiler = support.need("g++")
    workspace = Workspace(full, "bare", Toolchain((compiler,)), places.writable())
    command = workspace.command_for(
        take_apart((compiler, f"-I{root}/include", "-c", str(root / "k.cpp"), "-o", "x.o"), tmp_path)
    )
    assert core_for(workspace)._stored_for(command).fetch() is None
    assert (stored.stat().st_ino, stored.stat().st_mtime_ns) == inode
    assert make(root / "k.cpp", f"-I{root}/include")[0].was_reused


@pytest.mark.parametrize(
    ("value", "flag", "has_base", "is_shared"),
    [
        ("V", "-O1", True, True),
        ("V", "-O1", False, False),
        ("__FILE__", "-O1", True, False),
        ("V", "-g", True, False),
        ("WHERE", '-DWHERE="{}"', True, False),
    ],
)
def test_the_place_of_a_base_folder_matters_only_if_the_object_holds_it(
    make, tmp_path, value, flag, has_base, is_shared
):
    for name in ("pip-a", "pip-b"):
        root = checkout(tmp_path / name, value)
        result, _ = make(root / "k.cpp", f"-I{root}/include", flag.format(root), checkout=root if has_base else None)
        assert {str(root / "k.cpp"), str(root / "include/v.h")} <= result.dependencies.listed
        shutil.rmtree(root)
    assert result.was_reused == is_shared


def test_a_moved_base_folder_with_another_header_is_compiled_again(make, tmp_path):
    first, second = checkout(tmp_path / "a"), checkout(tmp_path / "b")
    (second / "include/v.h").write_text("#define V 2")
    objects = {make(root / "k.cpp", f"-I{root}/include", checkout=root)[1] for root in (first, second)}
    assert len(objects) == 2


@pytest.mark.parametrize("name", ["unit.o", "read.json"])
def test_a_damaged_object_is_replaced(make, cache, tmp_path, name):
    root = checkout(tmp_path / "a")
    _, whole = make(root / "k.cpp", f"-I{root}/include")
    [stored] = cache.rglob(name)
    stored.write_bytes(stored.read_bytes().replace(b"v", b"w"))
    again = [make(root / "k.cpp", f"-I{root}/include") for _ in range(2)]
    assert [(result.was_reused, data) for result, data in again] == [(False, whole), (True, whole)]


def test_a_command_asks_for_the_time_and_the_memory_that_it_last_took_despite_edits(make, tmp_path, monkeypatch):
    asked, slot = [], scheduler.Scheduler.slot
    monkeypatch.setattr(
        scheduler.Scheduler, "slot", lambda self, job, *more: asked.append(job) or slot(self, job, *more)
    )
    root = checkout(tmp_path / "a")
    (root / "include/torch").mkdir()
    (root / "include/torch/empty.h").touch()
    notes = []
    for number in (1, 2):
        (root / "k.cpp").write_text(f"#include <torch/empty.h>\nint value = {number};")
        make(root / "k.cpp", f"-I{root}/include", f"-O{number}")
        notes += [json.loads(path.read_text()) for path in tmp_path.glob("cache/*/costs/*")]
    note, _ = notes
    assert asked[0].peak == 2 << 30
    assert asked[1][:2] == (note["seconds"], note["peak"]) != asked[0][:2]


def test_an_object_serves_from_a_store_in_the_path_which_is_never_written(make, cache, tmp_path, monkeypatch):
    root = checkout(tmp_path / "a")
    _, whole = make(root / "k.cpp", f"-I{root}/include")
    teammates = cache.rename(tmp_path / "teammate")
    monkeypatch.setenv("OPBUILD_PATH", f"{tmp_path}/absent:{teammates}")
    result, data = make(root / "k.cpp", f"-I{root}/include")
    assert (result.was_reused, data, list(cache.rglob("unit.o"))) == (True, whole, [])

    next(teammates.rglob("unit.o")).write_bytes(b"damaged")
    before = support.tree(teammates)
    result, data = make(root / "k.cpp", f"-I{root}/include")
    assert (result.was_reused, data, support.tree(teammates)) == (False, whole, before)


@pytest.mark.parametrize(("flag", "serves"), [("-O1", True), ("-march=native", False)])
def test_an_object_serves_on_another_cpu_model_unless_a_flag_says_native(make, tmp_path, monkeypatch, flag, serves):
    root, other = checkout(tmp_path / "a"), cpu.probe()._replace(model="another")
    make(root / "k.cpp", f"-I{root}/include", flag)
    monkeypatch.setattr(cpu, "probe", lambda: other)
    assert make(root / "k.cpp", f"-I{root}/include", flag)[0].was_reused == serves


@pytest.mark.parametrize("is_opbuilds", [False, True])
def test_a_folder_of_installed_packages_may_move_but_its_headers_may_not_change(
    make, tmp_path, monkeypatch, is_opbuilds
):
    (root := tmp_path / "project").mkdir()
    (root / "k.cpp").write_text("#include <v.h>\nauto value = V;")
    results = []
    for number, value in enumerate((1, 1, 2)):
        (site := tmp_path / f"site{number}").joinpath("helper/include").mkdir(parents=True)
        (site / "helper/include/v.h").write_text(f"#define V {value}\n#define WHERE __FILE__")
        if is_opbuilds:
            monkeypatch.setattr("opbuild.cache.objects.workspace._OPBUILD", site / "helper")
        else:
            (site / "helper-1.dist-info").mkdir()
            monkeypatch.syspath_prepend(site)
        copy = shutil.copytree(root, tmp_path / f"copy{number}")
        results.append(make(copy / "k.cpp", f"-I{site}/helper/include", checkout=copy))
        assert str(site / "helper/include/v.h") in results[-1][0].dependencies.listed
    assert [result.was_reused for result, _ in results] == [False, True, False]
    assert results[0][1] != results[2][1]


def sources(folder, count, link=()):
    for number in range(count):
        (folder / f"s{number}.cpp").write_text(f'extern "C" int f{number}() {{ return {number}; }}')
    return LOAD.format(folder=folder, link=list(link))


def counting(folder, action=":"):
    """A compiler that notes each real compile in the file `ran`, and then does `action`."""
    return support.wrapper(folder, first=f'case "$*" in *" -c "*" -o unit"*) echo "$*" >>{folder}/ran; {action};; esac')


def compiles(folder):
    return len((folder / "ran").read_text().splitlines()) if (folder / "ran").exists() else 0


@pytest.mark.slow
def test_a_build_that_is_killed_keeps_each_finished_object_whatever_the_next_ones_jobs(cache, tmp_path):
    code = sources(tmp_path, 4)
    compiler = counting(tmp_path, f"[ $(wc -l <{tmp_path}/ran) != 4 ] || sleep 600")
    builder = support.start(code, CXX=compiler, MAX_JOBS=1)
    support.wait_for(lambda: compiles(tmp_path) == 4)
    builder.send_signal(signal.SIGKILL)
    builder.communicate()
    support.python(code, CXX=compiler, MAX_JOBS=2)
    assert compiles(tmp_path) == 5


@pytest.mark.slow
def test_two_builds_that_want_one_object_at_once_compile_it_once(cache, tmp_path):
    compiler = counting(tmp_path, f"while [ ! -e {tmp_path}/open ]; do sleep 0.02; done")
    builders = [support.start(sources(tmp_path, 1, [flag]), CXX=compiler) for flag in ("-lm", "-ldl")]

    def launchers():
        commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        return sum("launcher.py" in command and str(compiler) in command for command in commands)

    support.wait_for(lambda: launchers() == 2 and compiles(tmp_path))
    (tmp_path / "open").touch()
    assert [builder.wait() for builder in builders] == [0, 0]
    assert (compiles(tmp_path), len(support.libraries(cache))) == (1, 2)
    assert not list(cache.glob("*/locks/*object*"))


@pytest.mark.slow
def test_a_compile_that_is_killed_runs_again_with_none_beside_it(cache, tmp_path):
    kill_once = f"mkdir {tmp_path}/killed 2>/dev/null && kill -9 $$"
    count_others = f'all="$*"; ls {tmp_path} | grep -c busy >>{tmp_path}/beside-${{all##* }}'
    be_busy = f"touch {tmp_path}/busy$$; sleep 0.3; rm {tmp_path}/busy$$"
    compiler = counting(tmp_path, f"{kill_once}; {count_others}; {be_busy}")
    done = support.python(sources(tmp_path, 3), CXX=compiler)
    assert "seems to lack memory, so it is compiled again, alone" in done.stderr
    outputs = [line.split()[-1] for line in (tmp_path / "ran").read_text().splitlines()]
    [twice] = {output for output in outputs if outputs.count(output) == 2}
    assert (tmp_path / f"beside-{twice}").read_text() == "0\n"


def test_a_compile_that_is_killed_twice_fails_with_the_cause(cache, tmp_path):
    message = support.python(sources(tmp_path, 1), CXX=counting(tmp_path, "kill -9 $$"), ok=False).stderr
    assert "give the job more memory" in message
    assert compiles(tmp_path) == 2


@pytest.mark.slow
def test_a_store_that_is_prebuilt_right_after_a_recorded_run_takes_its_objects(cache, tmp_path):
    options = {"CXX": counting(tmp_path), "cwd": tmp_path}
    support.python(sources(tmp_path, 2), OPBUILD_RECORD="ops.json", **options)
    support.cli("prebuild", "--from", "ops.json", "--output", "store", **options)
    assert (compiles(tmp_path), len(support.libraries(tmp_path / "store"))) == (2, 1)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the kernel's files for a machine with 64 CPUs."""
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    monkeypatch.setattr(scheduler.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("MAX_JOBS", raising=False)

    def write(files):
        for name, text in {
            "proc/meminfo": "MemAvailable:  100 kB\n",
            "proc/self/cgroup": "0::/job/step",
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 102400),
        ({"job/step/memory.max": "max", "job/step/memory.current": 10}, 102400),
        ({"job/memory.max": 900, "job/memory.current": 800, "job/memory.stat": "anon 5\ninactive_file 300"}, 400),
        ({"job/memory.max": 900, "job/step/memory.high": 500, "job/step/memory.current": 100}, 400),
    ],
)
def test_free_memory_is_the_least_of_the_machines_and_every_groups(machine, files, free):
    machine({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert cgroups.free_memory() == free


def test_free_memory_is_read_from_groups_of_version_1(machine):
    group = {"limit_in_bytes": 900, "usage_in_bytes": 800, "stat": "active_file 1\ntotal_active_file 50"}
    machine(
        {"proc/self/cgroup": "4:memory:/job", **{f"sys/fs/cgroup/memory/job/memory.{k}": v for k, v in group.items()}}
    )
    assert cgroups.free_memory() == 150


def test_a_limit_of_version_1_that_is_inherited_from_a_hidden_group_counts(machine):
    group = {"limit_in_bytes": 1 << 62, "usage_in_bytes": 800, "stat": "hierarchical_memory_limit 900"}
    machine({"proc/self/cgroup": "4:memory:/", **{f"sys/fs/cgroup/memory/memory.{k}": v for k, v in group.items()}})
    assert cgroups.free_memory() == 100


@pytest.mark.parametrize("flags", ["-t4", "-t 4", "--threads=4", "--threads 4", "--threads 0"])
def test_every_spelling_of_nvccs_threads_counts_for_memory_and_not_for_the_key(monkeypatch, flags):
    monkeypatch.setattr(cuda_threads, "job_count", lambda: 4)
    archs = tuple(f"-gencode=arch=compute_{number},code=sm_{number}" for number in (75, 80, 86, 89, 90))
    command = Command(("nvcc", *flags.split(), *archs), "k.cu", "k.o", None)
    assert cuda_threads.job_for(None, command, 1, 1) == Job(1, 1, most_cores=4, is_fixed=True)
    assert options.without(Trait.THREADS, command.compiler) == ("nvcc", *archs)


@pytest.mark.parametrize(
    ("max_jobs", "compiler", "jobs"),
    [("", "g++", 8), ("0", "g++", 8), ("3", "g++", 3), ("5000", "g++", 8), ("40", "distcc", 40)],
)
def test_max_jobs_is_a_ceiling_unless_the_compiler_works_elsewhere(machine, monkeypatch, max_jobs, compiler, jobs):
    machine({"sys/fs/cgroup/job/cpu.max": "800000 100000"})
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert scheduler.job_count([f"/bin/{compiler}"]) == jobs


@pytest.mark.parametrize(("peak", "most"), [(1000, 4), (40000, 2), (10**9, 1), (math.inf, 1)])
def test_as_many_jobs_run_as_the_cores_and_the_free_memory_allow(machine, peak, most):
    machine({})
    admitting, together, running, seen = scheduler.Scheduler(4), threading.Barrier(most, timeout=60), [], []

    def job():
        with admitting.slot(Job(1, peak)):
            running.append(1)
            together.wait()
            time.sleep(0.01)
            seen.append(len(running))
            together.wait()
            running.pop()

    threads = [threading.Thread(target=job) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [most] * 8
