"""Opens a library that may depend on a CUDA library from NVIDIA's wheels."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path


def open_library(path: Path, supplied: tuple[str, ...] = ()) -> ctypes.CDLL:
    """Open the library. If the loader cannot find a dependency, open that from NVIDIA's wheels and try again."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        from opbuild.toolchain.cuda import toolkit

        # An op can link any library in the wheels, but torch preloads only the libraries that torch uses.
        missing = str(error).partition(":")[0]
        in_wheels = (f"{wheel}/lib/{missing}" for wheel in toolkit.wheel_folders())
        found = next(filter(os.path.isfile, in_wheels), None)
        if not found or found in supplied:
            raise
    ctypes.CDLL(found)
    return open_library(path, (*supplied, found))
