"""Has NVRTC compile the device code for each architecture, and writes the results as one C++ source."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from opbuild.probe.nvrtc_library import NvrtcLibrary

DONE = "[nvrtc] "  # starts the line that reports each architecture
_BYTES_IN_A_LINE = 2048
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _as_source(images: dict[str, bytes]) -> str:
    """As string literals: compilers read those quickly, and compiler caches cannot see into an .incbin."""
    lines = []
    for name, image in images.items():
        lines.append(f"alignas(16) static const char {name}[] =")
        for start in range(0, len(image), _BYTES_IN_A_LINE):
            lines.append('"' + "".join([_ESCAPES[byte] for byte in image[start : start + _BYTES_IN_A_LINE]]) + '"')
        lines.append(";")
    lines.append('extern "C" const void* opbuild_image(const char* name) {')
    lines += [f'  if (!__builtin_strcmp(name, "{name}")) return {name};' for name in images]
    return "\n".join([*lines, "  return nullptr;", "}", ""])


def build(job: dict[str, Any], workers: int) -> None:
    library, source = NvrtcLibrary(job["library"]), Path(job["source"]).read_bytes()

    def images_of(arch: dict[str, Any]) -> dict[str, bytes]:
        cubin, ptx = library.compile(source, arch["options"])
        sys.stdout.write(f"{DONE}{' '.join(arch['options'])}\n")
        sys.stdout.flush()
        return {f"sm_{arch['number']}": cubin} | ({f"compute_{arch['number']}": ptx} if arch["ptx"] else {})

    with ThreadPoolExecutor(workers) as pool:
        images = {name: image for each in pool.map(images_of, job["archs"]) for name, image in each.items()}
    Path(job["output"]).write_text(_as_source(images))
