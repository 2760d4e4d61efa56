"""Describes the project that is being built, from its folder."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from packaging.utils import canonicalize_name

from opbuild.installed import packages

# Where pip, uv and build unpack a source.
_UNPACKED = re.compile(r"/(?:pip-(?:install|wheel|download|req-build)-\w+|build-via-sdist-\w+|sdists-v[0-9]+)(?:/|$)")


@functools.cache
def label(folder: Path) -> str:
    """Return its name, as far as that is known before its setup.py has run."""
    metadata = folder / "PKG-INFO"
    name = re.search(r"(?m)^Name: (\S+)", metadata.read_text(errors="replace")) if metadata.is_file() else None
    return canonicalize_name(name[1] if name else re.sub(r"_[0-9a-f]{32}$|[^\w.-]", "", folder.name) or "package")


def is_temporary(folder: Path) -> bool:
    return bool(_UNPACKED.search(str(folder)))


@functools.cache
def has_cuda_sources(folder: Path) -> bool:
    return any(path.suffix == ".cu" for path in packages.files_in_checkout(folder))
