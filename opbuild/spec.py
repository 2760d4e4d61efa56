"""What an op is, and the two ops that opbuild brings."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbuild.errors import OpBuildError
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import Version

_PACKAGE = Path(__file__).parent
# An installed package holds csrc; in a checkout it is a sibling.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


@dataclass(frozen=True)
class OpSpec:
    """Sources and flags, with no -march and no -gencode: those are the plan's."""

    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    wants_simd_macro: bool = False
    features: frozenset[str] = frozenset()  # CPU features that the op's own flags turn on
    notes: tuple[str, ...] = ()  # flags that were overruled, and why


@dataclass(frozen=True)
class Recipe:
    name: str
    spec_for: Callable[[CpuTarget], OpSpec]
    open: Callable[[Path], Any]
    tuned: bool  # built for each CPU target, or else for the baseline alone
    cuda: bool = False
    uses_torch: bool = False  # tied to torch's and Python's ABI; our own ops are plain C
    oldest_gpu: Version = (0, 0)
    check_buildable: Callable[[], None] = lambda: None


# No C++ runtime is linked, so conda's older libstdc++ cannot matter. Fast-math is also cancelled at the link,
# where it would add start-up code that flushes subnormals in the whole process.
_EXACT = ("-O2", "-fno-fast-math", "-fno-unsafe-math-optimizations")
_CXX = (
    *("-std=c++17", *_EXACT, "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fvisibility=hidden"),
)
_LINK = (*_EXACT, "-Wl,--as-needed", "-Wl,-z,defs", "-Wl,--exclude-libs,ALL")
_NVCC = ("-std=c++17", "--ftz=false", "--fmad=false", *(f"-Xcompiler={flag}" for flag in _CXX[1:]))
_PYTHON = CSRC / "python" / "entries.cpp"

_CPU_ADAM = OpSpec((CSRC / "cpu_adam.cpp", _PYTHON), cxx_flags=_CXX, link_flags=_LINK, wants_simd_macro=True)
_FUSED_ADAM = OpSpec(
    (CSRC / "fused_adam.cu", _PYTHON),
    cxx_flags=_CXX,
    nvcc_flags=_NVCC,
    link_flags=(*_LINK, "-lcudart", "-ldl", "-lrt", "-lpthread"),
)


def _open_library(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


BUILT_IN = {
    "cpu_adam": Recipe("cpu_adam", lambda _: _CPU_ADAM, _open_library, tuned=True),
    "fused_adam": Recipe("fused_adam", lambda _: _FUSED_ADAM, _open_library, tuned=False, cuda=True),
}


def built_in(name: str) -> Recipe:
    if name not in BUILT_IN:
        fix = "for any other op, subclass opbuild.OpBuilder or import opbuild.deepspeed"
        raise OpBuildError(f"there is no op named {name!r}", " or ".join(BUILT_IN), fix=fix)
    return BUILT_IN[name]
