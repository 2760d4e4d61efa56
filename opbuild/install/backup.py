"""Keeps the files of a package that is about to be replaced, and puts them back if the new one is broken."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from opbuild.installed import packages
from opbuild.installed.packages import Package

OVERWRITTEN = "+overwritten"  # the backup of others' files that a new package brings too. No package has this name.


def stamp(package: Package) -> object:
    """Return a value that differs once the package has been installed again."""
    with contextlib.suppress(OSError):
        status = (package.folder / ("RECORD" if package.folder.suffix == ".dist-info" else "PKG-INFO")).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:  # such as across two file systems
        shutil.copy2(source, destination, follow_symlinks=False)


def paths_of(package: Package) -> set[Path]:
    return {Path(os.path.normpath(package.folder.parent / name)) for name, _ in package.recorded}


def remove(package: Package, sparing: Collection[Path]) -> None:
    root = package.folder.parent
    for name, size in package.recorded:
        path = Path(os.path.normpath(root / name))
        is_inside = path.is_relative_to(root)
        # With --target, pip records its scripts at paths where it has not put them.
        if path not in sparing and path.is_file() and (is_inside or str(path.stat().st_size) == size):
            path.unlink()
            for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                compiled.unlink()
            for folder in (path.parent / "__pycache__", *path.parents) if is_inside else ():
                if folder != root and folder.is_relative_to(root) and folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()


class Backup:
    """The old files of one package. Each lies under its own absolute path."""

    def __init__(self, channel_folder: Path, name: str) -> None:
        self._folder = channel_folder / "backup" / name

    def keep_file(self, path: Path, *, is_rewritten: bool = False) -> None:
        """Keep the file, unless an earlier version of it is kept already. One that `is_rewritten` needs a copy."""
        kept = self._folder / os.path.abspath(path).lstrip("/")
        if path.is_file() and not os.path.lexists(kept):
            kept.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copy2 if is_rewritten else _link_or_copy)(path, kept)

    def keep(self, package: Package) -> None:
        for path in paths_of(package):
            self.keep_file(path)

    def _files(self) -> list[Path]:
        return [path for path in self._folder.rglob("*") if path.is_symlink() or path.is_file()]

    @property
    def exists(self) -> bool:
        return self._folder.exists()

    @property
    def op_libraries(self) -> list[Path]:
        return packages.op_libraries_among(path for path in self._files() if ".so" in path.suffixes)

    def restore(self, only: Collection[Path] | None = None) -> None:
        for kept in self._files():
            path = "/" / kept.relative_to(self._folder)
            if only is None or path in only:
                path.unlink(missing_ok=True)
                _link_or_copy(kept, path)
