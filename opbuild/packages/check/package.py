"""Reads an installed package's metadata and finds its native libraries, without importing the package."""

from __future__ import annotations

import contextlib
import csv
import functools
import importlib.machinery
import json
import os
import re
import urllib.parse
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from opbuild.base.system import elf, scratch
from opbuild.cache.store.layout import HOME
from opbuild.packages.check import editables
from opbuild.packages.check.scanning import LIBRARY, STAMP, TORCH, USES_TORCH, name_in
from opbuild.packages.check.stamp import Stamp
from opbuild.packages.project import canonical_name, files_in_checkout

_IS_AN_OP = re.compile(r"\0(?:PyInit_|__cudaRegisterFatBinary\0)")
_NOT_FOR_USERS = ("test", "tests", "docs", "examples", "benchmarks", "scripts", "setup")


def is_for_another_python(library: Path) -> bool:
    is_for_this_python = library.name.endswith(importlib.machinery.EXTENSION_SUFFIXES[0])
    return not is_for_this_python and bool(re.search(r"\.cpython-[^.]+\.so$", library.name))


def module_defined_by(library: Path) -> str:
    """Return the Python module that the library defines, or "". Of several, prefer the module named like the file."""
    defined, own = re.findall(r"PyInit_(\w+)\0", elf.dynamic_names(library)), library.name.partition(".")[0]
    return own if own in defined else "".join(defined[:1])


def op_libraries_among(libraries: Iterable[Path], *, are_for_torch: bool = False) -> list[Path]:
    """Return the libraries that use torch, are Python modules, hold CUDA code or are damaged.

    Return [] if no library uses torch, unless the caller knows that the libraries `are_for_torch`.
    """
    names = {library: elf.dynamic_names(library) for library in libraries}
    using_torch = [library for library, text in names.items() if re.search(USES_TORCH, text)]
    if not (using_torch or are_for_torch):
        return []
    return [path for path, text in names.items() if path in using_torch or _IS_AN_OP.search(text) or _is_damaged(path)]


def _is_damaged(library: Path) -> bool:
    """Return whether a file named like an extension module is missing, or cannot be read as a library."""
    is_module = library.name.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES[:-1]))
    return is_module and not elf.dynamic_names(library)


class Package:
    """One installed distribution. `folder` is its dist-info, its egg-info, or an egg's EGG-INFO."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, name_in(folder.parent.name if folder.name == "EGG-INFO" else folder.name)
        self.unreadable = ""  # describes a damaged metadata file, once such a file has been read
        self.version = "".join(re.findall(r"-([0-9][^-]*)", folder.stem)[:1]) or "".join(self._field("Version")[:1])

    def _text(self, name: str) -> str:
        data = (self.folder / name).read_bytes() if os.access(self.folder / name, os.R_OK) else b""
        if (text := data.decode(errors="replace")).encode() != data:
            self.unreadable = f"its {name} is not UTF-8"
        return text

    def _field(self, name: str) -> list[str]:
        headers = (self._text("METADATA") or self._text("PKG-INFO")).replace("\r", "").partition("\n\n")[0]
        return re.findall(rf"(?im)^{name}: *(.*)", headers)

    @property
    def release(self) -> str:
        """Return the version without a local part such as +cu126, which a source distribution would not have."""
        return self.version.partition("+")[0]

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @functools.cached_property
    def direct_url(self) -> dict[str, Any]:
        """Return direct_url.json, or {} for a package from an index."""
        try:
            return dict(json.loads(self._text("direct_url.json") or "{}"))
        except (ValueError, TypeError):
            self.unreadable = "its direct_url.json is damaged, so where it came from is not known"
            return {}

    @functools.cached_property
    def stamp(self) -> Stamp | None:
        return Stamp.parse(self._text(STAMP))

    @property
    def local_origin(self) -> str:
        url = urllib.parse.urlsplit(self.direct_url.get("url", ""))
        return urllib.parse.unquote(url.path) if url.scheme == "file" and "vcs_info" not in self.direct_url else ""

    @property
    def checkout(self) -> str:
        """Return the project's folder if the package is editable."""
        if self.direct_url.get("dir_info", {}).get("editable"):
            return self.local_origin
        if self.stamp and self.stamp.checkout:
            return self.stamp.checkout
        is_developed = self.folder.suffix == ".egg-info" and (self.folder.parent / "setup.py").exists()
        return str(self.folder.parent) if is_developed else ""

    @property
    def is_built_by_uv(self) -> bool:
        return (self.folder / "uv_build.json").exists()

    @property
    def is_published(self) -> bool:
        """Return whether the wheel has a manylinux or musllinux tag, which shows that pip did not build it here."""
        return bool(re.search(r"(?m)^Tag: .*-(?:many|musl)linux", self._text("WHEEL")))

    @functools.cached_property
    def requirements(self) -> dict[str, Requirement]:
        found: dict[str, Requirement] = {}
        unconditional = self._text("requires.txt").partition("\n[")[0].split("\n")  # an egg-info's requirements
        for line in self._field("Requires-Dist") or unconditional:
            try:
                requirement = Requirement(line)
            except InvalidRequirement:  # older pips accepted invalid requirements
                continue
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                found[canonical_name(requirement.name)] = requirement
        return found

    @property
    def is_from_setup_py_install(self) -> bool:
        """Return whether `python setup.py install` has left the package, with no list of its files and no origin."""
        lists = (self.folder / name for name in ("RECORD", "installed-files.txt"))
        return self.folder.suffix != ".dist-info" and not self.checkout and not any(map(os.path.exists, lists))

    def _files_of_an_egg(self) -> list[str]:
        """Return the files of the top-level packages and modules that the egg or the egg-info names."""
        parent, tops = self.folder.parent, self._text("top_level.txt").split()
        patterns = (pattern for top in tops if top.isidentifier() for pattern in (f"{top}/**/*", f"{top}.*"))
        files = (path for pattern in patterns for path in parent.glob(pattern) if path.is_file())
        return [str(path.relative_to(parent)) for path in files]

    @functools.cached_property
    def _libraries_in_place(self) -> dict[str, str]:
        """Map each library outside the environment that the stamp or a loader names to its path in a wheel."""
        loaders = (self.folder.parent / name for name in self.recorded if editables.LOADER.fullmatch(name))
        named = {path: name for loader in loaders for path, name in editables.libraries_named_by(loader).items()}
        return {**(self.stamp.libraries_in_place if self.stamp else {}), **named}

    @functools.cached_property
    def recorded(self) -> list[str]:
        """Return the path of each installed file, relative to site-packages."""
        if self.is_from_setup_py_install:
            return self._files_of_an_egg()
        if old_list := self._text("installed-files.txt"):
            return [os.path.normpath(f"{self.folder.name}/{line}") for line in old_list.splitlines()]
        rows = filter(None, csv.reader(self._text("RECORD").splitlines()))
        return [re.sub(r"^[^/]+\.data/(?:pure|plat)lib/", "", row[0]) for row in rows]  # strip as pip would

    def _can_import(self, path: Path) -> bool:
        """Return whether a file in an editable checkout is importable, unlike a stray library in an examples folder."""
        checkout = Path(self.checkout)
        if any((folder / "__init__.py").exists() for folder in path.parents if folder.is_relative_to(checkout)):
            return True
        finders = (self.folder.parent / name for name in self.recorded if re.fullmatch(r"[^/]*\.(pth|py)", name))
        text = "\n".join([*(finder.read_text(errors="replace") for finder in finders if finder.is_file()), ""])
        module = path.with_name(path.name.partition(".")[0])
        return path.parent in (checkout, checkout / "src") or f"{path.parent}\n" in text or f"{module}'" in text

    @functools.cached_property
    def libraries(self) -> list[Path]:
        """Return the package's shared libraries, except for prebuilt opbuild entries, which each load checks anyway."""
        found = [Path(os.path.normpath(self.folder.parent / name)) for name in self.recorded if LIBRARY.search(name)]
        found = [path for path in found if path.exists() or ".data/" not in str(path)]
        if self._libraries_in_place:
            return sorted({*found, *map(Path, self._libraries_in_place)})
        for path in files_in_checkout(self.checkout) if self.checkout else ():
            if LIBRARY.search(path.name) and not is_for_another_python(path) and self._can_import(path):
                found.append(path)
        return sorted(path for path in set(found) if HOME not in path.parts)

    @functools.cached_property
    def op_libraries(self) -> list[Path]:
        """Return the libraries to check."""
        if self.name in TORCH or not self.libraries:
            return []
        are_for_torch = bool(self.stamp) or ("torch" in self.requirements and not self.is_published)
        return op_libraries_among(self.libraries, are_for_torch=are_for_torch)

    def _name_for_import(self, library: Path) -> tuple[str, bool]:
        """Return (the outermost regular package around the library, True), or (the library's module name, False)."""
        declared = self._libraries_in_place.get(str(library))
        roots = (self.folder.parent, Path(self.checkout, "src"), Path(self.checkout))
        inside = (library.relative_to(root) for root in roots if library.is_relative_to(root))
        parts = Path(declared or next(inside, library.name)).parts
        if len(parts) > 1 and any(map(editables.LOADER.fullmatch, self.recorded)):
            return parts[0], True  # the loader joins the package's Python files, which lie elsewhere, to its libraries
        for depth in range(1, len(parts)):
            is_its_own = self.checkout or "/".join((*parts[:depth], "__init__.py")) in self.recorded
            if is_its_own and (library.parents[len(parts) - 1 - depth] / "__init__.py").exists():
                return ".".join(parts[:depth]), True
        return ".".join((*parts[:-1], parts[-1].partition(".")[0])), False

    @functools.cached_property
    def python_names(self) -> list[str]:
        """Return the Python packages and modules that a user imports to get this distribution's ops."""
        holders = {name for name, is_package in map(self._name_for_import, self.op_libraries) if is_package}
        files = (name for name in self.recorded if not editables.LOADER.fullmatch(name))
        on_top = {match[1] for name in files if (match := re.fullmatch(r"(?!__)(\w+)(?:/__init__)?\.py", name))}
        wanted = {name for name in on_top if canonical_name(name) == self.name} or (() if holders else on_top)
        return sorted({*holders, *wanted}.difference(_NOT_FOR_USERS))

    @functools.cached_property
    def native_modules(self) -> dict[str, Path]:
        """Return the op libraries that are extension modules outside any regular package, by import name."""
        names = {library: self._name_for_import(library) for library in self.op_libraries if module_defined_by(library)}
        return {name: library for library, (name, is_package) in names.items() if not is_package}


def with_requirements(package: Package, installed: Mapping[str, Package]) -> tuple[list[Package], list[str]]:
    """Return the package with its transitive dependencies except torch, and the names of any missing dependencies."""
    found, absent = [package], list[str]()
    for each in found:  # the loop appends to `found`
        for name in sorted(each.requirements.keys() - {*TORCH, *absent, *(other.name for other in found)}):
            (found.append(installed[name]) if name in installed else absent.append(name))
    return found, absent


def turns_to_rebuild(stale: Collection[str], installed: Mapping[str, Package]) -> dict[str, int]:
    """Number the stale packages, so that each comes after its dependencies, which its setup.py may import."""
    around = {name: with_requirements(installed[name], installed)[0] for name in stale}
    return {name: sum(each.name in stale for each in around[name]) for name in stale}


def _unzipped_if_an_egg(entry: Path) -> Path:
    """Return a temporary copy of a zipped egg that holds libraries, as the loader opens only files; or else `entry`."""
    if entry.suffix == ".egg" and entry.is_file():
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(entry) as egg:
            if any(map(LIBRARY.search, egg.namelist())):
                egg.extractall(entry := scratch.lasting_name() / entry.name)
    return entry


def in_folders(folders: Iterable[str | Path]) -> list[Package]:
    """Return the packages in these folders, in that order."""
    parents = map(_unzipped_if_an_egg, dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders))
    kinds = ("*.dist-info", "*.egg-info", "EGG-INFO")
    return [
        Package(path) for parent in parents for kind in kinds for path in sorted(parent.glob(kind)) if path.is_dir()
    ]


def first_of_each_name(folders: Iterable[str | Path]) -> dict[str, Package]:
    """Return the packages in these folders by name. As on sys.path, an earlier folder shadows a later folder."""
    return {each.name: each for each in reversed(in_folders(folders))}
