"""Holds the sources and the flags of an op, for one CPU target."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

Words = tuple[str, ...]


class NvrtcInputs(NamedTuple):
    """How a CUDA op is built with no nvcc: NVRTC compiles the device code, and C++ launches it."""

    device_source: Path
    flags: Words
    host_sources: tuple[Path, ...]
    link_flags: Words

    @property
    def sources(self) -> tuple[Path, ...]:
        return (self.device_source, *self.host_sources)


class BuildInputs(NamedTuple):
    """An op's sources and flags. Those that choose a CPU or GPUs stand apart, as the plan decides about them.

    A recording stores the fields before `notes`, under these names.
    """

    sources: tuple[Path, ...] = ()
    include_paths: tuple[Path, ...] = ()
    cxx_flags: Words = ()
    nvcc_flags: Words = ()
    link_flags: Words = ()
    cpu_flags: Words = ()  # -march and its like, less those that cpu_arch() and simd_width() gave
    nvcc_cpu_flags: Words = ()  # the same for nvcc's host compiler
    follows: Words = ()  # which of cpu_arch() and simd_width() a builder put into its flags
    has_simd_macro: bool = False
    gpu_flags: tuple[Words, ...] = ()  # each is one -gencode, or an -arch with any -code
    nvcc_host: Words = ()  # the compiler that -ccbin names
    torch_flags_removed: Words = ()  # from cpp_extension.COMMON_NVCC_FLAGS, by the program
    cuda_home: str = ""  # what the program has set cpp_extension.CUDA_HOME to

    notes: Words = ()  # flags that were overruled, and why
    oldest_standard: int = 0  # of C++, for torch's headers. A -std flag for an older one is left out of the build.
    nvrtc: NvrtcInputs | None = None
    build_directory: str = ""  # the caller's, for the files that some flags leave
    # These are searched last. They come from this site's variables, so they are no part of what the op is.
    site_include_dirs: Words = ()
    site_library_dirs: Words = ()
    flags_as_given: tuple[Words, ...] = ()  # for C++, nvcc and the link. Kept only if they name a response file.

    @property
    def all_sources(self) -> tuple[Path, ...]:
        return (*self.sources, *(self.nvrtc.sources if self.nvrtc else ()))

    @property
    def all_flags(self) -> Words:
        return (*self.cxx_flags, *self.nvcc_flags, *self.link_flags)


RECORDED_FIELDS = BuildInputs._fields[: BuildInputs._fields.index("notes")]
