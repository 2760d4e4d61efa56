"""Provides a stub of NVIDIA's driver library, so that `-lcuda` links on a machine that has no driver."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Protocol

from opbuild.base.system import scratch, tools
from opbuild.toolchain.compiler import Words
from opbuild.toolchain.cuda import toolkit

_DECLARATIONS = "#include <cuda.h>\n#if __has_include(<cudaProfiler.h>)\n#include <cudaProfiler.h>\n#endif\n"
# cuda.h renames many functions by macros, and these flags select each family of names.
_FAMILIES_OF_NAMES = ((), ("-DCUDA_API_PER_THREAD_DEFAULT_STREAM",), ("-D__CUDA_API_VERSION_INTERNAL",))
_CUDA_ERROR_STUB_LIBRARY = 34


class Toolchain(Protocol):
    """What this module needs of `chosen.Toolchain`, which this folder may not import."""

    @property
    def cxx(self) -> Words: ...

    @property
    def toolkit(self) -> toolkit.Toolkit | None: ...

    def cuda_header_folders(self) -> list[str]: ...


def _output_of(command: list[str], source: str) -> str:
    answer = tools.ask(command, stdin=source)
    if answer.problem:
        raise answer.problem.error("cannot make a stub of NVIDIA's driver library")
    return answer.output


def _generate(stub: Path, toolchain: Toolchain, header_folder: str) -> None:
    """Build a library that defines each function of cuda.h, and has the soname of the real driver."""
    compiler = [*(toolchain.cxx or ("c++",)), "-x", "c"]
    names: set[str] = set()
    for flags in _FAMILIES_OF_NAMES:
        declared = _output_of([*compiler, "-E", "-P", f"-I{header_folder}", *flags, "-"], _DECLARATIONS)
        names.update(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", declared))
    source = "".join(f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in sorted(names))
    flags_for_library = ["-O0", "-shared", "-fPIC", "-fvisibility=default", "-nostdlib", "-Wl,-soname,libcuda.so.1"]
    _output_of([*compiler, *flags_for_library, "-", "-o", str(stub)], source)


def header_folders(toolchain: Toolchain) -> list[str]:
    """Return where CUDA's headers may be: in the toolkit, or in torch's wheels, which need no toolkit."""
    return [*toolchain.cuda_header_folders(), *(f"{wheel}/include" for wheel in toolkit.wheel_folders())]


def driver_stub(toolchain: Toolchain) -> Path | None:
    """Return a libcuda.so to link to: the toolkit's stub, or one made from cuda.h. Return None if there is no cuda.h.

    The stub is alone in a folder that lasts until this process exits. Pass that folder with -L or in LIBRARY_PATH, and
    never as a RUNPATH. The folder has no libcuda.so.1, so the loader cannot take the stub for the driver.
    """
    library_folders = toolchain.toolkit.library_dirs if toolchain.toolkit else ()
    shipped = next(filter(os.path.isfile, (f"{folder}/stubs/libcuda.so" for folder in library_folders)), None)
    with_header = next((folder for folder in header_folders(toolchain) if os.path.isfile(f"{folder}/cuda.h")), None)
    (stub := scratch.lasting_name() / "libcuda.so").parent.mkdir()
    if shipped:
        stub.symlink_to(shipped)
    elif with_header:
        _generate(stub, toolchain, with_header)
    return stub if shipped or with_header else None
