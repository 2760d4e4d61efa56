"""Describes the project that this process builds."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opbuild.base import settings

# Where pip, uv and build unpack a source.
_UNPACKED = re.compile(r"/(?:pip-(?:install|wheel|download|req-build)-\w+|build-via-sdist-\w+|sdists-v[0-9]+)(?:/|$)")
FETCHED = "opbuild-fetched-"  # starts the name of each folder of build requirements
_NOT_SOURCES = ("build", "dist", "node_modules", "site-packages", "__pycache__")


def canonical_name(name: str) -> str:
    """Return a package's name in its standard form. Importing `packaging` for this would slow down every command."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_temporary(path: Path) -> bool:
    return bool(_UNPACKED.search(str(path)))


def is_gone_after_the_command(path: Path) -> bool:
    """Return whether the file lies in an unpacked source, or among the build requirements."""
    return is_temporary(path) or any(part.startswith(FETCHED) for part in path.parts)


def files_in_checkout(folder: str | Path) -> Iterator[Path]:
    """Yield the files of a project, less hidden folders, environments and what its builds have left."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_SOURCES]
        yield from (Path(parent, name) for name in names)


@dataclass
class Project:
    """Its folder, and what its build has done so far."""

    root: Path
    users_arch_list: str  # TORCH_CUDA_ARCH_LIST, before the script could change it
    cpu_features: set[str] = field(default_factory=set)  # all that its compiles were allowed to use
    libraries_in_place: dict[str, str] = field(default_factory=dict)  # as in the stamp
    has_asked_for_cuda: bool = False
    downloaded_wheels: list[Path] = field(default_factory=list)  # by its script

    @functools.cached_property
    def label(self) -> str:
        """Return its name, as far as that is known before its setup.py has run."""
        metadata = self.root / "PKG-INFO"
        name = re.search(r"(?m)^Name: (\S+)", metadata.read_text(errors="replace")) if metadata.is_file() else None
        return canonical_name(name[1] if name else re.sub(r"_[0-9a-f]{32}$|[^\w.-]", "", self.root.name) or "package")

    @functools.cached_property
    def has_cuda_sources(self) -> bool:
        return any(path.suffix == ".cu" for path in files_in_checkout(self.root))


@functools.cache
def current() -> Project:
    """Return the project in the working directory. A later change of directory by its script does not count."""
    return Project(Path.cwd(), settings.text("TORCH_CUDA_ARCH_LIST"))
