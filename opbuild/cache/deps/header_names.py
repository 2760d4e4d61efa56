"""Recognises the headers of torch and of Python by their paths."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

FRONTEND = "torch/csrc/api/include/"  # torch's second include folder, relative to torch/include


def _start_of_names(roots: Mapping[str, str], folder: str) -> str | None:
    """Return what an #include has before the name of a file in this folder, or None if no root holds the folder."""
    real = f"{os.path.realpath(folder)}/"
    return next((start + real.removeprefix(root) for root, start in roots.items() if real.startswith(root)), None)


def _name(start_in: Callable[[str], str | None], path: str) -> str:
    folder, file = os.path.split(path)
    return "" if (start := start_in(folder)) is None else start + file


class HeaderNames:
    """A map from the path of a torch or Python header to its name in an #include. Any other path maps to ""."""

    def __init__(self, torch_folder: Path, listed: Iterable[str] = ()) -> None:
        include = torch_folder / "include"
        # In conda's torch, `include` holds only symlinks, and an op may reach their targets by other paths.
        parts = list(include.iterdir()) if include.is_dir() else []
        self._of_torch = {f"{os.path.realpath(part)}/": f"{part.name}/" for part in parts}
        self._of_torch[f"{os.path.realpath(include)}/"] = ""
        self.torchs_first_parts = {part.name for part in parts}
        folders = [os.path.dirname(path) for path in listed if path.endswith("/patchlevel.h")]
        self._of_python = {f"{os.path.realpath(each)}/": "" for each in (*folders, sysconfig.get_path("include"))}
        self._in_torch = functools.cache(functools.partial(_start_of_names, self._of_torch))
        self._in_python = functools.cache(functools.partial(_start_of_names, self._of_python))

    def torchs(self, path: str) -> str:
        return _name(self._in_torch, path).removeprefix(FRONTEND)

    def pythons(self, path: str) -> str:
        return _name(self._in_python, path)
