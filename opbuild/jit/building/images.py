"""Compiles the device code with NVRTC for each architecture, and embeds the results in one C++ source."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from opbuild.base.targets import gpu
from opbuild.cache.deps.inputs import NvrtcInputs
from opbuild.cache.objects import progress
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda.nvrtc_library import NvrtcError, NvrtcLibrary

SOURCE = "images.cpp"  # the generated source, in the build folder
_ONE_IMAGE = Job(seconds=5, peak=256 << 20)
_BYTES_IN_A_LINE = 2048
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _as_source(images: dict[str, bytes]) -> str:
    """Return C++ with the images as string literals. Those compile quickly, and ccache cannot track an .incbin."""
    lines = []
    for name, image in images.items():
        lines.append(f"alignas(16) static const char {name}[] =")
        for start in range(0, len(image), _BYTES_IN_A_LINE):
            lines.append('"' + "".join([_ESCAPES[byte] for byte in image[start : start + _BYTES_IN_A_LINE]]) + '"')
        lines.append(";")
    lines.append('extern "C" const void* opbuild_image(const char* name) {')
    lines += [f'  if (!__builtin_strcmp(name, "{name}")) return {name};' for name in images]
    return "\n".join([*lines, "  return nullptr;", "}", ""])


def build(inputs: NvrtcInputs, toolchain: Toolchain, scheduler: Scheduler) -> bool:
    """Write the generated source, or print NVRTC's error and return False. This runs in the worker."""
    from concurrent.futures import ThreadPoolExecutor

    assert toolchain.nvrtc
    library = NvrtcLibrary(toolchain.nvrtc.path)
    # Include the source through a symlink, so that no path of this machine gets into the device code.
    Path("device").unlink(missing_ok=True)
    Path("device").symlink_to(inputs.device_source.parent)
    source = os.fsencode(f'#include "device/{inputs.device_source.name}"\n')

    queued = functools.partial(progress.note_compile, Path(), progress.QUEUED, progress.Compile(SOURCE, SOURCE, None))

    def images_of(arch: gpu.CudaArch) -> dict[str, bytes]:
        options = [*inputs.flags, "-I.", gpu.nvrtc_option(arch)]
        with scheduler.slot(_ONE_IMAGE, while_queued=queued):
            cubin, ptx = library.compile(source, options)
        sys.stdout.write(f"[nvrtc] {' '.join(options)}\n")
        progress.note_one_done()
        return {f"sm_{arch.number}": cubin} | ({f"compute_{arch.number}": ptx} if arch.ptx else {})

    images: dict[str, bytes] = {}
    try:
        with ThreadPoolExecutor(job_count()) as pool:
            for of_one_arch in pool.map(images_of, toolchain.archs):
                images |= of_one_arch
    except NvrtcError as error:
        print(str(error).replace("./device/", f"{inputs.device_source.parent}/"))
        return False
    Path(SOURCE).write_text(_as_source(images))
    return True
