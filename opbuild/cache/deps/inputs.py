"""Holds the sources and the flags of an op, for one CPU target."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

Words = tuple[str, ...]


class NvrtcInputs(NamedTuple):
    """The inputs for building a CUDA op without nvcc: NVRTC compiles the device code, and C++ sources launch it."""

    device_source: Path
    flags: Words
    host_sources: tuple[Path, ...]
    link_flags: Words

    @property
    def sources(self) -> tuple[Path, ...]:
        return (self.device_source, *self.host_sources)


class BuildInputs(NamedTuple):
    """An op's sources and flags. Flags that choose a CPU or GPUs have their own fields, as the plan may overrule them.

    A recording stores the fields before `notes`, under these names.
    """

    sources: tuple[Path, ...] = ()
    include_paths: tuple[Path, ...] = ()
    cxx_flags: Words = ()
    nvcc_flags: Words = ()
    link_flags: Words = ()
    cpu_flags: Words = ()  # -march and similar flags, except the flags that cpu_arch() and simd_width() returned
    nvcc_cpu_flags: Words = ()  # -march and similar flags for nvcc's host compiler
    follows: Words = ()  # which of the methods cpu_arch and simd_width the builder used in its flags
    has_simd_macro: bool = False
    gpu_flags: tuple[Words, ...] = ()  # each item is one -gencode option, or an -arch option with its -code
    nvcc_host: Words = ()  # the compiler that -ccbin names
    torch_flags_removed: Words = ()  # flags that the program removed from cpp_extension.COMMON_NVCC_FLAGS
    cuda_home: str = ""  # the value that the program assigned to cpp_extension.CUDA_HOME

    notes: Words = ()  # messages for the user about flags that were overruled, and why
    oldest_standard: int = 0  # the C++ standard that torch's headers are written for. An older -std is raised to it.
    nvrtc: NvrtcInputs | None = None
    build_directory: str = ""  # the caller's folder for extra outputs, such as those of -save-temps
    # Folders from this machine's environment variables. They are searched last, and are not part of the op's identity.
    site_include_dirs: Words = ()
    site_library_dirs: Words = ()
    flags_as_given: tuple[Words, ...] = ()  # the raw C++, nvcc and link flags; set only if they name a response file

    @property
    def all_sources(self) -> tuple[Path, ...]:
        return (*self.sources, *(self.nvrtc.sources if self.nvrtc else ()))

    @property
    def all_flags(self) -> Words:
        return (*self.cxx_flags, *self.nvcc_flags, *self.link_flags)


RECORDED_FIELDS = BuildInputs._fields[: BuildInputs._fields.index("notes")]
