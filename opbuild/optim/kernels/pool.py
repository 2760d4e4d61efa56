"""Lets cpu_adam run on torch's OpenMP thread pool, except in a forked child, where that pool is unsafe."""

from __future__ import annotations

import ctypes
import os

from opbuild.base.system import host
from opbuild.errors import logger
from opbuild.optim.kernels.c_interface import address_of, fill_imports

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, in the flags of /proc/self/stat


def _is_a_fork() -> bool:
    """Return whether this process is a fork. Ask Linux, as the fork may predate the import of this module."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


_forked = _is_a_fork()
_bound: set[ctypes.CDLL] = set()


def _torch_with_openmp() -> ctypes.CDLL | None:
    """Return torch's library if it links to OpenMP. GNU's, LLVM's and Intel's runtimes all have GOMP's functions."""
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        address_of(library, "GOMP_parallel")
    except (OSError, AttributeError):
        logger.info("this torch has no OpenMP pool, so each CPU step starts threads of its own")
        return None
    return library


def bind(library: ctypes.CDLL) -> None:
    """Give the library the pthread functions, and the OpenMP functions if torch's pool can be used."""
    process, torch = ctypes.CDLL(None), None if _forked else _torch_with_openmp()

    def resolve(name: str) -> int:
        source = process if name.startswith("pthread_") else torch
        return address_of(source, name) if source else 0

    fill_imports(library, "thread", resolve)
    _bound.add(library)


def _stop_using_openmp() -> None:
    """Stop using OpenMP after a fork. The child inherits libgomp's pool without its threads, and would hang."""
    global _forked
    _forked = True
    for library in list(_bound):
        bind(library)


host.after_fork(_stop_using_openmp)
