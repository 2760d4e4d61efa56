"""Has NVRTC compile the device code for each architecture, and writes the results as one C++ source."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opbuild.base.targets import gpu
from opbuild.toolchain.cuda.nvrtc_library import NvrtcError, NvrtcLibrary

_BYTES_IN_A_LINE = 2048
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


class NvrtcJob(NamedTuple):
    """What the worker needs to be told."""

    library: str
    source: Path
    flags: tuple[str, ...]
    archs: tuple[gpu.CudaArch, ...]
    output: str
    workers: int


def _as_source(images: dict[str, bytes]) -> str:
    """Return the images as string literals: compilers read those quickly, and compiler caches cannot see into an
    .incbin.
    """
    lines = []
    for name, image in images.items():
        lines.append(f"alignas(16) static const char {name}[] =")
        for start in range(0, len(image), _BYTES_IN_A_LINE):
            lines.append('"' + "".join([_ESCAPES[byte] for byte in image[start : start + _BYTES_IN_A_LINE]]) + '"')
        lines.append(";")
    lines.append('extern "C" const void* opbuild_image(const char* name) {')
    lines += [f'  if (!__builtin_strcmp(name, "{name}")) return {name};' for name in images]
    return "\n".join([*lines, "  return nullptr;", "}", ""])


def build(job: NvrtcJob, note_one_done: Callable[[], None]) -> bool:
    """Write the source, or print NVRTC's complaint and return False. It runs in the worker."""
    from concurrent.futures import ThreadPoolExecutor

    library = NvrtcLibrary(job.library)
    # Through a link, so that no path of this machine can get into the code.
    Path("device").unlink(missing_ok=True)
    Path("device").symlink_to(job.source.parent)
    source = os.fsencode(f'#include "device/{job.source.name}"\n')

    def images_of(arch: gpu.CudaArch) -> dict[str, bytes]:
        options = [*job.flags, "-I.", gpu.nvrtc_option(arch)]
        cubin, ptx = library.compile(source, options)
        sys.stdout.write(f"[nvrtc] {' '.join(options)}\n")
        note_one_done()
        return {f"sm_{arch.number}": cubin} | ({f"compute_{arch.number}": ptx} if arch.ptx else {})

    images: dict[str, bytes] = {}
    try:
        with ThreadPoolExecutor(job.workers) as pool:
            for of_one_arch in pool.map(images_of, job.archs):
                images |= of_one_arch
    except NvrtcError as error:
        print(str(error).replace("./device/", f"{job.source.parent}/"))
        return False
    Path(job.output).write_text(_as_source(images))
    return True
