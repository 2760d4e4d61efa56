"""Reads and sets environment variables. Each is read on demand, so a bad CUDA setting cannot stop a CPU op."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbuild.base.targets import cpu, gpu
from opbuild.errors import OpBuildError, shorten

OWN = (
    "OPBUILD_CACHE_DIR",
    "OPBUILD_PATH",
    "OPBUILD_CPU_TARGET",
    "OPBUILD_CUDA_COMPILER",
    "OPBUILD_NO_COMPILE",
    "OPBUILD_NUM_THREADS",
    "OPBUILD_LOCK_TIMEOUT",
    "OPBUILD_PREBUILD",
    "OPBUILD_RECORD",
    "OPBUILD_FAST_BUILD",
    "OPBUILD_CACHE_MAX_SIZE",
)
BORROWED = (
    "CXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "TORCH_CUDA_ARCH_LIST",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_VISIBLE_DEVICES",
    "MAX_JOBS",
    "OMP_NUM_THREADS",
)
# Compilers read these variables directly, so their values belong in the build key.
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "LD_RUN_PATH")
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
MOST_STORES = 64
MOST_THREADS = 4096

_first_directory: list[str] = []


def text(name: str) -> str:
    """Return a variable's value, without outer spaces or the quotes that an env file leaves. Return "" if unset."""
    value = os.environ.get(name, "").strip()
    if len(value) > 1 and value[0] in "'\"" and value[-1] == value[0] and value[0] not in value[1:-1]:
        return value[1:-1].strip()
    return value


def _refuse(name: str, valid: str) -> OpBuildError:
    return OpBuildError(f"{name} is not valid", valid, shorten(repr(text(name)), 80), f"correct or unset {name}")


def as_path(value: str) -> Path:
    try:
        return Path(os.path.abspath(os.path.expanduser(value)))
    except FileNotFoundError:
        summary = f"cannot find the relative path {shorten(value, 80)}"
        raise OpBuildError(summary, found="the working directory was deleted", fix="cd to one that exists") from None


def path(name: str) -> Path | None:
    return as_path(value) if (value := text(name)) else None


def _switch(name: str) -> bool:
    value = text(name).lower()
    if value not in _TRUE + _FALSE:
        raise _refuse(name, "1, true, yes or on; or 0, false, no or off")
    return value in _TRUE


def refuse_misspelt_names() -> None:
    """Raise if a variable looks like a typo of a setting. Allow other names: module systems set OPBUILD_ROOT."""
    for name in os.environ:
        if name.upper().startswith(("OPBUILD", "OP_BUILD")) and name not in OWN:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), OWN, n=1, cutoff=0.87):
                raise OpBuildError(f"{name} is not a setting", f"one of {', '.join(OWN)}", fix=f"use {meant}")


def chosen_cache() -> Path | None:
    extensions = path("TORCH_EXTENSIONS_DIR")
    return path("OPBUILD_CACHE_DIR") or (extensions / "opbuild" if extensions else None)


def read_only_stores() -> tuple[Path, ...]:
    parts = [part.strip() for part in text("OPBUILD_PATH").split(":") if part.strip()]
    if len(parts) > MOST_STORES:
        raise _refuse("OPBUILD_PATH", f"at most {MOST_STORES} folders, separated by colons")
    return tuple(dict.fromkeys(map(as_path, parts)))


def cpu_target(machine: str) -> cpu.CpuTarget | None:
    value = text("OPBUILD_CPU_TARGET")
    return cpu.parse(value, machine, "OPBUILD_CPU_TARGET") if value else None


def cuda_archs() -> tuple[gpu.CudaArch, ...]:
    """Return the architectures in TORCH_CUDA_ARCH_LIST, or () for a CMake keyword such as "native" or "all"."""
    value = text("TORCH_CUDA_ARCH_LIST")
    if value.lower() in ("native", "auto") or wants_every_cuda_arch():
        return ()
    return gpu.parse_list(value, "TORCH_CUDA_ARCH_LIST")


def wants_every_cuda_arch() -> bool:
    return text("TORCH_CUDA_ARCH_LIST").lower() in ("all", "all-major", "common")


def cuda_compiler() -> str:
    """Return the CUDA compiler that the user forces, "nvcc" or "nvrtc", or "" if opbuild may choose."""
    value = text("OPBUILD_CUDA_COMPILER").lower()
    if value not in ("", "nvcc", "nvrtc"):
        raise _refuse("OPBUILD_CUDA_COMPILER", "nvcc or nvrtc")
    return value


def no_compile() -> bool:
    return _switch("OPBUILD_NO_COMPILE")


def quantity(what: str, given: str, units: dict[str, int], examples: str) -> int:
    """Parse a number followed by a unit, and return the number times the unit's factor in `units`."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z]*)", given.strip().lower())
    if not match or match[2] not in units:
        needed = f"a number and a unit, such as {examples}"
        raise OpBuildError(f"{what} is not valid", needed, shorten(repr(given), 80))
    return int(float(match[1]) * units[match[2]])


def size(what: str, given: str) -> int:
    """Parse a size such as 500M or 2GiB into bytes. `what` names the setting or the option in an error."""
    units = {"": 1, "b": 1}
    for power, prefix in enumerate("kmgt", 1):
        units |= {prefix: 1000**power, f"{prefix}b": 1000**power, f"{prefix}ib": 1024**power}
    return quantity(what, given, units, "500M or 2G")


def cache_max_size() -> int:
    """Return the cache's size limit in bytes, or 0 for no limit."""
    return size("OPBUILD_CACHE_MAX_SIZE", text("OPBUILD_CACHE_MAX_SIZE") or "5G")


def fast_build() -> bool:
    return _switch("OPBUILD_FAST_BUILD")


def recording() -> Path | None:
    return path("OPBUILD_RECORD")


def first_directory() -> str:
    """Return the working directory at the time of `pin_recording`, or else the current working directory."""
    return _first_directory[0] if _first_directory else os.getcwd()


def pin_recording() -> None:
    """Make OPBUILD_RECORD absolute, so that this process and its children write to one file even after a chdir."""
    with contextlib.suppress(OSError, OpBuildError):  # a later load reports a deleted working directory
        _first_directory.append(os.getcwd())
        export(OPBUILD_RECORD=str(recording() or ""))


def num_threads() -> int | None:
    if not (value := text("OPBUILD_NUM_THREADS")):
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", value) or not 1 <= int(value) <= MOST_THREADS:
        raise _refuse("OPBUILD_NUM_THREADS", f"a whole number from 1 to {MOST_THREADS}")
    return int(value)


def max_jobs() -> int | None:
    """Return the limit on parallel compiles, or None. As in torch, MAX_JOBS=0 means no limit."""
    if not re.fullmatch(r"(?:\+?[0-9]{1,9})?", text("MAX_JOBS")):
        raise _refuse("MAX_JOBS", "a whole number, or 0 for no ceiling")
    return int(text("MAX_JOBS") or 0) or None


def lock_timeout() -> float:
    try:
        seconds = float((text("OPBUILD_LOCK_TIMEOUT") or "300").lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise _refuse("OPBUILD_LOCK_TIMEOUT", "a number of seconds, 0 or more")
    return seconds


def words(name: str) -> tuple[str, ...]:
    """Split a variable into words as a shell would, but expand nothing. Keep the path of an existing file whole."""
    import shlex

    if "/" in text(name) and (whole := path(name)) and os.path.isfile(whole):
        return (str(whole),)
    try:
        return tuple(shlex.split(text(name)))
    except ValueError:
        raise _refuse(name, "words with balanced quotes") from None


def cuda_home() -> tuple[str, Path] | None:
    return next(((name, home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := path(name))), None)


def compiler_search_paths() -> dict[str, str]:
    return {name: os.environ[name] for name in _SEARCH_PATHS if os.environ.get(name)}


def search_folders(*names: str) -> list[str]:
    """Return the folders in variables such as CPATH, made absolute because builds run in another folder.

    A `..` is kept, because after a symlink it leads to the parent of the link's target.
    """
    values = (os.environ[name] for name in names if os.environ.get(name))
    folders = (os.path.expanduser(folder) for value in values for folder in value.split(os.pathsep))
    return [str(Path(folder) if os.path.isabs(folder) else as_path(".") / folder) for folder in folders]


def child_environment() -> dict[str, str]:
    """Return the environment for compilers: English messages, and no variables that the plan turns into flags."""
    taken_over = ("CC", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "TORCH_CUDA_ARCH_LIST", "LANGUAGE")
    kept = {name: value for name, value in os.environ.items() if name not in taken_over}
    for name in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"):
        if kept.get(name):
            kept[name] = os.pathsep.join(search_folders(name))
    if everything := kept.pop("LC_ALL", ""):
        kept["LC_CTYPE"] = everything
    return {**kept, "LC_MESSAGES": "C"}


def environment() -> dict[str, str]:
    return dict(os.environ)


def export(**variables: str) -> None:
    """Set variables for this process and its future children."""
    os.environ.update(variables)


def extend(name: str, folders: Iterable[str | Path], *, first: bool = False) -> None:
    """Append folders to a variable such as PATH, or with `first` prepend them, in this process's environment."""
    parts = [os.pathsep.join(map(str, folders)), os.environ.get(name, "")]
    os.environ[name] = os.pathsep.join(filter(None, parts if first else reversed(parts)))


def snapshot() -> tuple[str | None, ...]:
    """Return the values of the OWN and BORROWED variables, to detect a change of the settings between two loads."""
    return tuple(map(os.environ.get, OWN + BORROWED))


def openmp_binds_threads() -> bool:
    bind = text("OMP_PROC_BIND").lower()
    return bind != "false" and bool(bind or text("OMP_PLACES") or text("GOMP_CPU_AFFINITY"))


def wheel_ops(ours: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the ops to prebuild into a wheel, or None for every op in `ours` that this machine can build."""
    value = text("OPBUILD_PREBUILD").lower()
    if value in _TRUE:
        return None
    if value:
        names = () if value in _FALSE else tuple(dict.fromkeys(re.findall(r"[^\s,;:]+", value.replace("-", "_"))))
        if not all(name.isidentifier() for name in names):
            raise _refuse("OPBUILD_PREBUILD", f"1, 0, or a list of ops such as {', '.join(ours)}")
        return names
    everything = _switch("DS_BUILD_OPS")
    each = {op: _switch(name) for op in ours if text(name := f"DS_BUILD_{op.upper()}")}
    if everything and not each:
        return None
    return tuple(op for op in ours if each.get(op, everything))


def deepspeeds_switches(ours: tuple[str, ...]) -> list[str]:
    """Return the DS_BUILD_ variables that ask for ops not in `ours`, or [] if OPBUILD_PREBUILD overrides them."""
    known = ("DS_BUILD_OPS", "DS_BUILD_STRING", *(f"DS_BUILD_{op.upper()}" for op in ours))
    names = [name for name in os.environ if name.startswith("DS_BUILD_") and name not in known]
    return [] if text("OPBUILD_PREBUILD") else sorted(name for name in names if text(name).lower() in _TRUE)
