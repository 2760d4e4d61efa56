"""Builds a preview of an environment as it will be after pip installs some wheels, and tries imports in the preview.

The preview is a temporary folder with the wheels' files and symlinks to everything else, so relative paths between
libraries work as they will after the install. The real environment is not changed.
"""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import children
from opbuild.packages.channel import Destination
from opbuild.packages.check import import_trial, package
from opbuild.packages.check.scanning import name_in


class Import(NamedTuple):
    """The outcome of one trial import. Libraries are named by their real paths."""

    error: str = ""  # completes the sentence "`import x` ..."; empty if the import worked
    has_died: bool = False
    is_absent: bool = False  # Python does not find the module at all
    failed_library: str = ""  # the library whose failure to open has caused the error
    failed_before_torch: bool = False  # some library did not open while torch was not yet imported
    complaints: Mapping[str, str] = {}  # the dynamic loader's error for each library that did not open
    opened: Collection[str] = ()


def _unpack(wheel: Path, prefix: Path, packages: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            kind, name = "platlib", member.filename
            if in_data := re.fullmatch(r"[^/]+\.data/(\w+)/(.*)", name):
                kind, name = in_data.groups()
            if folder := name and {"purelib": packages, "platlib": packages, "data": prefix}.get(kind):
                member.filename = name
                os.chmod(archive.extract(member, folder), 0o755)


def _link_the_rest(real: Path, shown: Path, removed: Collection[Path], parents_of_removed: Collection[Path]) -> None:
    """Symlink into `shown` whatever it lacks from `real`, except for the `removed` files, which pip will uninstall."""
    for path in real.iterdir() if os.access(real, os.R_OK) else ():
        copy = shown / path.name
        if path.is_dir() and (copy.is_dir() or (path in parents_of_removed and not copy.exists())):
            copy.mkdir(exist_ok=True)
            _link_the_rest(path, copy, removed, parents_of_removed)
            if not any(copy.iterdir()):
                copy.rmdir()  # Python would import an empty folder as a namespace package
        elif path not in removed and not copy.exists():
            copy.symlink_to(path)


class Preview:
    """A view of the destination with these wheels installed, built in the temporary `folder`."""

    def __init__(self, wheels: Sequence[Path], destination: Destination, folder: Path) -> None:
        self._destination, self._folder = destination, folder
        top = os.path.commonpath([destination.prefix, destination.packages])
        real_prefix = Path(os.path.realpath(top))
        real_packages = real_prefix / destination.packages.relative_to(top)
        prefix = folder / "preview"
        self.packages = prefix / real_packages.relative_to(real_prefix)
        self.packages.mkdir(parents=True)
        for wheel in wheels:
            _unpack(wheel, prefix, self.packages)
        names = {name_in(wheel.name) for wheel in wheels}
        replaced = [each for each in package.in_folders([real_packages]) if each.name in names]
        removed = {Path(os.path.normpath(real_packages / name)) for each in replaced for name in each.recorded}
        _link_the_rest(real_prefix, prefix, removed, {parent for path in removed for parent in path.parents})
        (folder / "empty").mkdir()
        self._prefixes = (real_prefix, prefix)
        self.search_path: list[str | Path] = [self.packages, *destination.search_path]

    def kept_in_place_of(self, new: package.Package) -> list[Path]:
        """Return the existing paths that pip will not replace with the package's own (--target without --upgrade)."""
        names = {name.partition("/")[0] for name in new.recorded} if self._destination.keeps_old_folders else ()
        return sorted(path for name in names if (path := self._destination.packages / name).exists())

    def try_import(self, *names: str) -> Import:
        """Import these modules, in this order, in a fresh interpreter."""
        (result := self._folder / "import.json").unlink(missing_ok=True)
        places = map(str, (result, *self._prefixes, self._destination.packages, self.packages))
        script = Path(import_trial.__file__).read_text()
        command = [children.python_program(), "-S", "-B", "-c", script, *places, *names]
        variables = {**self._destination.variables, "PYTHONDONTWRITEBYTECODE": "1"}
        answer = children.run(command, variables, cwd=self._folder / "empty", timeout=import_trial.IMPORT_TIMEOUT + 30)
        if result.exists():
            return Import(**json.loads(result.read_bytes()))
        if answer.problem and answer.problem.kind is Kind.NO_ANSWER:
            return Import(answer.problem.text)
        return Import(f"ends Python: {answer.problem or 'it exits at once'}", has_died=True)
