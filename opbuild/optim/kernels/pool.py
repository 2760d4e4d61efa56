"""Hands cpu_adam the threads that it runs on: torch's own OpenMP pool, wherever that is safe."""

from __future__ import annotations

import ctypes
import os

from opbuild.base.system import host
from opbuild.errors import logger
from opbuild.optim.kernels.c_interface import address_of, fill_imports

_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags for a process


def _is_a_fork() -> bool:
    """The fork may have happened before this module was imported."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


_forked = _is_a_fork()
_bound: set[ctypes.CDLL] = set()


def _torch_with_openmp() -> ctypes.CDLL | None:
    """GNU's, LLVM's and Intel's runtimes all have the entry points that the library asks for."""
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        address_of(library, "GOMP_parallel")
    except (OSError, AttributeError):
        logger.info("this torch has no OpenMP pool, so each CPU step starts threads of its own")
        return None
    return library


def bind(library: ctypes.CDLL) -> None:
    process, torch = ctypes.CDLL(None), None if _forked else _torch_with_openmp()

    def resolve(name: str) -> int:
        source = process if name.startswith("pthread_") else torch
        return address_of(source, name) if source else 0

    fill_imports(library, "thread", resolve)
    _bound.add(library)


def _leave_the_pool() -> None:
    """A forked child inherits libgomp's pool without its threads, and would wait for them for ever."""
    global _forked
    _forked = True
    for library in list(_bound):
        bind(library)


host.after_fork(_leave_the_pool)
