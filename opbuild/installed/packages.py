"""Reads what an installer has recorded of a package, and finds its native libraries. It imports no package."""

from __future__ import annotations

import csv
import functools
import importlib.machinery
import importlib.metadata
import json
import os
import re
import shlex
import site
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from opbuild.store.layout import HOME
from opbuild.system import elf

_LIBRARY = re.compile(r"\.so(?:\.[0-9]+)*$")
_FOR_ONE_PYTHON = re.compile(r"\.cpython-[^.]+\.so$")
_USES_TORCH = re.compile(r"\0(?:lib(?:torch|c10)(?:_\w+)?\.so\0|_Z[A-Z]*(?:3c10|2at|5torch)[0-9]|aoti_torch_)")
_IS_AN_OP = re.compile(r"\0(?:PyInit_|__cudaRegisterFatBinary\0)")
_TORCH_AND_ITS_OWN = re.compile(r"torch|pytorch|triton|nvidia-.*-cu[0-9]+|nvidia-(?:cu|nv|nccl).*")
_NOT_SOURCES = ("build", "dist", "node_modules", "site-packages", "__pycache__")


def files_in_checkout(folder: str | Path) -> Iterator[Path]:
    """Yield the files of a project, less hidden folders, environments and what its builds have left."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_SOURCES]
        yield from (Path(parent, name) for name in names)


def name_in(file_name: str) -> str:
    return canonicalize_name(re.split(r"-|\.egg-info$", file_name)[0])


def is_torchs_own(file_name: str) -> bool:
    """Return whether this wheel or dist-info is torch's, or of the libraries that torch brings."""
    return bool(_TORCH_AND_ITS_OWN.fullmatch(name_in(file_name)))


def op_libraries_among(libraries: Iterable[Path], *, are_for_torch: bool = False) -> list[Path]:
    """Return those that use torch. If any does, or if they `are_for_torch`, add the modules and the CUDA code."""
    names = {library: elf.dynamic_names(library) for library in libraries}
    using_torch = [library for library, text in names.items() if _USES_TORCH.search(text)]
    if not (using_torch or are_for_torch):
        return []
    return [path for path, text in names.items() if path in using_torch or _IS_AN_OP.search(text) or _is_damaged(path)]


def _is_damaged(library: Path) -> bool:
    """Return whether a file that is named as a module is missing, or cannot be read as a library."""
    is_module = library.name.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES[:-1]))
    return is_module and not elf.dynamic_names(library)


class Package:
    """One installed distribution. `folder` is its dist-info or egg-info."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._distribution = folder, importlib.metadata.PathDistribution(folder)
        self.name = name_in(folder.name)
        has_version = folder.suffix == ".dist-info" and "-" in folder.stem
        self.version = folder.stem.partition("-")[2] if has_version else self._distribution.version
        self.is_from_torchs_builder = False  # known only of a package that has just been built

    def _text(self, name: str) -> str:
        return self._distribution.read_text(name) or ""

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @functools.cached_property
    def _origin(self) -> dict[str, Any]:
        """Return where it came from, unless that was an index."""
        return dict(json.loads(self._text("direct_url.json") or "{}"))

    @property
    def _local_origin(self) -> str:
        url = urllib.parse.urlsplit(self._origin.get("url", ""))
        return urllib.parse.unquote(url.path) if url.scheme == "file" and "vcs_info" not in self._origin else ""

    @property
    def checkout(self) -> str:
        """Return the project's folder if the package is editable."""
        if self._origin.get("dir_info", {}).get("editable"):
            return self._local_origin
        is_developed = self.folder.suffix == ".egg-info" and (self.folder.parent / "setup.py").exists()
        return str(self.folder.parent) if is_developed else ""

    @property
    def is_from_a_wheel_file(self) -> bool:
        return str(self._origin.get("url", "")).endswith(".whl")

    @property
    def is_from_a_folder(self) -> bool:
        return "dir_info" in self._origin

    @property
    def is_for_a_platform(self) -> bool:
        return bool(re.search(r"(?m)^Tag: .*linux", self._text("WHEEL")))

    @property
    def is_published(self) -> bool:
        """Return whether its tags are such as a public index takes, so that no installer can have built it."""
        return bool(re.search(r"(?m)^Tag: .*-(?:many|musl)linux", self._text("WHEEL")))

    @functools.cached_property
    def requirements(self) -> dict[str, Requirement]:
        found: dict[str, Requirement] = {}
        for line in self._distribution.requires or ():
            try:
                requirement = Requirement(line)
            except InvalidRequirement:  # old packages have some that pip once took
                continue
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                found[canonicalize_name(requirement.name)] = requirement
        return found

    @functools.cached_property
    def recorded(self) -> list[tuple[str, str]]:
        """Return each installed file's path from the folder that holds the package, and any size that it had."""
        if old_list := self._text("installed-files.txt"):
            return [(f"{self.folder.name}/{line}", "") for line in old_list.splitlines()]
        return [(row[0], row[-1]) for row in csv.reader(self._text("RECORD").splitlines()) if row]

    def _can_import(self, path: Path) -> bool:
        """Return whether a file of the checkout lies in or beside one of its packages, and not in some example."""
        checkout = Path(self.checkout)
        if any((folder / "__init__.py").exists() for folder in path.parents if folder.is_relative_to(checkout)):
            return True
        finders = (self.folder.parent / name for name, _ in self.recorded if re.fullmatch(r"[^/]*\.(pth|py)", name))
        text = "\n".join([*(finder.read_text(errors="replace") for finder in finders if finder.is_file()), ""])
        module = path.with_name(path.name.partition(".")[0])
        return path.parent in (checkout, checkout / "src") or f"{path.parent}\n" in text or f"{module}'" in text

    @functools.cached_property
    def libraries(self) -> list[Path]:
        """Return its shared libraries, less the entries of a store of ours, which each load checks."""
        found = [
            Path(os.path.normpath(self.folder.parent / name)) for name, _ in self.recorded if _LIBRARY.search(name)
        ]
        for path in files_in_checkout(self.checkout) if self.checkout else ():
            is_for_this_python = path.name.endswith(importlib.machinery.EXTENSION_SUFFIXES[0])
            if _LIBRARY.search(path.name) and (is_for_this_python or not _FOR_ONE_PYTHON.search(path.name)):
                found += [path] if self._can_import(path) else []
        return sorted(path for path in set(found) if HOME not in path.parts)

    @functools.cached_property
    def op_libraries(self) -> list[Path]:
        """Return the libraries to check."""
        if is_torchs_own(self.folder.name) or not self.libraries:
            return []
        are_for_torch = self.is_from_torchs_builder or ("torch" in self.requirements and not self.is_published)
        return op_libraries_among(self.libraries, are_for_torch=are_for_torch)

    @property
    def folders_with_ops(self) -> list[Path]:
        """Return the folders of the top-level Python packages that hold its ops."""
        root = Path(self.checkout or self.folder.parent)
        found = set()
        for library in self.op_libraries:
            inside = (folder for folder in reversed(library.parents) if root in folder.parents)
            found.add(next((folder for folder in inside if (folder / "__init__.py").exists()), root))
        return sorted(folder for folder in found - {root} if folder.parent in (root, root / "src"))

    @property
    def mend(self) -> str:
        """Return the command that installs it anew, for the torch that is here now."""
        again = ["opbuild", "pip", "install", "--force-reinstall", "--no-deps"]
        if self.checkout:
            return shlex.join([*again, "-e", self.checkout])
        if vcs := self._origin.get("vcs_info"):
            inner = f"#subdirectory={self._origin['subdirectory']}" if "subdirectory" in self._origin else ""
            return shlex.join([*again, f"{vcs['vcs']}+{self._origin['url']}@{vcs['commit_id']}{inner}"])
        if self._origin and not self.is_from_a_wheel_file:
            return shlex.join([*again, self._local_origin or self._origin["url"]])
        return shlex.join([*again, f"{self.name}=={self.version.partition('+')[0]}"])


def environment_folders() -> list[str]:
    """Return where this Python finds packages, or would once pip has made the folder."""
    from_the_start = sys.path[1:] if os.path.abspath(sys.path[0]) == os.getcwd() else sys.path  # `python -m` adds that
    return [*from_the_start, *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]


def in_folders(folders: Iterable[str | Path]) -> list[Package]:
    """Return the packages in these folders, in that order."""
    parents = dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders)
    kinds = ("*.dist-info", "*.egg-info")
    return [
        Package(path) for parent in parents for kind in kinds for path in sorted(parent.glob(kind)) if path.is_dir()
    ]
