"""Replaces folders in a recording's paths with symbols such as ${here}, and expands the symbols again.

The symbols keep a recording valid in another checkout or environment. docs/formats.md lists them.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path

from opbuild.base import settings
from opbuild.errors import OpBuildError

_PATH_START = re.compile(r"""(?:^(?:-[A-Za-z]+)?|[=,:@"' ])(?=/)""")
_PATH_END = re.compile(r"""(?![^/,:"' ])""")
_SYMBOL = re.compile(r"\$\$|\$\{(?P<name>[^}@]*)(?:@(?P<spelling>[^}]*))?\}(?P<up>(?:/\.\.(?=[/,:\"' ]|$|\$\{\}))*)")


def _project_around(folder: Path) -> Path:
    """Return the root of the project that is moved or checked out together with a recording in this folder."""
    for candidate in (folder, *folder.parents):
        if (candidate / ".git").exists():
            return candidate
    of_the_job = {Path(os.path.realpath(path)) for path in (settings.first_directory(), *sys.path[:1]) if path}
    return next((parent for parent in folder.parents[:-1] if parent in of_the_job), folder)


def _folders_named(name: str) -> list[str]:
    """Return the folders of this name on `sys.path`. A match in the working directory, which varies, comes last."""
    entries = sorted(map(os.path.abspath, sys.path), key=lambda entry: entry == os.getcwd())
    folders = filter(os.path.isdir, (os.path.join(entry, name) for entry in entries))
    return list({os.path.realpath(folder): folder for folder in reversed(list(folders))}.values())[::-1]


def _folder_of_package(name: str) -> str:
    folders = _folders_named(name)
    rivals = [folder for folder in folders if os.path.dirname(folder) != os.getcwd()]
    if len(rivals) > 1 and not os.path.exists(f"{rivals[0]}/__init__.py"):
        fix = "take the others off PYTHONPATH, or delete the recording and record again"
        raise OpBuildError("cannot tell where a recorded op's files are", f"one folder named {name}", rivals, fix)
    if folders:
        return folders[0]
    spec = importlib.util.find_spec(name) if name.isidentifier() else None  # an editable install
    if not (spec and spec.submodule_search_locations):
        raise OpBuildError("a recorded op's files are missing", f"the package {name}", fix="install it in this Python")
    return next(iter(spec.submodule_search_locations))


class SymbolWriter:
    """A function that puts symbols into texts, for a recording in the real path `folder`. The deepest folder wins."""

    def __init__(self, folder: Path) -> None:
        self._project = project = _project_around(folder)
        self._up = "/.." * len(folder.relative_to(project).parts)
        named = {"home": os.path.expanduser("~"), "prefix": sys.prefix, "here": str(project)}
        self._by_real_path = {os.path.realpath(path): (name, path) for name, path in named.items()}
        for common in ("/", "/usr"):
            self._by_real_path.pop(common, None)
        installed = [entry for entry in sys.path if str(entry).endswith("-packages")]
        searched = map(os.path.realpath, (*installed, *settings.search_folders("PYTHONPATH")))
        self._package_parents = {
            each for each in searched if each.endswith("-packages") or not Path(each).is_relative_to(project)
        }

    def _symbol_for(self, path: str) -> tuple[str, str] | None:
        """Return the name of the folder's symbol and the path that the symbol expands to, or None."""
        if known := self._by_real_path.get(real := os.path.realpath(path)):
            return known
        parent, name = os.path.split(path)
        if (
            os.path.realpath(parent) in self._package_parents
            and name.isidentifier()
            and not self._project.is_relative_to(real)
        ):
            folders = _folders_named(name)
            is_found = folders and (len(folders) == 1 or os.path.exists(f"{folders[0]}/__init__.py"))
            if is_found and os.path.realpath(folders[0]) == real:
                return f"package:{name}", folders[0]
        return None

    def _written_start(self, text: str, *, keeps_spelling: bool) -> tuple[str, int]:
        """Return the symbol for the deepest folder that starts the text, and the length of that folder's path."""
        for end in reversed([found.start() for found in _PATH_END.finditer(text, 1)]):
            if "\0" not in text and (symbol := self._symbol_for(path := text[:end])):
                name, usual = symbol
                spelling = f"@{path}" if keeps_spelling and path != usual else ""
                if "}" not in spelling:
                    up, stop = self._up if name == "here" else "", "${}" if text.startswith("/..", end) else ""
                    return f"${{{name}{spelling}}}{up}{stop}", end
        return "", 0

    def __call__(self, text: str, *, keeps_spelling: bool) -> str:
        """Return the text with symbols. With `keeps_spelling`, a path through a symlink will be read back unchanged."""
        written, done = "", 0
        for start in (found.end() for found in _PATH_START.finditer(text)):
            if start >= done:
                symbol, length = self._written_start(text[start:], keeps_spelling=keeps_spelling)
                written, done = written + text[done:start].replace("$", "$$") + symbol, start + length
        return written + text[done:].replace("$", "$$")


def read(text: str, folder: Path) -> str:
    """Return the text with each symbol expanded, for a recording in `folder`."""
    known = {"here": str(folder), "prefix": sys.prefix, "home": os.path.expanduser("~")}

    def meaning(symbol: re.Match[str]) -> str:
        name, spelling = symbol["name"], symbol["spelling"]
        if name is None:
            return "$"
        if not name:  # ${} is a separator, which keeps a path's own /.. apart from the symbol before it
            return symbol["up"]
        if name not in known and not name.startswith("package:"):
            needed = "${here}, ${package:NAME}, ${prefix} or ${home}"
            raise OpBuildError("a recording has an unknown symbol", needed, symbol[0], "write a plain $ as $$")
        path = os.path.normpath((known.get(name) or _folder_of_package(name.removeprefix("package:"))) + symbol["up"])
        if spelling and os.path.realpath(spelling) != os.path.realpath(path):
            needed, fix = f"{spelling} to lead to {path}", "make that link, or delete the recording and record again"
            raise OpBuildError("a recorded flag holds a path through a link", needed, fix=fix)
        return spelling or path

    return _SYMBOL.sub(meaning, text)
