"""Keeps the extra files that flags such as --keep, --coverage and -gsplit-dwarf write, in a lasting folder."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from opbuild.base.system import digest, stamps
from opbuild.cache.store.layout import SHORT, Store
from opbuild.errors import announce
from opbuild.jit.building.commands import SAFE_FOR_NVCC, Commands
from opbuild.jit.building.plan import Plan
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

# Files that this build did not write: coverage counts, the symlink to the op, and other builds' objects.
_NOT_THE_BUILDS = r"\.(?:gcda|so|o[0-9a-f]{5})$"


class LeftFiles:
    """The extra files of one build. As with torch's `load`, their names start with the stem of their source."""

    def __init__(self, plan: Plan, commands: Commands, cache: Store, programs: stamps.Stamps) -> None:
        self.folder: Path | None = None
        self.lasting_outputs: dict[str, str] = {}
        if not options.any_has(Trait.LEAVES_FILES, flags := (*plan.toolchain.cxx, *plan.all_flags)):
            return
        # Profiling builds share a folder, so that -fprofile-use finds the profile. Other builds get a folder each.
        manner = [] if any(flag.startswith("-fprofile-") for flag in flags) else [flags, programs, plan.abi]
        in_cache = cache.home / "files" / plan.op / digest.for_value([*map(str, plan.sources), *manner])[:SHORT]
        self.folder = Path(plan.inputs.build_directory or in_cache)
        self.folder.mkdir(parents=True, exist_ok=True)
        announce(f"the files that the flags of {plan.op} leave go to {self.folder}")
        self._stems: list[str] = []
        for unit in commands.units:
            stem = unit.source.stem + (".cuda" if unit.is_cuda else "")
            self._stems.append(f"{stem}-{unit.name}." if f"{stem}." in self._stems else f"{stem}.")
            # The random suffix keeps the objects of concurrent builds apart. Tools drop it when they name extra files.
            path = f"{self.folder}/{self._stems[-1]}o{os.urandom(3).hex()[:5]}"
            if not unit.is_cuda or re.fullmatch(SAFE_FOR_NVCC, path):
                self.lasting_outputs[unit.output] = path
        self._before = stamps.take(map(str, self.folder.iterdir()))

    def gather(self, build_folder: Path, new_files: Collection[str]) -> stamps.Stamps:
        """Move `new_files` from the build folder to the lasting folder, and stamp every extra file of this build."""
        if not self.folder:
            return {}
        for name in new_files:
            shutil.move(build_folder / name, self.folder / name)
        names = (name for name in os.listdir(self.folder) if name in new_files or name.startswith(tuple(self._stems)))
        after = stamps.take(f"{self.folder}/{name}" for name in names if not re.search(_NOT_THE_BUILDS, name))
        return {path: stamp for path, stamp in after.items() if stamp != self._before.get(path)}
