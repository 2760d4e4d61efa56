"""What an op is, apart from any machine: its sources, its flags and a few facts about it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import Version


@dataclass(frozen=True)
class NvrtcInputs:
    """How a CUDA op is built with no nvcc: NVRTC compiles the device code, and C++ launches it."""

    device_source: Path
    flags: tuple[str, ...]
    host_sources: tuple[Path, ...]
    link_flags: tuple[str, ...]


@dataclass(frozen=True)
class BuildInputs:
    """An op's sources and flags for one CPU target. They hold no -march and no -gencode: the plan adds those."""

    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    wants_simd_macro: bool = False
    features: frozenset[str] = frozenset()  # CPU features that the op's own flags turn on
    notes: tuple[str, ...] = ()  # flags that were overruled, and why
    nvrtc: NvrtcInputs | None = None
    # Searched last. They come from this site's CFLAGS and LDFLAGS, so they are no part of what the op is.
    site_include_dirs: tuple[str, ...] = ()
    site_library_dirs: tuple[str, ...] = ()


class Result(enum.Enum):
    """What opening an op's library gives."""

    LIBRARY = "a ctypes library, whatever it holds"
    MODULE = "the Python module that it defines"
    MODULE_OR_OPERATORS = "that module, or else the namespace torch.ops.<name> that it fills"


@dataclass(frozen=True)
class OpDefinition:
    """All that a load or a build needs to know about one op. The defaults are those of a user's op."""

    name: str
    inputs_for: Callable[[CpuTarget], BuildInputs]
    tuned: bool  # built for each CPU target, or else for the baseline alone
    cuda: bool = False
    oldest_gpu: Version = (0, 0)
    # It is built against torch's and Python's headers and libraries, and so serves only this pair of them.
    links_torch: bool = True
    # Its source may need the instructions of one exact GPU, which only an architecture such as 9.0a gives.
    may_need_exact_gpu: bool = True
    # Its results must not change with the compiler, so fast-math is refused.
    exact_math: bool = False
    # It has the interface of csrc/abi.h, through which its results can be compared with known values.
    has_known_values: bool = False
    result: Result = Result.MODULE_OR_OPERATORS
    package_store: Path | None = None  # the folder `prebuilt` in the package that the op belongs to
    accepts_gpu: Callable[[Version], bool] = lambda _: True  # beyond `oldest_gpu`
    check_buildable: Callable[[], None] = lambda: None
    # A builder's `load`, if it overrides that. It may first open a library whose symbols this one needs.
    own_load: Callable[[], object] | None = None

    def runs_on(self, gpu: Version) -> bool:
        return gpu >= self.oldest_gpu and self.accepts_gpu(gpu)
