"""What an op is, apart from any machine: its sources, its flags and a few facts about it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opbuild.problems import Terms
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import CudaArch, Version

if TYPE_CHECKING:
    import ctypes

    from opbuild.problems import Problem

    # It gets the open library, its GPU architectures and the version of CUDA that built it.
    Verifier = Callable[[ctypes.CDLL, tuple[CudaArch, ...], Version], Problem | None]


class NvrtcInputs(NamedTuple):
    """How a CUDA op is built with no nvcc: NVRTC compiles the device code, and C++ launches it."""

    device_source: Path
    flags: tuple[str, ...]
    host_sources: tuple[Path, ...]
    link_flags: tuple[str, ...]

    @property
    def sources(self) -> tuple[Path, ...]:
        return (self.device_source, *self.host_sources)


class BuildInputs(NamedTuple):
    """An op's sources and flags for one CPU target. The flags hold no -march and no -gencode: the plan adds those."""

    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    wants_simd_macro: bool = False
    # The op's own choice of GPUs. Each option is one -gencode, or an -arch with any -code.
    gpu_options: tuple[tuple[str, ...], ...] = ()
    nvcc_host: tuple[str, ...] = ()  # the compiler that its -ccbin names
    torch_flags_removed: tuple[str, ...] = ()  # from cpp_extension.COMMON_NVCC_FLAGS, by the program
    cuda_home: str = ""  # what the program has set cpp_extension.CUDA_HOME to
    notes: tuple[str, ...] = ()  # flags that were overruled, and why
    oldest_standard: int = 0  # of C++, for torch's headers. A -std flag for an older one is left out of the build.
    nvrtc: NvrtcInputs | None = None
    # Searched last. They come from this site's CFLAGS and LDFLAGS, so they are no part of what the op is.
    site_include_dirs: tuple[str, ...] = ()
    site_library_dirs: tuple[str, ...] = ()
    before_response_files: BuildInputs | None = None  # the same with each @file left as it was given, if there is any


class Result(enum.Enum):
    """What opening an op's library gives."""

    LIBRARY = "a ctypes library, whatever it holds"
    MODULE = "the Python module that it defines"
    WHATEVER_IT_HOLDS = "that module, or else the namespace torch.ops.<name> that it fills, or else a ctypes library"


class OpDefinition(NamedTuple):
    """All that a load or a build needs to know about one op. The defaults are those of a user's op."""

    name: str
    inputs_for: Callable[[CpuTarget], BuildInputs]
    tuned: bool  # its flags say something about the CPU, so one of the portable levels can be chosen for it
    cuda: bool = False
    asked_target: CpuTarget | None = None  # what its own flags make; None if it leaves the choice of a level to us
    # If it has `gpu_options`, TORCH_CUDA_ARCH_LIST adds nothing to them.
    own_gpus_replace_the_list: bool = False
    oldest_gpu: Version = (0, 0)
    # It is compiled with torch's and Python's headers and torch's flags, so its nvcc must be of torch's CUDA version.
    torch_headers: bool = True
    # It is linked to torch's libraries, which may therefore have to be in the process before it is opened.
    torch_libraries: bool = True
    static_cuda_runtime: bool = False  # or else it shares the libcudart that torch has loaded
    # Its source may need the instructions of one exact GPU, which only an architecture such as 9.0a gives.
    may_need_exact_gpu: bool = True
    # Its results must not change with the compiler, so fast-math is refused.
    exact_math: bool = False
    # Checks a new library's results before it is published. It is called in a child process, so it must pickle.
    verify: Verifier | None = None
    instead_of_cuda: str = ""  # advice for a user whose torch cannot build it
    result: Result = Result.WHATEVER_IT_HOLDS
    terms: Terms = Terms()  # how advice names what its user can change
    package_store: Path | None = None  # the folder `prebuilt` in the package that the op belongs to
    accepts_gpu: Callable[[Version], bool] = lambda _: True  # beyond `oldest_gpu`
    check_buildable: Callable[[], None] = lambda: None
    # A builder's `load`, if it overrides that. It may first open a library whose symbols this one needs.
    own_load: Callable[[], object] | None = None
    describe: Callable[[OpDefinition], dict[str, Any]] | None = None  # for a recording

    @property
    def is_built_with_torch(self) -> bool:
        """Whether its build could use anything of torch or Python. What it really uses is found out afterwards."""
        return self.torch_headers or self.torch_libraries

    def runs_on(self, gpu: Version) -> bool:
        return gpu >= self.oldest_gpu and self.accepts_gpu(gpu)
