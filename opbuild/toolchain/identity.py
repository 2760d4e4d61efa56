"""Tells one toolchain from another: by what would be chosen today, and by the files of the programs that were."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from opbuild.base import settings
from opbuild.base.system import programs

# The compilers and linkers read these, and so they can change a result. Search paths such as CPATH are missing, as
# what their folders hold is tracked instead.
_HOST_VARIABLES = (
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH", "LD_RUN_PATH", "LDEMULATION"),
    *("CCACHE_COMPILER", "OMPI_CXX", "OMPI_CXXFLAGS", "MPICH_CXX", "I_MPI_CXX", "PE_ENV"),  # of well-known wrappers
)
_NAME_PROGRAMS_FOR_CUDA = ("CC", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CUDAHOSTCXX")
_READ_BY_TORCH = ("PYTORCH_NVCC", "CUDA_INC_PATH", "CUDNN_HOME", "CUDNN_PATH")
_IN_NVCCS_PROFILE = ("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS")
_READ_BY_NVCC = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", *_IN_NVCCS_PROFILE)
_SEARCH_PATHS = ("PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_CALLED_BY_NAME = ("g++", "c++", "clang++", "as", "ld")  # by a wrapper, or by the compiler's driver
_BEHIND_NVCC = ("ptxas", "cudafe++", "fatbinary", "nvlink", "nvcc.profile", "../nvvm/bin/cicc")


def _on_path(words: Iterable[str]) -> list[str]:
    """Return every program of these names on PATH. A wrapper such as ccache's g++ calls the second of its name."""
    names = [word for word in dict.fromkeys(words) if "/" not in word and not word.startswith("-")]
    paths = (os.path.join(folder, name) for name in names for folder in os.get_exec_path())
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.access(path, os.X_OK)))


def _programs_of(command: Sequence[str]) -> list[str]:
    by_path = [os.path.realpath(word) for word in command if "/" in word and os.path.isfile(word)]
    return [*by_path, *_on_path([*map(os.path.basename, command[:1]), *command[1:], *_CALLED_BY_NAME])]


def read_by_compilers(variables: Mapping[str, str], *, search_paths: bool) -> dict[str, str | None]:
    """Return the variables that can change what a compile makes, with or without those that name folders to search."""
    names = (*_HOST_VARIABLES, *_READ_BY_NVCC, *(_SEARCH_PATHS if search_paths else ()))
    return {name: variables.get(name) for name in names}


def selection(link_flags: Iterable[str], *, cuda: bool, cuda_home: str, nvcc_host: Sequence[str]) -> dict[str, object]:
    """Return each thing that decides today which tools build and how, by its name. No tool runs."""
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
    """Return the files of the programs that a build with these compilers and flags runs, or would if they existed."""
    from opbuild.toolchain import compiler  # it runs tools, which a warm load does not

    linker, found = [flag for flag in flags if flag.startswith("-fuse-ld=")], []
    for host in dict.fromkeys(hosts):
        found += [*_programs_of(host), *filter(None, map(programs.locate, compiler.parts((*host, *linker))))]
        for start in re.findall(r"[\0=]-B\0?(/[^\0]*)", "\0".join((*host, *flags))):
            found += [start + slash + name for name in ("as", "cc1plus", "collect2", "ld") for slash in ("", "/")]
    return list(dict.fromkeys(found))


def nvcc_files(nvcc: str) -> list[str]:
    """Return nvcc and the files beside it that do its work."""
    return [nvcc, *(os.path.join(os.path.dirname(nvcc), name) for name in _BEHIND_NVCC)]
