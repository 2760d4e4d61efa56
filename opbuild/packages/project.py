"""Normalises package names, reads a checkout, and recognises the temporary folders of an install."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The temporary folders into which pip, uv and build unpack a source distribution.
_UNPACKED = re.compile(r"/(?:pip-(?:install|wheel|download|req-build)-\w+|build-via-sdist-\w+|sdists-v[0-9]+)(?:/|$)")
FETCHED = "opbuild-fetched-"  # starts the name of each folder of build requirements
_NOT_SOURCES = ("build", "dist", "node_modules", "site-packages", "__pycache__")


def canonical_name(name: str) -> str:
    """Return a package's name in its standard form. Importing `packaging` for this would slow down every command."""
    return re.sub(r"[-_.]+", "-", name).lower()


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def declared_in(folder: Path) -> dict[str, Any]:
    """Return the contents of the folder's pyproject.toml, or {} if there is none."""
    path = folder / "pyproject.toml"
    return parse_toml(path.read_text("utf-8-sig")) if path.exists() else {}


def is_temporary(path: Path) -> bool:
    return bool(_UNPACKED.search(str(path)))


def is_gone_after_the_command(path: Path) -> bool:
    """Return whether the file lies in an unpacked source, or among the build requirements."""
    return is_temporary(path) or any(part.startswith(FETCHED) for part in path.parts)


def files_in_checkout(folder: str | Path) -> Iterator[Path]:
    """Yield the files of a project, skipping hidden folders, installed packages and build outputs."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_SOURCES]
        yield from (Path(parent, name) for name in names)


def without_secrets(text: str) -> str:
    """Return the text without the user, the password and the query of any URL in it."""
    return re.sub(r"(://)(?:(?!git@)[^/\s]*@)?([^?\s]*)(?:\?[^#\s]*)?", r"\1\2", text)
