"""Calls NVRTC through ctypes. NVRTC may initialise the CUDA driver, so only child processes make these calls."""

from __future__ import annotations

import ctypes
import glob
import os
from collections.abc import Sequence
from typing import Any


class NvrtcError(Exception):
    """A failed call to NVRTC. After a failed compile, the text includes the compiler's log."""


class NvrtcLibrary:
    """One libnvrtc, opened by its path."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        # NVRTC opens libnvrtc-builtins by its bare name. Preload that library, as its folder may not be searched.
        beside = glob.escape(os.path.dirname(path))
        for builtins in glob.glob(f"{beside}/libnvrtc-builtins.so.{major.value}.{minor.value}"):
            ctypes.CDLL(builtins)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._library[f"nvrtc{name}"](*arguments):
            raise NvrtcError(f"error: nvrtc{name}: {self._library.nvrtcGetErrorString(status).decode()}")

    def _result(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", program, result)
        return result.raw

    def architectures(self) -> list[int]:
        """Return the architectures as numbers: 90 is sm_90."""
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", numbers)
        return list(numbers)

    def compile(self, source: bytes, options: Sequence[str]) -> tuple[bytes, bytes]:
        """Return the cubin and the PTX, for options that name one real architecture."""
        program = ctypes.c_void_p()
        self._call("CreateProgram", ctypes.byref(program), source, b"device.cu", 0, None, None)
        try:
            words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
            try:
                self._call("CompileProgram", program, len(options), words)
            except NvrtcError as error:
                log = self._result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise NvrtcError(f"{log}\n{error}") from None
            return self._result(program, "CUBIN"), self._result(program, "PTX")
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


def describe(path: str) -> tuple[tuple[int, int], list[int]] | str:
    """Return the library's version and architectures, or a text that says why the library cannot be used."""
    try:
        library = NvrtcLibrary(path)
        return library.version, library.architectures()
    except (OSError, AttributeError, NvrtcError) as failure:
        return str(failure)
