"""Represents rejections and failures as values. A problem's kind decides the advice that the user gets."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from opbuild.errors import OpBuildError, shorten


class Terms(NamedTuple):
    """The phrases that advice uses for the users of one front end. The defaults suit a user who cannot edit the op."""

    prebuild: str = "run this program once with `OPBUILD_NO_COMPILE=0`"
    add_source: str = "tell the op's authors, with this message"
    add_header_folder: str = "add its folder to CPATH"
    add_definition: str = "check that the op's package suits this torch"
    enable_intrinsics: str = "build it on a CPU that has them, for that CPU, with a compiler that forces no flags"
    flags: str = "the op's flags"
    force_header: str = "set `CXX='g++ -include {}'`"
    leave_out_arch: str = "take {} out of TORCH_CUDA_ARCH_LIST"

    @classmethod
    def for_command(cls, name: str) -> Terms:
        """Return the terms for an op that `opbuild prebuild` knows by this name."""
        return cls(prebuild=f"run `python -m opbuild prebuild {name}`")


class Kind(enum.Enum):
    """A reason why a stored entry was rejected, a tool was not chosen, or a build failed.

    Each value is a pair of texts: what was needed, and the fix. In both texts, {} stands for the problem's subject. In
    the fix, {name} stands for the field of `Terms` with that name.
    """

    # A stored entry was rejected.
    OTHER_MACHINE = "an entry that this machine can run", "{prebuild} on this kind of machine"
    OTHER_TARGET = "an entry for what the settings ask", "{prebuild} with these settings"
    OTHER_SOURCES = "an entry from these sources and flags", "{prebuild}, as after any upgrade or edit"
    OTHER_TOOLS = "an entry from this toolchain", "{prebuild} with this compiler"
    OTHER_ABI = "an entry for this torch and Python", "{prebuild} with this torch and Python"
    DAMAGED = "a whole entry", "copy the store again, or {prebuild}"
    NO_ENTRY = "an entry", "{prebuild} where there is a compiler"

    # The installed tools cannot build the op.
    NO_PROGRAM = "the program {}", "install it, or correct the setting that names it"
    NO_PYTHON = (
        "the program {}, to run a build in",
        "install it beside this embedded Python, or set sys.executable to it",
    )
    CPU_LACKS = (
        "a CPU with all that the op's flags ask for",
        "run it on such a CPU; or in {flags} ask only for what this one has, as -march=native does",
    )
    FORCED_FLAGS = (
        "a compiler that builds exactly what it is asked for",
        "set CXX to a compiler for that target, without a wrapper that forces flags",
    )
    OLD_COMPILER = "a compiler that knows the target and the op's flags", "set CXX to a newer compiler"
    OLD_STANDARD = (
        "a compiler for the C++ standard that torch's headers use",
        "set CXX to gcc 11 or later, and use nvcc 12 or later",
    )
    OLD_ASSEMBLER = "an assembler as new as the compiler", "install newer binutils"
    PARTIAL_TOOLCHAIN = "a whole C++ toolchain", "install g++ (apt install g++, or conda install cxx-compiler)"
    HOST_COMPILER = "a host compiler that nvcc accepts", "install a gcc of the version named, or use a newer toolkit"
    UNSUITED_TOOLKIT = "a CUDA compiler that suits the GPUs, the driver and torch", "set CUDA_HOME to such a toolkit"
    UNKNOWN_OWN_ARCH = (
        "a CUDA compiler that builds {}, which the op's own flags name",
        "set CUDA_HOME to a toolkit that builds it",
    )
    UNKNOWN_ARCH = (
        "a CUDA compiler that builds {}",
        "take that entry out of TORCH_CUDA_ARCH_LIST or --cuda-arch, or set CUDA_HOME to a toolkit that builds it",
    )

    # The op's sources, its flags or its dependencies are at fault.
    PYTHON_HEADERS = "Python's headers", "install them (apt install python3-dev)"
    OPENMP = (
        "OpenMP for this compiler",
        "install it (apt install libomp-dev for clang, or libgcc-12-dev and its like for gcc)",
    )
    LIBAIO = "libaio", "install it (apt install libaio-dev)"
    HEADER = "the header {}", "install the package that has it, or {add_header_folder}"
    EMPTY_SUBMODULE = (
        "the files of the git submodule {}, which is empty",
        "run `git submodule update --init --recursive` in the checkout",
    )
    ARCHIVE_WITHOUT_SUBMODULE = (
        "the files of the git submodule {}, which this copy of the sources lacks",
        "get the sources with `git clone --recursive`, and build those",
    )
    OLD_NVTX = "the header {}, which CUDA has moved", "include <nvtx3/{}> in its place, and link without -lnvToolsExt"
    NEWER_GPU = "architectures that the source can be compiled for, which {} is not", "{leave_out_arch}"
    LIBRARY = "the library lib{}", "install its development package, or add its folder to LIBRARY_PATH"
    INTRINSICS = "intrinsics that the CPU target has", "{enable_intrinsics}"
    INTRINSICS_BEYOND_TARGET = (
        "intrinsics that {} has",
        "guard them with #ifdef, or add their -m flag to {flags} for CPUs that have them",
    )
    SYMBOL = "a definition of {}", "{add_definition}"
    REMOVED_FROM_TORCH = (
        "sources that use nothing which this torch has removed",
        "use a newer release of these sources, or {}",
    )
    STANDARD_HEADER = (
        "<{}>, which newer compilers and libraries no longer include in passing",
        "add `#include <{0}>` to that file, or {force_header}",
    )
    HIDDEN_KERNEL = (
        "a definition of {}; from CUDA 13 on, a kernel template is hidden from other sources",
        "set `NVCC_APPEND_FLAGS=-static-global-template-stub=false`",
    )
    OTHER_STRING_ABI = (
        "the same std::string as torch's and the system's libraries have",
        "take {} out of {flags}",
    )
    MODULE = (
        "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) or TORCH_LIBRARY in the sources",
        "name the module TORCH_EXTENSION_NAME, and list its file among the sources",
    )
    NO_MODULE = "a Python module in the sources", "pass `is_python_module=False`, and call the operators in torch.ops"
    C_SOURCE = (
        "C++ in {}: as with torch's `load`, a .c file is compiled as C++",
        'give its functions extern "C" linkage, and make its code valid C++',
    )
    REGISTERED = (
        "a process in which the operators and types of {} are not registered yet",
        "restart Python, or rename the op and its TORCH_LIBRARY namespace or its classes",
    )
    SHARED_LIBRARY = "{} where the loader looks", "add its folder to LD_LIBRARY_PATH"
    OLD_LIBSTDCXX = (
        "a libstdc++ with {} in this Python, as new as the compiler's",
        "conda install -c conda-forge libstdcxx-ng, or set CXX to an older compiler",
    )
    OLD_GLIBC = "a C library with {}", "set CXX to a compiler made for this system"
    BROKEN_TORCH = (
        "a torch whose cpp_extension can be imported",
        "check `python -c 'import torch.utils.cpp_extension'`, and reinstall what it names",
    )
    CHANGED_TORCH = "a cpp_extension that has {}", "upgrade opbuild, or use a torch that its manual names"
    WRONG_VALUES = (
        "the results that the op's own check expects",
        "build without a compiler wrapper that adds maths flags; `opbuild cache clear` removes a stored entry",
    )

    # The operating system stopped the build. That says nothing about what the tools can build.
    DISK_FULL = "room in {}", "free some space there, or set TMPDIR or OPBUILD_CACHE_DIR to another disk"
    QUOTA = "room within your disk quota for {}", "remove files of yours, or set TMPDIR or OPBUILD_CACHE_DIR elsewhere"
    READ_ONLY = "a writable file system at {}", "set TMPDIR or OPBUILD_CACHE_DIR to one"
    DENIED = "permission for {}", "correct its mode; all who share a cache need a umask such as 002"
    NOEXEC = "a file system without noexec at {}", "set TMPDIR or OPBUILD_CACHE_DIR to one"
    IO_ERROR = "a file system that answers at {}", "run again; if it recurs, have that disk or mount checked"
    BAD_PATH = "a valid path to {}", "check that each folder on it exists, and shorten it if it is very long"
    FILE_SIZE_LIMIT = "a higher limit on the size of a file", "raise `ulimit -f`"
    PROCESS_LIMIT = "a higher limit on processes", "raise `ulimit -u` or the job's pids limit, or set MAX_JOBS=1"
    OPEN_FILE_LIMIT = "a higher limit on open files", "raise `ulimit -n`"
    SYSTEM_FILE_LIMIT = "room in the system's table of open files", "run again later, or raise fs.file-max"
    CPU_TIME_LIMIT = "a higher limit on CPU time", "raise `ulimit -t`"
    STACK_LIMIT = "a higher limit on the stack", "raise `ulimit -s`"
    ADDRESS_LIMIT = "a higher limit on memory", "raise `ulimit -v` and `ulimit -d`"
    ARGUMENT_LIMIT = "a shorter command line and environment", "unset large variables, or raise `ulimit -s`"
    MEMORY = (
        "a compiler that is left to finish; one that is killed has usually run out of memory",
        "give the job more memory, and run again",
    )
    NO_ANSWER = "a tool that answers", "run again; if it recurs, check the file system or licence server that it uses"

    UNEXPLAINED = "", "correct that error; `opbuild doctor` checks the tools"

    @property
    def is_lasting(self) -> bool:
        """Return whether the failure is sure to recur until the tools change."""
        return self in (
            Kind.NO_PROGRAM,
            Kind.CPU_LACKS,
            Kind.FORCED_FLAGS,
            Kind.OLD_COMPILER,
            Kind.OLD_ASSEMBLER,
            Kind.HOST_COMPILER,
            Kind.UNSUITED_TOOLKIT,
            Kind.UNKNOWN_ARCH,
            Kind.UNKNOWN_OWN_ARCH,
        )


class Problem(NamedTuple):
    """One reason for a rejection or a failure. `text` says what was found. `subject` fills the {} in the advice."""

    kind: Kind
    text: str
    subject: str = ""

    def __str__(self) -> str:
        return self.text

    @property
    def needed(self) -> str:
        return shorten(self.kind.value[0].replace("{}", self.subject))

    @property
    def fix(self) -> str:
        return self.fix_in(Terms())

    def fix_in(self, terms: Terms) -> str:
        template: str = self.kind.value[1]
        phrases = {name: text.replace("{}", self.subject) for name, text in terms._asdict().items()}
        return shorten(template.format(self.subject, **phrases))

    def about(self, what: object) -> Problem:
        """Return a copy whose text starts with `what`, the name of the thing that has the problem."""
        return self._replace(text=f"{what}: {self.text}")

    def error(
        self,
        summary: str,
        *,
        found: Sequence[Problem] = (),
        log: str = "",
        terms: Terms = Terms(),
        raised_as: type[OpBuildError] = OpBuildError,
    ) -> OpBuildError:
        """Return an exception with this problem's advice. It lists the problems in `found`, or else this problem."""
        texts = [problem.text for problem in found or [self]]
        return raised_as(summary, self.needed, texts, self.fix_in(terms), log)
