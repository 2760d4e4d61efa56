"""Recognises the headers of torch and of Python by their paths."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

FRONTEND = "torch/csrc/api/include/"  # torch's second include folder, relative to torch/include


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
        self._real_folder = functools.cache(os.path.realpath)

    def _name(self, roots: Mapping[str, str], path: str) -> str:
        folder, file = os.path.split(path)
        real = f"{self._real_folder(folder)}/{file}"
        return next((start + real.removeprefix(root) for root, start in roots.items() if real.startswith(root)), "")

    def torchs(self, path: str) -> str:
        return self._name(self._of_torch, path).removeprefix(FRONTEND)

    def pythons(self, path: str) -> str:
        return self._name(self._of_python, path)
