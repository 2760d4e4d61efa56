"""Watches where a command puts its packages, an environment or a folder of wheels, and can take one away again."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from opbuild.install import backup
from opbuild.install.backup import Backup
from opbuild.installed import packages
from opbuild.installed.packages import Package


class Environment:
    """This Python's packages, or those in the folder that --target or --prefix names."""

    def __init__(self, other: Path | None, channel_folder: Path) -> None:
        self._folders, self._channel_folder = [other] if other else packages.environment_folders(), channel_folder
        self.at_the_start = packages.in_folders(self._folders)
        self._stamps = {package.folder: backup.stamp(package) for package in self.at_the_start}

    def backup_of(self, package: Package) -> Backup:
        return Backup(self._channel_folder, package.name)

    def new_packages(self) -> list[Package]:
        now = packages.in_folders(self._folders)
        from_wheels = (each for each in now if each.folder.suffix == ".dist-info")
        return [each for each in from_wheels if backup.stamp(each) not in (None, self._stamps.get(each.folder))]

    def undo(self, package: Package) -> str:
        """Take the package away, and return a clause that says what is there now."""
        others = (each for each in packages.in_folders(self._folders) if each.name != package.name)
        shared = backup.paths_of(package) & set[Path]().union(*map(backup.paths_of, others))
        backup.remove(package, sparing=shared)
        Backup(self._channel_folder, backup.OVERWRITTEN).restore(only=shared)
        (old := self.backup_of(package)).restore()
        for each in self.at_the_start:
            if each.name == package.name:
                self._stamps[each.folder] = backup.stamp(each)
        return "what was installed before is back in place" if old.exists else "it has been removed again"


class WheelFolder:
    """The folder of `pip wheel`. A new wheel's libraries are unpacked for the check."""

    def __init__(self, folder: Path, channel_folder: Path) -> None:
        self._folder, self._channel_folder, self._stamps = folder, channel_folder, self._stamps_in(folder)
        self._wheel_of: dict[Path, Path] = {}

    @staticmethod
    def _stamps_in(folder: Path) -> dict[Path, int]:
        return {wheel: wheel.stat().st_mtime_ns for wheel in folder.glob("*.whl")}

    def keep_old_wheels(self) -> None:
        for wheel in self._stamps:
            Backup(self._channel_folder, wheel.name).keep_file(wheel, is_rewritten=True)

    def backup_of(self, package: Package) -> Backup:
        return Backup(self._channel_folder, self._wheel_of[package.folder].name)

    def _unpacked(self, wheel: Path) -> list[Package]:
        folder = tempfile.mkdtemp(dir=self._channel_folder)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if re.search(r"\.so\b|-info/", name)])
        found = packages.in_folders([folder])
        self._wheel_of |= {package.folder: wheel for package in found}
        return found

    def new_packages(self) -> list[Package]:
        new = (wheel for wheel, stamp in self._stamps_in(self._folder).items() if stamp != self._stamps.get(wheel))
        return [package for wheel in new if not packages.is_torchs_own(wheel.name) for package in self._unpacked(wheel)]

    def undo(self, package: Package) -> str:
        """Take the wheel away, and return a clause that says what is there now."""
        self._wheel_of[package.folder].unlink()
        if (old := self.backup_of(package)).exists:
            old.restore()
            shutil.copy2(wheel := self._wheel_of[package.folder], f"{wheel}.new")  # pip would write through a link
            os.replace(f"{wheel}.new", wheel)
        return "the earlier wheel is back in place" if old.exists else "the wheel has been removed"
