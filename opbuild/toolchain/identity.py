"""Identifies a toolchain by the variables and programs that select it, and by its programs' files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from opbuild.base import settings
from opbuild.base.system import programs

# Compilers and linkers read these variables, so each can change a build's result. Search paths such as CPATH are not
# listed, because the contents of their folders are tracked instead.
_HOST_VARIABLES = (
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH", "LD_RUN_PATH", "LDEMULATION"),
    *("CCACHE_COMPILER", "OMPI_CXX", "OMPI_CXXFLAGS", "MPICH_CXX", "I_MPI_CXX", "PE_ENV"),  # for compiler wrappers
)
_NAME_PROGRAMS_FOR_CUDA = ("CC", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CUDAHOSTCXX")
_READ_BY_TORCH = ("PYTORCH_NVCC", "CUDA_INC_PATH", "CUDNN_HOME", "CUDNN_PATH")
_IN_NVCCS_PROFILE = ("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS")
_READ_BY_NVCC = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", *_IN_NVCCS_PROFILE)
_SEARCH_PATHS = ("PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_CALLED_BY_NAME = ("g++", "c++", "clang++", "as", "ld")  # a wrapper or a driver finds these on PATH
_BEHIND_NVCC = ("ptxas", "cudafe++", "fatbinary", "nvlink", "nvcc.profile", "../nvvm/bin/cicc")


def _on_path(words: Iterable[str]) -> list[str]:
    """Return every match on PATH for these names. Later matches count, since ccache's g++ calls the next g++."""
    names = [word for word in dict.fromkeys(words) if "/" not in word and not word.startswith("-")]
    paths = (os.path.join(folder, name) for name in names for folder in os.get_exec_path())
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.access(path, os.X_OK)))


def _programs_of(command: Sequence[str]) -> list[str]:
    by_path = [os.path.realpath(word) for word in command if "/" in word and os.path.isfile(word)]
    return [*by_path, *_on_path([*map(os.path.basename, command[:1]), *command[1:], *_CALLED_BY_NAME])]


def read_by_compilers(variables: Mapping[str, str], *, search_paths: bool) -> dict[str, str | None]:
    """Return the variables that can change a compile's output. `search_paths` adds PATH, CPATH and the like."""
    names = (*_HOST_VARIABLES, *_READ_BY_NVCC, *(_SEARCH_PATHS if search_paths else ()))
    return {name: variables.get(name) for name in names}


def selection(link_flags: Iterable[str], *, cuda: bool, cuda_home: str, nvcc_host: Sequence[str]) -> dict[str, object]:
    """Return the compilers, the linker and the variables that a build would use now, by label. This runs no tool."""
    host = programs.cxx() or ()
    linkers = (flag.replace("-fuse-ld=", "ld.") for flag in (*host, *link_flags) if flag.startswith("-fuse-ld="))
    found: dict[str, object] = {"compiler": [*map(os.path.basename, host[:1]), *host[1:], *_programs_of(host)]}
    for_cuda = (*_NAME_PROGRAMS_FOR_CUDA, *_READ_BY_TORCH, *_IN_NVCCS_PROFILE) if cuda else ()
    variables = settings.environment()
    found |= {name: variables.get(name) for name in (*_HOST_VARIABLES, *for_cuda)}
    found["linker"] = _on_path(linkers)
    if cuda:
        from opbuild.toolchain.cuda import toolkit

        named = (nvcc_host, *map(settings.words, _NAME_PROGRAMS_FOR_CUDA))
        words = [word.rpartition("=")[2] for command in named for word in command]
        found["CUDA toolkit"] = [os.path.realpath(each.nvcc) for each in toolkit.candidates(cuda_home)]
        found["host compiler"] = [
            *nvcc_host,
            *(os.path.realpath(word) for word in words if "/" in word),
            *_on_path(words),
        ]
    return found


def program_files(hosts: Iterable[tuple[str, ...]], flags: Sequence[str]) -> list[str]:
    """Return the paths of the programs that these compilers run, including paths under -B that do not exist yet."""
    from opbuild.toolchain import compiler  # imported late, as a warm load does not need it

    linker, found = [flag for flag in flags if flag.startswith("-fuse-ld=")], []
    for host in dict.fromkeys(hosts):
        found += [*_programs_of(host), *filter(None, map(programs.locate, compiler.parts((*host, *linker))))]
        for start in re.findall(r"[\0=]-B\0?(/[^\0]*)", "\0".join((*host, *flags))):
            found += [start + slash + name for name in ("as", "cc1plus", "collect2", "ld") for slash in ("", "/")]
    return list(dict.fromkeys(found))


def nvcc_files(nvcc: str) -> list[str]:
    """Return the paths of nvcc, of the programs that nvcc calls, and of nvcc's profile."""
    return [nvcc, *(os.path.join(os.path.dirname(nvcc), name) for name in _BEHIND_NVCC)]
