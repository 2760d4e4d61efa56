"""Tells from environment variables which launchers started this process, and how many ranks each has on this node."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from opbuild.base import settings

_MPI_COUNTS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")
# The rank counts of torchrun and deepspeed. Job scripts set these too, so each maps to a launcher-only variable.
_TORCH_COUNTS = {"LOCAL_WORLD_SIZE": "TORCHELASTIC_RUN_ID", "LOCAL_SIZE": "CROSS_RANK"}
_SLURM_COUNTS = "SLURM_STEP_TASKS_PER_NODE"


class Launcher(NamedTuple):
    """A program that started ranks on this node."""

    kind: Literal["slurm", "mpi", "torch"]
    ranks: int
    variable: str  # an environment variable that the ranks have and the launcher's own process lacks


def _number(name: str) -> int | None:
    value = settings.text(name)
    return int(value) if value and re.fullmatch(r"[0-9]{1,6}", value) else None


def _slurm() -> Launcher | None:
    if not settings.text(_SLURM_COUNTS):
        return None
    node = _number("SLURM_NODEID") or 0
    # The form is "4(x2),3", one count for each node of the step.
    for tasks, repeats in re.findall(r"([1-9][0-9]{0,5})(?:\(x([0-9]{1,9})\))?", settings.text(_SLURM_COUNTS)):
        node -= int(repeats or 1)
        if node < 0:
            return Launcher("slurm", int(tasks), _SLURM_COUNTS)
    return None


def _mpi() -> Launcher | None:
    return next((Launcher("mpi", ranks, name) for name in _MPI_COUNTS if (ranks := _number(name))), None)


def _outer() -> Launcher | None:
    """Return mpirun or srun. If both are present prefer mpirun, which uses srun only to start its own daemons."""
    mpi, slurm = _mpi(), _slurm()
    if mpi and slurm and mpi.ranks == slurm.ranks and mpi.variable == "OMPI_COMM_WORLD_LOCAL_SIZE":
        is_a_scripts_copy = not settings.text("OMPI_UNIVERSE_SIZE")  # a real mpirun also sets this
        return slurm if is_a_scripts_copy else mpi
    return mpi or slurm


def _torch(outer: Launcher | None) -> Launcher | None:
    """Return torchrun or DeepSpeed's launcher, if either started this process."""
    counts = {name: ranks for name in _TORCH_COUNTS if (ranks := _number(name))}
    for name, ranks in counts.items():
        if settings.text(_TORCH_COUNTS[name]):
            return Launcher("torch", ranks, _TORCH_COUNTS[name])
    for name, ranks in counts.items():
        if not outer or ranks != outer.ranks:  # an equal count is a script's copy of the outer launcher's count
            return Launcher("torch", ranks, name)
    return None


def _in_sruns_terminal() -> bool:
    """Return whether this process runs in `srun --pty`'s terminal. Nested sruns inherit SLURM_PTY_PORT, but no tty."""
    if not settings.text("SLURM_PTY_PORT"):
        return False
    from opbuild.optim.threads import processes

    return any(process.has_terminal() for process in processes.lineage())


def probe() -> tuple[Launcher, ...]:
    """Return the launchers, outermost first. There are two if each task of srun or mpirun is a torchrun."""
    outer = _outer()
    inner = _torch(outer)
    if inner and outer and outer.kind == "slurm" and _in_sruns_terminal():
        outer = outer._replace(ranks=1)  # only the first task of `srun --pty bash` reads what is typed
    return tuple(launcher for launcher in (outer, inner) if launcher)


def is_one_of_many() -> bool:
    """Return whether the job has other ranks, which an unknown launcher may have put on this node."""
    return any((_number(name) or 0) > 1 for name in ("WORLD_SIZE", "PMI_SIZE"))


def has_mpi_variables() -> bool:
    return _mpi() is not None


def mpi_says_it_binds() -> bool:
    """Return whether a variable of Open MPI 4 or Intel MPI says that this rank was bound to cores."""
    return bool(settings.text("OMPI_MCA_orte_bound_at_launch") or settings.text("I_MPI_PIN_INFO"))


def slurm_cpu_count() -> int | None:
    """Return how many of this node's CPUs Slurm has granted, or None outside Slurm."""
    return _number("SLURM_CPUS_ON_NODE")


def slurm_bindings(tasks: int) -> list[frozenset[int]]:
    """Return the CPUs that srun bound each task on this node to, this task first, or [] if srun does not say."""
    listed, task = settings.text("SLURM_CPU_BIND_LIST"), _number("SLURM_LOCALID")
    is_masks = settings.text("SLURM_CPU_BIND_TYPE").startswith("mask_cpu")
    if task is None or not is_masks or not re.fullmatch(r"(0x)?[0-9a-fA-F]+(,(0x)?[0-9a-fA-F]+)*", listed):
        return []
    masks = [int(mask, 16) for mask in listed.split(",")]
    bindings = [frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1) for mask in masks]
    return [bindings[(task + n) % tasks % len(bindings)] for n in range(tasks)]  # srun cycles through a short list
