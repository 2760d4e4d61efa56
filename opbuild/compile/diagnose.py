"""Translates what compilers, linkers and the loader say into the cause and its fix."""

from __future__ import annotations

import re
from pathlib import Path

from opbuild.errors import OpBuildError, shorten
from opbuild.plan import Plan
from opbuild.probe import tools

_FIX_SPACE = "free some space, or set OPBUILD_CACHE_DIR to another disk"

# (pattern, what was needed, the fix). The first match wins; \1 is the pattern's group.
_KNOWN = (
    (r"No space left on device|[Qq]uota exceeded|File (?:too large|size limit)", "room for the build", _FIX_SPACE),
    (
        r"Killed|SIGKILL|code=137|[Oo]ut of memory|[Cc]annot allocate memory|memory exhausted",
        "a compiler that is left to finish; one that is killed has usually run out of memory",
        "give the job more memory, or set MAX_JOBS=1, and run again",
    ),
    (r"Python\.h'?:? (?:No such file|file not found)", "Python's headers", "install them (apt install python3-dev)"),
    (
        r"omp\.h'?:? (?:No such file|file not found)|cannot find -lg?omp\b",
        "OpenMP for this compiler",
        "install it (apt install libomp-dev), or set CXX=g++",
    ),
    (r"libaio\.h|cannot find -laio\b", "libaio", "install it (apt install libaio-dev)"),
    (
        r"cannot execute .cc1plus|cannot find -lstdc\+\+|cannot find (?:S?crt\w+\.o|-lc\b)",
        "a whole C++ toolchain",
        "install g++ (apt install g++, or conda install cxx-compiler)",
    ),
    (
        r"(?:fatal error: '?|cannot open source file \")([^\s:'\"]+)(?:: No such file|' file not found|\")",
        r"the header \1",
        "install the package that has it, or add its folder to include_paths() or CPATH",
    ),
    (
        r"(?:cannot find|unable to find library) -l([\w+.-]+)",
        r"the library lib\1",
        "install its development package, or add its folder to LIBRARY_PATH",
    ),
    (
        r"target specific option mismatch|requires target feature",
        "intrinsics that the CPU target has",
        "guard them with the macro from simd_width(), and put cpu_arch() in cxx_args()",
    ),
    (
        r"(?:unrecognized command.line option|invalid value|Value) .(?:-std=)?c\+\+2|C\+\+2?\d+ or later",
        "a compiler for the C++ standard that torch's headers use",
        "set CXX to gcc 11 or later, and use nvcc 12 or later",
    ),
    (r"no such instruction|unknown mnemonic", "an assembler as new as the compiler", "install newer binutils"),
    (r"unsupported (?:GNU|clang) version", "a host compiler that nvcc accepts", "set CXX to an older gcc"),
    (
        r"version .((?:GLIBCXX|CXXABI)_[0-9.]+). not found",
        r"a libstdc++ with \1 in this Python, as new as the compiler's",
        "conda install -c conda-forge libstdcxx-ng, or set CXX to an older compiler",
    ),
    (
        r"version .(GLIBC_[0-9.]+). not found",
        r"a C library with \1",
        "set CXX to a compiler made for this system",
    ),
    (
        r"undefined (?:symbol: |reference to .)([^\s']+)",
        r"a definition of \1",
        "add its file to sources(), or its library to extra_ldflags()",
    ),
    (
        r"(\S+): cannot open shared object file",
        r"\1 where the loader looks",
        "add its folder to LD_LIBRARY_PATH",
    ),
    (r"failed to map segment", "a cache on a file system without noexec", "set OPBUILD_CACHE_DIR to one"),
    (
        r"does not define module export function",
        "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) or TORCH_LIBRARY in the sources",
        "name the module TORCH_EXTENSION_NAME",
    ),
    (
        r"(?s)Traceback.*\bimport torch|from torch\.utils import cpp_extension",
        "a torch whose cpp_extension can be imported",
        "check `python -c 'import torch.utils.cpp_extension'`, and reinstall what it names",
    ),
)


def _explain(output: str, summary: str, found: str, log: str = "") -> OpBuildError:
    for pattern, needed, fix in _KNOWN:
        if match := re.search(pattern, output):
            return OpBuildError(summary, shorten(match.expand(needed)), found, fix, log)
    return OpBuildError(summary, found=found, fix="correct that error; `opbuild doctor` checks the tools", log=log)


def build_failure(plan: Plan, output: str, log: str) -> OpBuildError:
    return _explain(output, f"cannot build {plan.op} for {plan.label}", tools.first_error(output), log)


def load_failure(plan: Plan, message: str) -> OpBuildError:
    return _explain(message, f"{plan.op} was built for {plan.label}, but cannot be loaded", shorten(message))


def write_failure(plan: Plan, root: Path, error: OSError) -> OpBuildError:
    found = f"{error.filename or root}: {error.strerror}"
    return OpBuildError(f"cannot build {plan.op} for {plan.label}", f"room to write in {root}", found, _FIX_SPACE)
