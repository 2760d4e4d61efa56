"""Shows an environment as it will be once pip has installed some wheels, without changing it, and imports there.

The preview holds the wheels' files, and links to all else. So a library finds others by the same relative paths.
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
    """What came of one import. Libraries go by their real paths."""

    error: str = ""  # completes "`import x` ..."
    has_died: bool = False
    is_absent: bool = False  # Python does not find the module at all
    failed_library: str = ""  # the library whose failure to open has caused the error
    failed_before_torch: bool = False  # some library did not open while torch was not yet imported
    complaints: Mapping[str, str] = {}  # the loader's, about each library that did not open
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


def _link_the_rest(real: Path, shown: Path, going: Collection[Path], thinned: Collection[Path]) -> None:
    """Link all in `real` that `shown` lacks, but for the files that are `going`, which lie in the `thinned` folders."""
    for path in real.iterdir() if os.access(real, os.R_OK) else ():
        copy = shown / path.name
        if path.is_dir() and (copy.is_dir() or (path in thinned and not copy.exists())):
            copy.mkdir(exist_ok=True)
            _link_the_rest(path, copy, going, thinned)
            if not any(copy.iterdir()):
                copy.rmdir()  # or it would be a namespace package
        elif path not in going and not copy.exists():
            copy.symlink_to(path)


class Preview:
    """The destination with these wheels in it, made in the private `folder`."""

    def __init__(self, wheels: Sequence[Path], destination: Destination, folder: Path) -> None:
        self._destination, self._folder = destination, folder
        top = os.path.commonpath([destination.prefix, destination.packages])
        real_prefix = Path(os.path.realpath(top))
        real_packages = real_prefix / destination.packages.relative_to(top)
        prefix = folder / "preview"
        self.packages = prefix / real_packages.relative_to(real_prefix)
        for wheel in wheels:
            _unpack(wheel, prefix, self.packages)
        names = {name_in(wheel.name) for wheel in wheels}
        replaced = [each for each in package.in_folders([real_packages]) if each.name in names]
        going = {Path(os.path.normpath(real_packages / name)) for each in replaced for name in each.recorded}
        _link_the_rest(real_prefix, prefix, going, {parent for path in going for parent in path.parents})
        (folder / "empty").mkdir()
        self._prefixes = (real_prefix, prefix)

    @property
    def search_path(self) -> list[str | Path]:
        return [self.packages, *self._destination.search_path]

    def kept_in_place_of(self, new: package.Package) -> list[Path]:
        """Return the old files and folders that pip will leave where this package has its own."""
        names = {name.partition("/")[0] for name in new.recorded} if self._destination.keeps_old_folders else ()
        return sorted(path for name in names if (path := self._destination.packages / name).exists())

    def try_import(self, *names: str) -> Import:
        """Import these modules, in this order, in a fresh interpreter."""
        (result := self._folder / "import.json").unlink(missing_ok=True)
        places = map(str, (result, *self._prefixes, self._destination.packages, self.packages))
        command = [
            children.python_program(),
            "-S",
            "-B",
            "-c",
            Path(import_trial.__file__).read_text(),
            *places,
            *names,
        ]
        variables = {**self._destination.variables, "PYTHONDONTWRITEBYTECODE": "1"}
        answer = children.run(command, variables, cwd=self._folder / "empty", timeout=import_trial.LONGEST_IMPORT + 30)
        if result.exists():
            return Import(**json.loads(result.read_bytes()))
        if answer.problem and answer.problem.kind is Kind.NO_ANSWER:
            return Import(answer.problem.text)
        return Import(f"ends Python: {answer.problem or 'it exits at once'}", has_died=True)
