"""Writes the paths in a recording so that they stay right in another checkout or environment, and reads them back.

${here} is the recording's own folder, ${package:NAME} that of an installed package, ${prefix} the Python environment
and ${home} the user's home. $$ is one $.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path

from opbuild import settings
from opbuild.errors import OpBuildError

_PATH_START = r"""(?:^(?:-[A-Za-z]+)?|[=,:@"' ])"""
_PATH_END = r"""(?![^/,:"' ])"""
_SYMBOL = re.compile(r"\$\$|\$\{(?P<name>[^}]*)\}(?P<up>(?:/\.\.(?![^/,:\"' ]))*)")


def _project_around(folder: Path) -> Path:
    """Return the tree that is moved or checked out together with a recording in this folder."""
    for candidate in (folder, *folder.parents):
        if (candidate / ".git").exists():
            return candidate
    working = Path.cwd()
    return working if working in folder.parents[:-1] else folder


def _symbols(folder: Path) -> dict[str, str]:
    """Return the symbol for each folder that has one."""
    project = _project_around(folder)
    symbols = {os.path.expanduser("~"): "${home}", **({sys.prefix: "${prefix}"} if sys.prefix != "/usr" else {})}
    for spelling in (str(project), os.path.realpath(project)):
        symbols[spelling] = "${here}" + "/.." * len(folder.relative_to(project).parts)
    installed = [entry for entry in sys.path if str(entry).endswith("-packages")]
    outside = [entry for entry in settings.search_folders("PYTHONPATH") if not Path(entry).is_relative_to(project)]
    for entry in filter(os.path.isdir, (*installed, *outside)):
        for name in filter(str.isidentifier, os.listdir(entry)):
            if not project.is_relative_to(Path(entry, name)):
                symbols[os.path.join(entry, name)] = f"${{package:{name}}}"
    symbols.pop("/", None)
    return {path.replace("$", "$$"): symbol for path, symbol in symbols.items()}


class Writer:
    """For a recording in `folder`. The deepest folder that has a symbol wins."""

    def __init__(self, folder: Path) -> None:
        self._symbols = _symbols(folder)
        choices = "|".join(map(re.escape, sorted(self._symbols, key=len, reverse=True)))
        self._pattern = re.compile(f"({_PATH_START})({choices}){_PATH_END}")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: found[1] + self._symbols[found[2]], text.replace("$", "$$"))


def _folder_of_package(name: str) -> str:
    for entry in sys.path:
        if os.path.isdir(folder := os.path.join(os.path.abspath(entry), name)):
            return folder
    spec = importlib.util.find_spec(name) if name.isidentifier() else None  # an editable install
    if not (spec and spec.submodule_search_locations):
        raise OpBuildError("a recorded op's files are missing", f"the package {name}", fix="install it in this Python")
    return next(iter(spec.submodule_search_locations))


def read(text: str, folder: Path) -> str:
    """Return the text, with each symbol replaced by what it means for a recording in `folder`."""
    known = {"here": str(folder), "prefix": sys.prefix, "home": os.path.expanduser("~")}

    def meaning(symbol: re.Match[str]) -> str:
        name = symbol["name"]
        if name is None:
            return "$"
        if name not in known and not name.startswith("package:"):
            needed = "${here}, ${package:NAME}, ${prefix} or ${home}"
            raise OpBuildError("a recording has an unknown symbol", needed, symbol[0], "write a plain $ as $$")
        start = known.get(name) or _folder_of_package(name.removeprefix("package:"))
        return os.path.normpath(start + symbol["up"])

    return _SYMBOL.sub(meaning, text)
