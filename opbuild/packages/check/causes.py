"""Finds why a library cannot be opened, from the dynamic loader's error message."""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind
from opbuild.base.targets import gpu
from opbuild.errors import shorten
from opbuild.toolchain import torch_build
from opbuild.toolchain.torch_libraries import is_torchs

_OF_CUDA = re.compile(r"lib(?:cu(?:dart|blas|fft|rand|solver|sparse|pti)|nvrtc|nvJitLink|nvjpeg)\w*\.so")
_FROM_A_GUARD = re.compile(r"was built for another torch\n +needed +(.*)")  # see guard.py


class Cause(enum.Enum):
    """Lists the reasons why a package can be broken. Each value completes "it ..."."""

    TORCH = "was built for another torch"
    ABI = "was built for another C++ ABI"
    CUDA = "was built for another major version of CUDA"
    LIBSTDCXX = "was built for a newer libstdc++"
    GLIBC = "was built for a newer C library"
    PYTHON = "was built for another Python"
    CPU = "was built for another CPU"
    GPU = "was built for another GPU"
    MISSING = "needs something that is not here"
    MISNAMED = "has a module that was built under another name"
    DAMAGED = "has a library that does not open"

    @property
    def concerns_torch(self) -> bool:
        return self in (Cause.TORCH, Cause.ABI, Cause.CUDA)

    @property
    def fix_after_a_build(self) -> str:
        """Return the advice for a package that was just built here, where building again would not help."""
        return _FIXES_AFTER_A_BUILD.get(self, "use a release that supports this torch, or tell its authors")


_FIXES_AFTER_A_BUILD = {
    Cause.ABI: "take -D_GLIBCXX_USE_CXX11_ABI=0 out of its flags, and out of CFLAGS and CXXFLAGS",
    Cause.LIBSTDCXX: Kind.OLD_LIBSTDCXX.value[1],
    Cause.GLIBC: Kind.OLD_GLIBC.value[1],
    Cause.CPU: "take the -m flags that this CPU lacks out of its flags, or install it on a CPU that has them",
    Cause.GPU: "use a release that supports this GPU",
    Cause.MISSING: "if that is a library, add its folder to LD_LIBRARY_PATH; or else tell the package's authors",
    Cause.MISNAMED: "in its source, name the module as in PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)",
}


class Finding(NamedTuple):
    """Describes one fault that was found in a package."""

    cause: Cause
    evidence: str
    is_in_another_library: bool = False  # the fault lies in a dependency of the checked library

    @property
    def is_beyond_other_packages(self) -> bool:
        """Return whether the fault is surely this package's own, so that installing other packages cannot cure it."""
        return self.cause not in (Cause.MISSING, Cause.DAMAGED) and not self.is_in_another_library


def _about_symbol(symbol: str) -> Finding:
    name = diagnose.demangled(symbol)
    evidence = f"needs {shorten(name, 200)}, which nothing defines"
    if is_torchs(symbol):
        has_old_strings = re.search(r"std::(?:basic_)?(?:o?string|list)", name)  # the new ABI has std::__cxx11
        return Finding(Cause.ABI if has_old_strings else Cause.TORCH, evidence)
    if re.match(r"_?Py[A-Z_]", name):
        return Finding(Cause.PYTHON, evidence)
    return Finding(Cause.LIBSTDCXX if re.match(r"std::|__cxa_", name) else Cause.MISSING, evidence)


def _about_library(name: str) -> Finding:
    torch = torch_build.probe()
    kind = f"for CUDA {gpu.dotted(torch.cuda)}" if torch.cuda else "without CUDA"
    if is_torchs(name) or _OF_CUDA.match(name):
        cause = Cause.CUDA if torch.cuda and _OF_CUDA.match(name) else Cause.TORCH
        return Finding(cause, f"needs {name}, and torch {torch.version} is built {kind}")
    return Finding(Cause.MISSING, f"needs {name}, which the loader does not find")


def explain(library: Path, complaint: str) -> Finding:
    if guarded := _FROM_A_GUARD.search(complaint):
        return Finding(Cause.TORCH, f"opens only beside {guarded[1]}")
    text = complaint.removeprefix(f"{library}: ").removeprefix(f"{library.resolve()}: ")
    problem = diagnose.from_output(f"error: {text}", library.parent)
    if problem.kind is Kind.SYMBOL:
        return _about_symbol(problem.subject)._replace(is_in_another_library=text.startswith("/"))
    if problem.kind is Kind.SHARED_LIBRARY:
        return _about_library(problem.subject)
    if problem.kind in (Kind.OLD_LIBSTDCXX, Kind.OLD_GLIBC):
        cause = Cause.LIBSTDCXX if problem.kind is Kind.OLD_LIBSTDCXX else Cause.GLIBC
        return Finding(cause, f"needs {problem.subject}, which {text.partition(':')[0]} lacks")
    return Finding(Cause.CPU if "SIGILL" in text else Cause.DAMAGED, f"does not open: {shorten(text)}")
