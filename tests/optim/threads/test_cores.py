"""A rank's share of the cores, on machines that are written out as the files of /proc and /sys.

The Slurm trees are written by hand from its documentation. test_launchers.py runs the launchers that can be installed.
"""

import os
import threading

import psutil
import pytest

from opbuild.base.system import cgroups, kernel_files
from opbuild.optim.threads import cores, processes
from opbuild.optim.threads import policy as threads

NODE = "0-95"
STEP_V1 = "/slurm/uid_1000/job_7/step_0"
STEP_V2 = "/system.slice/slurmstepd.scope/job_7/step_0/user"
WRAPPERS = [(), ("wrapper.sh",), ("bash", "uv", "odd) (name")]


def block(index, size):
    return f"{index * size}-{(index + 1) * size - 1}"


def blocks(count, size):
    return [block(index, size) for index in range(count)]


def srun(tasks, bindings=(), **more):
    variables = {"SLURM_STEP_TASKS_PER_NODE": str(tasks), "SLURM_NODEID": "0", "SLURM_LOCALID": "0"}
    if bindings:
        masks = [sum(1 << cpu for cpu in kernel_files.cpu_list(cpus)) for cpus in bindings]
        variables["SLURM_CPU_BIND_TYPE"] = "mask_cpu:"
        variables["SLURM_CPU_BIND_LIST"] = ",".join(f"0x{mask:024X}" for mask in masks)
    return variables | more


def torchrun(ranks):
    return {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": "none", "OMP_NUM_THREADS": "1"}


def mpirun(ranks, **more):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": str(ranks), **more}


class Machine:
    """A node of 96 cores, with no hardware threads until a test adds them."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch, self.processes = root, monkeypatch, {}
        self.parents, self.with_terminal = {}, set()
        monkeypatch.setattr(kernel_files, "ROOT", str(root))
        self.write("proc/stat", "btime 1\n")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def cpuset(self, version, cpus, task_cpus=None):
        if version == 1:
            membership, folder, name = f"4:cpuset:{STEP_V1}", f"cpuset{STEP_V1}", "cpuset.effective_cpus"
        else:
            membership, folder, name = f"0::{STEP_V2}", STEP_V2[1:], "cpuset.cpus.effective"
        self.write(f"sys/fs/cgroup/{folder}/{name}", f"{cpus}\n")
        if task_cpus:
            self.write(f"sys/fs/cgroup/{folder}/task_0/{name}", f"{task_cpus}\n")
        self.write("proc/self/cgroup", f"{membership}{'/task_0' if task_cpus else ''}\n")

    def quota(self, cpus):
        self.write("proc/self/cgroup", "0::/\n")
        self.write("sys/fs/cgroup/cpu.max", f"{cpus}00000 100000\n")

    def start(self, name, cpus, variables=None, parent=0, readable=True, terminal=0, pid=None):
        pid = pid or 100 + len(self.processes)
        inherited = self.processes[parent][1] if parent else {"HOME": "/home/user"}
        self.processes[pid] = cpus, inherited | (variables or {})
        self.parents[pid] = parent
        self.with_terminal |= {pid} if terminal else set()
        self.write(f"proc/{pid}/stat", f"{pid} ({name}) S {parent}{' 0' * 48}\n")
        if readable:
            self.write(f"proc/{pid}/environ", "".join(f"{k}={v}\0" for k, v in self.processes[pid][1].items()))
        return pid

    def slurmstepd(self):
        return self.start("slurmstepd", NODE, readable=False)

    def ranks(self, launcher, variables, bindings, wrappers=(), wrapper_cpus=None):
        started = []
        for cpus in bindings:
            parent = launcher
            for name in wrappers:
                parent = self.start(name, wrapper_cpus or cpus, variables, parent)
            started.append(self.start("python", cpus, variables, parent))
        return started

    def policy(self, pid, proc=True, **set_later):
        cpus, variables = self.processes[pid]
        threads._ranks_and_cores.cache_clear()
        with self.monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables | set_later)
            patch.setattr(os, "sched_getaffinity", lambda _: set(kernel_files.cpu_list(cpus)))
            patch.setattr(os, "getpid", lambda: pid)
            patch.setattr(os, "getppid", lambda: self.parents[pid])
            patch.setattr(psutil, "PROCFS_PATH", str(self.root / ("proc" if proc else "nothing")))
            # psutil asks the kernel itself for these two.
            patch.setattr(psutil.Process, "cpu_affinity", lambda own: kernel_files.cpu_list(self.processes[own.pid][0]))
            patch.setattr(psutil.Process, "terminal", lambda own: own.pid in self.with_terminal)
            return threads.current()

    def counts(self, *pids, **options):
        return [self.policy(pid, **options).count_for(96) for pid in pids]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    yield Machine(tmp_path, monkeypatch)
    threads._ranks_and_cores.cache_clear()


@pytest.mark.parametrize("wrappers", WRAPPERS)
@pytest.mark.parametrize("evidence", ["masks", "v1", "v2", "v1 for each task", "v2 for each task"])
def test_a_task_that_srun_has_bound_keeps_all_its_cores(machine, wrappers, evidence):
    bindings = blocks(8, 12)
    if evidence != "masks":
        machine.cpuset(int(evidence[1]), NODE, task_cpus=bindings[0] if "task" in evidence else None)
    variables = srun(8, bindings if evidence == "masks" else ())
    only_one_running = machine.ranks(machine.slurmstepd(), variables, bindings[:1], wrappers)
    assert machine.counts(*only_one_running) == [12]


@pytest.mark.parametrize("wrappers", WRAPPERS[:2])
@pytest.mark.parametrize("version", [1, 2])
def test_unbound_tasks_divide_their_cpuset(machine, version, wrappers):
    machine.cpuset(version, "0-23")
    assert machine.counts(*machine.ranks(machine.slurmstepd(), srun(4), ["0-23"] * 4, wrappers)) == [6] * 4


def test_tasks_that_srun_binds_to_the_same_cores_divide_them(machine):
    machine.cpuset(2, NODE)
    assert machine.counts(machine.start("python", "0-23", srun(4, ["0-23"]))) == [6]


def test_tasks_that_nothing_confines_stay_within_what_slurm_granted(machine):
    assert machine.counts(machine.start("python", NODE, srun(4, SLURM_CPUS_ON_NODE="24"))) == [6]


def test_each_task_reads_its_own_mask(machine):
    bindings = ["0-3", "4-23"]
    tasks = [machine.start("python", cpus, srun(2, bindings, SLURM_LOCALID=str(n))) for n, cpus in enumerate(bindings)]
    assert machine.counts(*tasks) == [4, 20]


@pytest.mark.parametrize("masks", ["0x3,0xC", "0xZ", "0xFFFFFF,", "f" * 5000 + "!"], ids=lambda masks: masks[:9])
def test_masks_that_are_stale_or_mangled_are_ignored(machine, masks):
    variables = srun(4, SLURM_CPU_BIND_TYPE="mask_cpu:", SLURM_CPU_BIND_LIST=masks)
    assert machine.counts(machine.start("python", "0-23", variables)) == [6]


@pytest.mark.parametrize("proc", [True, False], ids=["own PID namespace", "no /proc"])
def test_a_task_in_a_container_keeps_its_cores(machine, proc):
    assert machine.counts(machine.start("python", "0-11", srun(8, blocks(8, 12)), pid=1), proc=proc) == [12]


@pytest.mark.parametrize(
    ("tasks", "bindings", "count"),
    [(1, [NODE], 24), (2, blocks(2, 48), 12), (2, [NODE] * 2, 12), (4, blocks(4, 24), 6)],
)
def test_torchruns_that_srun_starts_on_one_node_divide_it(machine, tasks, bindings, count):
    agent = machine.start("pt_elastic", bindings[0], srun(tasks, bindings), machine.slurmstepd())
    assert machine.counts(*machine.ranks(agent, torchrun(4), [bindings[0]] * 4)) == [count] * 4


@pytest.mark.parametrize(("terminal", "count"), [(34816, 24), (0, 6)], ids=["typed there", "a step started there"])
def test_a_torchrun_typed_into_sruns_terminal_is_the_only_one(machine, terminal, count):
    shell = machine.start("bash", NODE, srun(4, SLURM_PTY_PORT="40000"), machine.slurmstepd(), terminal=terminal)
    agent = machine.start("pt_elastic", NODE, parent=shell, terminal=terminal)
    assert machine.counts(*machine.ranks(agent, torchrun(4), [NODE])) == [count]


def test_a_worker_that_sets_the_count_and_binds_itself_keeps_its_cores(machine):
    workers = machine.ranks(machine.start("python", NODE), {}, blocks(8, 12))
    assert machine.counts(workers[0], LOCAL_WORLD_SIZE="8") == [12]


def test_a_rank_that_has_set_its_title_keeps_its_cores(machine):
    ranks = machine.ranks(machine.start("pt_elastic", NODE), torchrun(8), blocks(8, 12))
    machine.write(f"proc/{ranks[0]}/environ", "\0" * 500)
    assert machine.counts(ranks[0]) == [12]


@pytest.mark.parametrize("cpus", ["0-11", "0-47"])
def test_the_first_rank_to_bind_itself_gets_what_the_others_will(machine, cpus):
    ranks = machine.ranks(machine.start("pt_elastic", NODE), torchrun(8), [cpus] + [NODE] * 7)
    assert machine.counts(ranks[0]) == [12]


@pytest.mark.parametrize("copy", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"])
def test_a_scripts_copy_of_sruns_count_is_no_second_launcher(machine, copy):
    assert machine.counts(machine.start("python", "0-11", srun(8, blocks(8, 12))), **{copy: "8"}) == [12]


@pytest.mark.parametrize("wrappers", WRAPPERS[:2])
@pytest.mark.parametrize("above", [{}, srun(1, [NODE]), {"LOCAL_WORLD_SIZE": "4"}], ids=["shell", "srun", "exported"])
def test_cores_that_taskset_withholds_from_torchrun_are_not_the_jobs(machine, wrappers, above):
    machine.cpuset(2, NODE)
    agent = machine.start("pt_elastic", "0-23", parent=machine.start("bash", NODE, above))
    assert machine.counts(*machine.ranks(agent, torchrun(4), ["0-23"], wrappers)) == [6]


@pytest.mark.parametrize("wrappers", WRAPPERS)
@pytest.mark.parametrize(
    ("bindings", "counts"),
    [
        (blocks(4, 12), [12] * 4),
        (blocks(2, 48) * 2, [24] * 4),
        (["0-47"] * 4, [12] * 4),
        (["0-47", "48-95", "0-47"], [24, 48, 24]),
        ([NODE] * 4, [24] * 4),
    ],
    ids=["own cores", "two on each socket", "all on one socket", "uneven", "unbound"],
)
def test_mpi_ranks_divide_the_cores_that_they_are_bound_to(machine, wrappers, bindings, counts):
    ranks = machine.ranks(machine.start("mpirun", NODE), mpirun(len(bindings)), bindings, wrappers)
    assert machine.counts(*ranks) == counts


@pytest.mark.parametrize("variables", [torchrun(4), srun(4, [NODE]), {"LOCAL_SIZE": "4", "CROSS_RANK": "0"}])
@pytest.mark.parametrize(("bindings", "count"), [(blocks(4, 24), 24), (["0-23"] * 4, 6)])
def test_numactl_in_each_ranks_wrapper_is_followed(machine, variables, bindings, count):
    launcher = machine.slurmstepd() if "SLURM_LOCALID" in variables else machine.start("launcher", NODE)
    ranks = machine.ranks(launcher, variables, bindings, ["wrapper.sh"], wrapper_cpus=NODE)
    machine.start("tee", NODE, parent=ranks[0] - 1)
    machine.start("python", bindings[0], parent=ranks[0])  # a data loader's worker
    machine.start("python", bindings[0], variables, parent=machine.start("wrapper.sh", NODE))  # of another job
    assert machine.counts(*ranks) == [count] * 4


@pytest.mark.parametrize(("running", "count"), [(1, 24), (3, 16)])
def test_ranks_that_are_not_running_yet_are_left_room(machine, running, count):
    ranks = machine.ranks(machine.start("mpirun", NODE), mpirun(4), ["0-47"] * running)
    assert machine.counts(ranks[0]) == [count]


def test_a_wrapper_of_another_user_does_not_hide_the_launcher(machine):
    starter = machine.start("starter-suid", "0-11", mpirun(8), machine.start("mpirun", NODE), readable=False)
    assert machine.counts(machine.start("python", "0-11", parent=starter)) == [12]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("with_init", [False, True])
@pytest.mark.parametrize(
    ("variables", "count"),
    [
        (mpirun(4, OMPI_MCA_orte_bound_at_launch="1"), 12),
        ({"MPI_LOCALNRANKS": "4", "I_MPI_PIN_INFO": "0,1"}, 12),
        (mpirun(4), 3),
        (torchrun(4), 3),
    ],
)
def test_a_launcher_out_of_sight_is_taken_to_have_bound_only_if_it_says_so(
    machine, version, with_init, variables, count
):
    machine.cpuset(version, "0-47")
    init = machine.start("tini", "0-11", pid=1) if with_init else 0
    assert machine.counts(machine.start("python", "0-11", variables, init)) == [count]


def test_a_count_that_a_process_sets_for_itself_does_not_make_its_shell_a_launcher(machine):
    first_rank = machine.start("python", "0-23", parent=machine.start("bash", NODE))
    assert machine.counts(first_rank, LOCAL_WORLD_SIZE="4") == [6]


@pytest.mark.parametrize(("bindings", "count"), [(["0-11,48-59", "12-23,60-71"], 12), (["0-11", "48-59"], 6)])
def test_the_hardware_threads_of_a_core_count_once_even_in_two_ranks(machine, bindings, count):
    for cpu in range(96):
        machine.write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 48},{cpu % 48 + 48}\n")
    assert machine.counts(machine.start("python", bindings[0], srun(2, bindings))) == [count]
    assert machine.counts(*machine.ranks(machine.start("mpirun", NODE), mpirun(2), bindings)) == [count] * 2


def test_bound_ranks_divide_a_quota(machine):
    machine.quota(16)
    assert machine.counts(machine.start("python", "0-11", srun(8, blocks(8, 12)))) == [2]


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 24),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 32),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_NODEID": "0"}, 96),  # a batch script, which runs once
        (srun(1) | mpirun(8), 12),
        (srun(2, [NODE, "96-191"]) | mpirun(2, OMPI_UNIVERSE_SIZE="2"), 48),  # both ranks are in the first task
        ({"MPI_LOCALNRANKS": "8"}, 12),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": "8"}, 12),
        ({"PALS_LOCAL_SIZE": "8"}, 12),
        (mpirun(2) | torchrun(2), 24),
        ({"LOCAL_WORLD_SIZE": "0", "LOCAL_SIZE": "many"}, 96),
    ],
)
def test_the_ranks_of_this_node_are_counted_from_the_launchers_variables(machine, variables, count):
    assert machine.counts(machine.start("python", NODE, variables)) == [count]


def test_without_a_launcher_no_other_process_is_looked_at(machine, monkeypatch):
    monkeypatch.setattr(processes, "_find", lambda pid: pytest.fail(f"looked at {pid}"))
    assert machine.counts(machine.start("python", NODE)) == [96]


@pytest.mark.parametrize(
    ("files", "membership", "expected"),
    [
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, "0::/job/step", 3),
        (
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            "3:cpu,cpuacct:/a",
            4,
        ),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "3:cpu:/", None),
    ],
)
def test_a_containers_cpu_quota_is_read(machine, files, membership, expected):
    for name, text in files.items():
        machine.write(f"sys/fs/cgroup/{name}", text)
    machine.write("proc/self/cgroup", membership)
    assert cgroups.quota() == expected


@pytest.mark.parametrize(
    ("asked", "omp", "ranks", "counts", "torch_threads", "count", "reason"),
    [
        (None, "", None, (64, 64, None), 64, 64, "torch's thread count"),
        (None, "1", None, (64, 64, None), 1, 1, "torch's thread count, with OMP_NUM_THREADS=1"),  # the user's choice
        (None, "1", 8, (64, 64, None), 1, 8, "this rank's share of 64 cores among 8 ranks"),  # torchrun's
        (None, "1", 1, (64, 64, None), 1, 64, "this rank's share of 64 cores among 1 rank"),
        (None, "", 8, (64, 64, None), 64, 8, "this rank's share of 64 cores among 8 ranks"),
        (None, "", 8, (64, 64, None), 1, 1, "torch's thread count"),  # torch.set_num_threads(1)
        (None, "", 8, (64, 64, None), 4, 4, "torch's thread count"),
        (None, "1", 8, (8, 64, None), 1, 8, "this rank is bound to 8 of the job's 64 cores"),
        (None, "1", 3, (32, 64, None), 1, 16, "this rank is bound to 32 of the job's 64 cores, with 1 other rank"),
        (None, "1", 4, (64, 64, 8), 1, 2, "this rank's share of a quota of 8 CPUs among 4 ranks"),
        (None, "", None, (64, 64, 4), 64, 4, "a quota of 4 CPUs"),
        (None, "", None, (64, 64, 4), 2, 2, "torch's thread count"),
        (None, "1", 8, (2, 2, None), 1, 1, "this rank's share of 2 cores among 8 ranks"),
        (None, "12", 8, (64, 64, None), 12, 12, "torch's thread count, with OMP_NUM_THREADS=12"),
        (5, "1", 8, (64, 64, None), 64, 5, "OPBUILD_NUM_THREADS"),
    ],
)
def test_each_count_comes_with_its_own_reason(asked, omp, ranks, counts, torch_threads, count, reason):
    policy = threads.decide(asked, omp, ranks, cores.Cores(*counts))
    assert (policy.count_for(torch_threads), policy.reason_for(torch_threads)) == (count, reason)


@pytest.fixture
def notices(monkeypatch, capsys):
    """What two steps on one thread say, in a process that has said nothing yet."""
    monkeypatch.setattr(threads, "_notice_given", threading.Lock())

    def of(policy, elements=threads.LARGE_STEP):
        assert [policy.count_for_step(1, elements) for _ in range(2)] == [1, 1]
        return capsys.readouterr().err.splitlines()

    return of


def test_the_first_large_step_on_one_thread_of_many_says_so(machine, notices):
    process = machine.start("python", "0-7", {"OMP_NUM_THREADS": "1"})
    assert notices(machine.policy(process), threads.LARGE_STEP - 1) == []
    assert notices(machine.policy(process)) == [
        "opbuild: a step of 4,194,304 elements runs on one thread, though 8 cores are free for it. Reason: torch's "
        "thread count, with OMP_NUM_THREADS=1. Fix: set OPBUILD_NUM_THREADS=8; OPBUILD_NUM_THREADS=1 hides this line."
    ]
    assert notices(machine.policy(process)) == []


def test_a_rank_bound_to_one_core_of_an_idle_node_is_told_to_change_the_binding(machine, notices):
    ranks = machine.ranks(machine.start("mpirun", NODE), mpirun(2), ["0", "1"], ["wrapper.sh"])
    [line] = notices(machine.policy(ranks[0]))
    assert "48 cores are free for it. Reason: this rank is bound to 1 of the job's 96 cores. Fix: give" in line


def test_ranks_that_inherit_the_one_core_of_a_pinned_torchrun_are_told_so(machine, notices, monkeypatch):
    monkeypatch.setattr(cores, "_openmp_cpus", set)  # this process's own OpenMP knows nothing of that machine
    agent = machine.start("pt_elastic", "0", {"OMP_PROC_BIND": "true"}, machine.start("bash", NODE))
    [line] = notices(machine.policy(machine.ranks(agent, torchrun(4), ["0"] * 4)[0]))
    assert "bound to 1 of the job's 96 cores, with 3 other ranks" in line


def test_a_large_step_on_several_threads_says_nothing(machine, notices, capsys):
    policy = machine.policy(machine.start("python", NODE, torchrun(8)))
    assert (policy.count_for_step(1, threads.LARGE_STEP), capsys.readouterr().err) == (12, "")


@pytest.mark.parametrize(
    ("cpus", "variables", "quota"),
    [
        (NODE, {"OPBUILD_NUM_THREADS": "1"}, None),
        ("0", {}, None),
        (NODE, {}, 1),
        ("0-7", torchrun(8), None),
        (NODE, torchrun(8), 8),
        ("0", srun(2, ["0", "1-95"]), None),
        (NODE, {"WORLD_SIZE": "96", "OMP_NUM_THREADS": "1"}, None),
    ],
    ids=["asked", "taskset", "quota", "a core each", "a quota each", "another task's", "an unknown launcher"],
)
def test_one_thread_is_not_remarked_on_where_no_other_core_is_free(machine, notices, cpus, variables, quota):
    if quota:
        machine.quota(quota)
    assert notices(machine.policy(machine.start("python", cpus, variables))) == []
